"""A run that has ended gives its best model, and that model's scores and predictions."""

import csv
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.commands import exit_status
from support.estimators import Noisy
from support.hooks import by_hand, hooked
from support.run_folders import assert_same, weights
from support.three_splits import TEST, TRAIN, VALID, App, outputs
from torch import nn
from torch.utils.data import DataLoader, Dataset

import dtrain as dt

pytestmark = pytest.mark.quick


@pytest.fixture
def trained():
    """Its best checkpoint is not its last."""
    trainer = dt.Trainer(hooked(App, by_hand(12, "lr 30")), model_dir="run", best_metric="loss")
    result = trainer.train()
    assert result.best != result.valid
    return trainer, result


def test_the_best_model_is_a_copy_with_the_best_weights(trained):
    _, result = trained
    assert_same(result.best_model.state_dict(), weights(result, "best"))
    assert_same(result.model.state_dict(), weights(result, "latest"))
    assert not result.best_model.training and result.best_model is result.best_model
    unvalidated = dt.fit(nn.Linear(6, 3), TRAIN, max_ep=1)
    assert_same(unvalidated.best_model.state_dict(), unvalidated.model.state_dict())


def test_the_test_split_is_scored_with_the_best_checkpoint(trained, capsys):
    trainer, result = trained
    expected = F.cross_entropy(output := outputs(result.best_model, TEST[0]), TEST[1]).item()
    top1 = (output.argmax(1) == TEST[1]).float().mean().item()
    assert trainer.test() == pytest.approx({"loss": expected, "top1": top1})
    assert trainer.test("latest")["loss"] != pytest.approx(expected)
    assert exit_status(App, "test", "--model_dir", "run") == 0
    assert f"test loss {expected:.4f}" in capsys.readouterr().out.splitlines()[-1]
    with pytest.raises(dt.ConfigError, match="no test split"):
        dt.Trainer(Noisy, model_dir=dt.train(Noisy, max_ep=1).run_dir).test()


class Rows(Dataset):
    def __len__(self):
        return 33

    def __getitem__(self, index):
        return TEST[0][index], int(TEST[1][index])


@pytest.mark.medium
def test_predict_takes_samples_in_any_form_and_any_split(trained):
    trainer, result = trained
    Path("test").mkdir()  # as a project's own tests may have
    forms = [TEST[0], TEST[0].double().numpy(), TEST, Rows(), DataLoader(Rows(), 4, shuffle=True), "test"]
    for given, x in [*((form, TEST[0]) for form in forms), ("valid", VALID[0]), ("train", TRAIN[0])]:
        torch.testing.assert_close(trainer.predict(given), outputs(result.best_model, x))
    for count in (1, 2, 3):
        torch.testing.assert_close(trainer.predict(list(TEST[0][:count])), outputs(result.best_model, TEST[0][:count]))
    found = trainer.predict("train", loss=True)
    torch.testing.assert_close(found.loss, F.cross_entropy(found.output, TRAIN[1], reduction="none"))
    assert found.target.equal(TRAIN[1])
    with pytest.raises(dt.ConfigError, match="no targets"):
        trainer.predict(TEST[0], loss=True)
    with pytest.raises(dt.ConfigError, match="no vaild split"):
        trainer.predict("vaild")


def test_a_splits_csv_has_each_samples_loss(trained):
    trainer, _ = trained
    assert exit_status(App, "predict", "--model_dir=run", "--input=valid") == 0
    with Path("predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["target"]) for row in rows] == VALID[1].tolist()
    assert [float(row["loss"]) for row in rows] == pytest.approx(trainer.predict("valid", loss=True).loss.tolist())
