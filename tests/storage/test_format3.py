"""format3/ is a run folder of format version 3, and is never rewritten. Every later version must open it whole.

It is `App` below with SETTINGS, steered by hand: `lr 0.2` at step 8, `rollback` at step 12, and `stop` at step 14.
"""

import copy
import random
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from support.commands import ctl
from support.old_formats import ROUNDING, SETTINGS
from support.old_formats import App as Plain
from support.run_folders import assert_same, kept

import dtrain as dt
from dtrain.cli.program import main

pytestmark = pytest.mark.quick


class App(Plain):
    """Its state has edits, a block that is stored once, and objects that are made in mid-run."""

    def build_model(self):
        self.warmth, self.bank, self.recent = [0.0], np.zeros(2500), deque(maxlen=3)
        return super().build_model()

    def step(self, batch):
        if self.progress.step == 3:
            self.teacher, self.rng = copy.deepcopy(self.model[0]).requires_grad_(False), random.Random(0)
            self.bank[-1] = 0.5
        self.warmth[0] += 0.1
        self.recent.append((batch[0].mean(), self.rng.random() if hasattr(self, "rng") else 0))
        step = super().step(batch)
        taught = (step.output - self.teacher(batch[0])).square().mean() if hasattr(self, "teacher") else 0
        return step.loss * (self.warmth[0] + sum(self.recent[0])) + self.bank[-1] * taught


@pytest.fixture
def run():
    return shutil.copytree(Path(__file__).with_name("format3"), "run", symlinks=True)


def test_it_resumes_with_its_history_and_its_state(run):
    result = dt.train(App, model_dir=run)
    assert [row["step"] for row in result.history] == [5, 10, 15, 20]
    assert_same(result, dt.train(App, **SETTINGS), ROUNDING)


def test_its_branch_is_returned_to(run):
    assert "12" in kept(run)
    assert ctl(run, "rollback", 12) == 0
    scheduled = dt.train(App, **SETTINGS, schedule=[["8 steps", "lr", 0.2]])
    assert_same(dt.train(App, model_dir=run), scheduled, ROUNDING)


@pytest.mark.medium
def test_it_is_forked(run):
    assert_same(dt.train(App, fork_from=run, fork_at="7 steps"), dt.train(App, **SETTINGS), ROUNDING)


def test_it_is_listed_and_displayed(run, capsys):
    assert main(["runs", run]) == main(["viz", run, "--html", "run.html"]) == 0
    assert "stopped" in capsys.readouterr().out
    assert "lr 0.2" in Path("run.html").read_text()
