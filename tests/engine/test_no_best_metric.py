"""A run whose validation gives no metric of known direction trains on, unless something goes by the best score."""

import pytest
import torch
from support.run_folders import assert_same
from torch import nn

import dtrain as dt

X = torch.arange(16.0).reshape(8, 2) / 16


class Undirected(dt.Estimator):
    def build_data(self):
        return dt.data.Data((X, X), (X, X))

    def build_model(self):
        return nn.Linear(2, 2)

    def build_criterion(self):
        return nn.MSELoss()

    def valid_step(self, batch):
        return None

    def build_hooks(self):
        return [Scoring()]


class Scoring(dt.Hook):
    def post_epoch(self, trainer):
        if trainer.phase == "valid":
            trainer.score({"nll": trainer.step})


def test_the_last_checkpoint_counts_as_the_best(capsys):
    dt.train(Undirected, max_ep=2, model_dir="run")
    result = dt.train(Undirected, max_ep=3, model_dir="run")
    assert (result.valid, result.best) == ({"nll": 3}, {})
    assert_same(result.best_model.state_dict(), result.model.state_dict())
    assert "".join(capsys.readouterr()).count("the last checkpoint counts as the best") == 1
    torch.testing.assert_close(dt.Trainer(Undirected, model_dir="run").predict(X), result.model(X))


@pytest.mark.parametrize("settings", [{"patience": 2}, {"best_mode": "max"}])
def test_a_setting_that_goes_by_the_best_is_refused(settings):
    with pytest.raises(dt.ConfigError, match=r"\(nll\)\. Choose one as best_metric"):
        dt.train(Undirected, max_ep=2, **settings)


@pytest.mark.slow
def test_a_studys_trial_is_refused():
    with pytest.raises(dt.Error, match="Choose one as best_metric"):
        dt.sweep(Undirected, {"lr_initial": [0.1]}, max_ep=2)
