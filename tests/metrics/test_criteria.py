"""Targets are fitted to the loss, and metrics follow it."""

import pytest
import torch.nn.functional as F
from sklearn import metrics as sk
from support.linear_fit import X, Y, fit
from support.run_folders import assert_same
from torch import nn

import dtrain as dt


@pytest.mark.parametrize(
    "data",
    [(X, Y.float()), (X, Y[:, None]), (X, Y.int()), (X.tolist(), Y.tolist()), (list(X), Y.tolist()), [X, Y]],
    ids=["floats", "a column", "int32", "lists", "a list of tensors", "a pair in a list"],
)
def test_labels_in_any_ordinary_form(data):
    assert_same(fit(3, data), fit(3, (X, Y)))


@pytest.mark.parametrize("loss", [F.mse_loss, nn.L1Loss(), nn.BCEWithLogitsLoss()])
def test_a_flat_target_is_not_broadcast_against_a_column_of_outputs(loss):
    assert_same(fit(1, (X, Y > 0), loss=loss), fit(1, (X, (Y > 0).float()[:, None]), loss=loss))


def test_yes_or_no_metrics_follow_the_loss():
    truth = (X[:, :3] > 0).float()
    many = fit(3, (X, truth), loss=nn.BCEWithLogitsLoss(), metrics=["accuracy", "f1"])
    guess = many.model(X) > 0
    assert many.valid["accuracy"] == pytest.approx((guess == truth).double().mean().item())
    assert many.valid["f1"] == pytest.approx(sk.f1_score(truth, guess, average="macro"))
    model, data = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), (X, truth[:, 0])
    scores = dt.fit(model, data, data, loss=nn.BCELoss(), metrics="accuracy", lr_initial=0.5).valid
    assert scores["accuracy"] == sk.accuracy_score(truth[:, 0], model(X) > 0.5) > 0.8
