"""`check` catches planted mistakes, names them, and leaves nothing behind."""

import itertools
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.commands import exit_status
from support.estimators import Noisy, Plain, Tokens, points
from support.repository import ROOT, app
from torch import nn

import dtrain as dt

CALLS = [0]


class GlobalCount(Plain):
    def step(self, batch):
        CALLS[0] += 1
        return super().step(batch).loss * (1 + CALLS[0] / 1e3)


class ClassCount(Plain):
    calls = 0

    def step(self, batch):
        ClassCount.calls += 1
        return super().step(batch).loss * (1 + self.calls / 1e3)


def with_closure():
    state = {"calls": 0}

    def gain():
        state["calls"] += 1
        return 1 + state["calls"] / 1e3

    class ClosureCount(Plain):
        def step(self, batch):
            return super().step(batch).loss * gain()

    return ClosureCount


class Cycling(Plain):
    def build_model(self):
        self.gains = (gain for gain in itertools.cycle([1, 1, 1, 2, 3]))
        return super().build_model()

    def step(self, batch):
        return super().step(batch).loss * next(self.gains)


class Unseeded(Plain):
    def build_data(self):
        x, y = points(80, dtype=torch.float64)
        rows = np.random.default_rng().permutation(80)[:50]
        return dt.data.Data((x[rows], y[rows]))


class Summed(Plain):
    def step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1], reduction="sum")


class Uncounted(Tokens):
    def step(self, batch):
        return super().step(batch).loss


class Detached(Plain):
    def forward(self, inputs):
        return self.model[1:](self.model[0](inputs).detach())


class Forgotten(Plain):
    def build_optimizer(self):
        return torch.optim.SGD(self.model[2].parameters(), 0.1)


class Listed(Plain):
    def build_model(self):
        model = super().build_model()
        model.blocks = [nn.Linear(6, 6).double()]
        return model

    def forward(self, inputs):
        return self.model(self.model.blocks[0](inputs))


class Softmaxed(Plain):
    def build_model(self):
        return super().build_model().append(nn.Softmax(1))


class SoftmaxedInStep(Plain):
    def step(self, batch):
        return F.cross_entropy(input=self.model(batch[0]).softmax(1), target=batch[1])


class Blind(Plain):
    def forward(self, inputs):
        return self.model(inputs * 0)


class Waiting(Plain):
    def build_data(self):
        return dt.data.Data(points(53, dtype=torch.float64), transform=lambda x: time.sleep(0.01) or x)


class Overflowing(Plain):
    def step(self, batch):
        return super().step(batch).loss / 0


@pytest.mark.parametrize(
    ("estimator", "test", "words"),
    [
        (GlobalCount, "resume", "The global CALLS changed"),
        (ClassCount, "resume", "The class attribute ClassCount.calls changed"),
        (with_closure(), "resume", "The closure variable state changed"),
        (Cycling, "resume", "self.gains is an iterator"),
        (Unseeded, "resume", "build_data gives other samples each time"),
        (Summed, "division", "and of their parts"),
        (Uncounted, "division", "dt.Step(loss, count)"),
        (Detached, "gradients", "No gradient reaches 0.weight, 0.bias"),
        (Forgotten, "gradients", "No optimizer has 0.weight, 0.bias"),
        pytest.param(Listed, "gradients", "The layers in model.blocks are never trained", marks=pytest.mark.cpu),
        (Softmaxed, "overfit", "remove the softmax"),
        (SoftmaxedInStep, "overfit", "remove the softmax"),
        (Blind, "overfit", "The gradient of 0.weight is zero"),
        (Waiting, "data", "num_workers"),
        (Overflowing, "steps", "became inf at step 1"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_mistake_is_named(estimator, test, words):
    report = dt.Trainer(estimator).check()
    (finding,) = (finding for finding in report.findings if finding.name == test)
    assert (report.passed, finding.passed) == (False, False), str(report)
    assert words in finding.detail


def test_a_step_may_set_cudnns_flags():
    class Flagged(Plain):
        def step(self, batch):
            with torch.backends.cudnn.flags(enabled=False):
                return super().step(batch)

    assert all(finding.passed for finding in dt.Trainer(Flagged).check().findings)


@pytest.mark.quick
def test_the_exit_status_tells_and_no_file_is_written(capsys):
    assert (exit_status(Noisy, "check"), exit_status(Detached, "check")) == (0, 1)
    assert "1 of 6 checks failed." in capsys.readouterr().out
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "config", "settings"),
    [
        ("mnist", "mnist", {}),
        ("mnist", "mnist_fast", {"dataset": "mnist-sample"}),
        ("gan", "gan", {}),
        ("language_model", "language_model", {"width": 32}),
        ("tabular", "tabular", {}),
        ("tabular", "tabular_regression", {}),
    ],
)
def test_no_app_raises_a_false_alarm(name, config, settings, monkeypatch):
    monkeypatch.chdir(ROOT)
    (estimator,) = (value for key, value in vars(app(name)).items() if key.endswith("Estimator"))
    report = dt.Trainer(estimator, f"configs/{config}.ini", **settings).check()
    assert report, str(report)


def test_a_stream_with_a_generator_of_its_own_passes_the_check():
    class Endless(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rng = torch.Generator()

        def __iter__(self):
            return ((torch.randn(6, generator=self.rng).double(), 0) for _ in range(200))

    report = dt.Trainer(type("App", (Plain,), {"build_data": lambda _: dt.data.Data(Endless())})).check()
    assert report, str(report)
