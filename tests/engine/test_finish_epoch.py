"""A hook's `finish_epoch` comes after the epoch's validation, and its scores are the epoch's."""

import pytest
import torch
from support.hooks import Interrupt
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick

X = torch.linspace(-1, 1, 40).view(20, 2)
DATA = X, (X[:, 0] > 0).long()


class Notes(dt.Hook):
    def __init__(self):
        self.seen = []

    def post_epoch(self, trainer):
        self.seen.append(trainer.phase)

    def finish_epoch(self, trainer):
        assert trainer.model.training and trainer.phase == "train"
        self.seen.append("finish")
        trainer.score({"double": 2 * trainer.metrics["loss"]})


def fit(*hooks, **settings):
    return dt.fit(nn.Linear(2, 2), DATA, DATA, hooks=hooks, batch_size=5, **settings)


def test_it_follows_each_epoch_and_any_validation():
    history = fit(notes := Notes(), max_ep=2, validate_ep=2).history
    assert notes.seen == ["train", "finish", "train", "valid", "finish"]
    assert [row["train"]["double"] for row in history] == [2 * row["train"]["loss"] for row in history]


def test_it_waits_for_a_validation_that_a_signal_has_cut_short():
    with pytest.raises(KeyboardInterrupt):
        fit(Notes(), Interrupt(4), max_ep=2, model_dir="a")
    fit(notes := Notes(), max_ep=2, model_dir="a")
    assert notes.seen == ["train", "valid", "finish"] * 2


def test_a_helper_of_that_name_is_not_called():
    class Helper(dt.Hook):
        def finish_epoch(self):
            raise AssertionError

    assert fit(Helper(), max_ep=1).state == "finished"
