"""A run that goes on from a checkpoint says at once if it does not meet what it met before."""

import pytest
import torch
from support.commands import ctl
from support.devices import DEVICE
from support.estimators import Noisy, points
from support.hooks import by_hand, hooked, stop_at

import dtrain as dt
from dtrain.data.splits.base import Split

HIDDEN = {}


@pytest.fixture(autouse=True)
def hidden_state():
    HIDDEN.update(calls=0, shift=0.0)


class Drifting(Noisy):
    def step(self, batch):
        HIDDEN["calls"] += self.model.training
        return super().step(batch).loss * (1 + HIDDEN["calls"] / 100)


class Shifted(torch.utils.data.Dataset):
    def __len__(self):
        return 53

    def __getitem__(self, row):
        x, y = points(53)
        return x[row] + HIDDEN["shift"] * torch.rand(()), y[row]


class Reading(Noisy):
    def build_data(self):
        return dt.data.Data(Shifted())


def resume(app):
    dt.train(hooked(app, stop_at(10)), model_dir="run")
    assert ctl("run", "rollback", 6) == 0
    dt.train(app, model_dir="run")


def roll_back(app):
    dt.train(hooked(app, by_hand(10, "rollback 6")))


def fork(app):
    dt.train(app, fork_from=dt.train(app, keep=9).run_dir, fork_at=1)


@pytest.mark.parametrize("repeat", [resume, roll_back, fork])
def test_another_loss_at_a_repeated_step_is_said_once(repeat, capsys):
    repeat(Noisy)
    assert not capsys.readouterr().err
    repeat(Drifting)
    warnings = capsys.readouterr().err
    assert warnings.count("The loss at step") == 1
    assert "The loss at step 7 is" in warnings or DEVICE != "cpu"  # an accelerator's losses may differ a little


def test_a_change_that_is_made_on_purpose_is_no_difference(capsys):
    run = dt.train(hooked(Noisy, by_hand(10, "rollback 6"), by_hand(11, "rollback 6", "lr 0.01")), keep=9)
    dt.train(Noisy, fork_from=run.run_dir, fork_at=1, momentum=0.5)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_another_batch_after_a_stop_is_said(shift, capsys, monkeypatch):
    monkeypatch.setattr(Split, "fingerprint", lambda self: "", raising=False)
    dt.train(hooked(Reading, stop_at(8)), model_dir="run")
    HIDDEN["shift"] = shift
    dt.train(Reading, model_dir="run")
    assert capsys.readouterr().err.count("The batch of step 9 is not the one that followed") == shift
