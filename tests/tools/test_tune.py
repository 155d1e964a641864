"""Timing the settings that only affect speed."""

import time
from pathlib import Path

import pytest
import torch
from support.estimators import Noisy, Plain, points
from support.waiting import DELAY

import dtrain as dt
from dtrain.tools import tune


def test_tune_keeps_only_clear_gains_and_marks_what_changes_the_numbers():
    def seconds(settings):
        if "compile" in settings:
            raise RuntimeError("no compiler")
        factors = {"threads": 0.5, "precision": 0.8, "num_workers": 0.99, "data_format": 2}
        return torch.tensor([factors[key] for key in settings]).prod().item()

    choices = [
        {"data_format": "channels_last"},
        {"threads": 1},
        {"num_workers": 2},
        {"precision": "bf16"},
        {"compile": True},
    ]
    result = tune.tune(choices, seconds, Path("tuned.ini"))
    result.write()
    ctx = dt.Trainer(Plain, "tuned.ini").ctx
    assert (result.settings, result.gain) == ({"threads": 1, "precision": "bf16"}, pytest.approx(2.5))
    assert (ctx.threads, ctx.precision) == (1, "bf16")
    assert '"bf16"  # changes the numbers' in Path("tuned.ini").read_text()


@pytest.mark.slow
def test_tune_finds_that_a_waiting_loader_needs_workers(monkeypatch):
    class Slow(Noisy):
        def build_data(self):
            return dt.data.Data(points(500), transform=lambda x: time.sleep(DELAY / 10) or x)

    offered, candidates = [], tune.candidates
    monkeypatch.setattr(tune, "candidates", lambda parts: offered.extend(candidates(parts)) or [{"num_workers": 4}])
    assert dt.Trainer(Slow, matmul="torch").tune().settings == {"num_workers": 4}
    compiled = {"compile": True, "compile_mode": "default"}
    assert offered == [{"matmul": "onednn"}, {"num_workers": 1}, {"precision": "bf16"}, compiled]
