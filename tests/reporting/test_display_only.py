"""What is only there to be looked at cannot fail a run."""

import pytest
import torch
from support.estimators import Plain
from support.run_folders import assert_same, events
from torch import nn

import dtrain as dt
from dtrain.engine import misclassified


@pytest.mark.parametrize(("mean", "std"), [(0.28, 0.35), ([0.28], [0.35]), ([0.1, 0.2], 0.35), (0.28, [2.0, 4.0])])
def test_the_worst_samples_are_shown_as_they_were_before_any_form_of_normalize(mean, std):
    samples = torch.tensor([[1.5, -2.0]]).repeat(8, 1), torch.arange(8) % 2
    run = dt.fit(nn.Linear(2, 2), dt.data.Data(samples, samples, normalize=dt.data.Normalize(mean, std)), max_ep=1)
    assert {row[0] for row in events(run, "table")[0]["rows"]} == {"1.5, -2"}


@pytest.mark.parametrize(
    ("place", "name"),
    [
        (misclassified.exhibits, "table_message"),
        (misclassified.criteria, "probabilities"),
        (misclassified, "count_pairs"),
    ],
)
def test_a_failure_is_said_once_and_training_goes_on(place, name, monkeypatch):
    unbroken = dt.train(Plain)
    monkeypatch.setattr(place, name, lambda *_: 1 / 0)
    run = dt.train(Plain)
    assert_same(run, unbroken)
    assert (run.run_dir / "log.txt").read_text().count("only for display, so the run goes on. ZeroDivisionError") == 1
