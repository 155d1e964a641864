"""Compiling the model changes neither its keys nor its type."""

import io

import torch
from support.estimators import Noisy, Plain
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, weights
from torch import nn
from torch._dynamo.utils import counters

import dtrain as dt


class Reading(Plain):
    def step(self, batch):
        step = super().step(batch)
        return step if step.loss > 0 else None


def test_a_sequential_model_is_compiled_and_comes_back_as_it_was(counts, capsys):
    before, trainer = counters["stats"]["calls_captured"], dt.Trainer(Reading, compile=True, max_ep=1)
    assert_same(trainer.train(), dt.train(Reading, max_ep=1), 1e-12)
    assert counters["stats"]["calls_captured"] >= before + len(trainer.model)
    assert "_compiled_call_impl" not in vars(trainer.model)
    assert "cannot be saved" not in "".join(capsys.readouterr())
    torch.save(trainer.model, io.BytesIO())


def test_saved_keys_have_no_wrapper_at_any_depth():
    class Wrapped(Noisy):
        def build_model(self):
            inner = nn.DataParallel(nn.Sequential(torch.compile(nn.Linear(6, 3), backend="eager")), device_ids=[])
            return torch.compile(nn.Sequential(inner), backend="eager")

    dt.train(hooked(Wrapped, stop_at(4)), model_dir="run")
    assert list(weights("run")) == ["0.0.weight", "0.0.bias"]
    assert_same(dt.train(Wrapped, model_dir="run"), dt.train(Wrapped))
