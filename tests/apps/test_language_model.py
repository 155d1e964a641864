import math

import pytest
from support.hooks import hooked, stop_at
from support.repository import ROOT, app
from support.run_folders import assert_same

import dtrain as dt

CONFIG = ROOT / "configs/language_model.ini"
SMALL = {"width": 32, "depth": 1, "context": 32, "valid_size": 256}


def train(*hooks, **settings):
    return dt.train(hooked(app("language_model").LanguageModelEstimator, *hooks), CONFIG, **SMALL | settings)


def test_it_learns_and_resumes_exactly():
    unbroken = train(max_steps=150)
    assert unbroken.valid["loss"] < 0.55 * math.log(256)
    train(stop_at(70), max_steps=150, model_dir="run")
    assert_same(train(model_dir="run"), unbroken)


def test_its_loss_is_a_mean_over_tokens_however_the_batches_are_cut():
    whole, cut = train(max_steps=3, optim="SGD"), train(max_steps=3, optim="SGD", accumulate=8, valid_size=7)
    assert_same(cut, whole, 1e-7)
    assert cut.valid == pytest.approx(whole.valid, rel=1e-6)
