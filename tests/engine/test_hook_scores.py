"""Scores that hooks give, and validation before any training."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.estimators import Noisy, Plain, points
from support.hooks import At, Rates, hooked
from support.run_folders import assert_same, events
from support.scenarios.groups import Scores

import dtrain as dt

pytestmark = pytest.mark.quick


class WithTest(Plain):
    def build_data(self):
        return dt.data.Data(*(points(20, seed, torch.float64) for seed in (0, 1)), test=points(9, 2, torch.float64))


def test_a_score_is_a_metric_like_any_other(capsys):
    peaked = Scores(lambda trainer: {"bleu": torch.tensor(-abs(trainer.step - 12))})
    estimator = hooked(Plain, peaked, dt.Plateau("bleu", 0.5, patience=1, mode="max"), rates := Rates())
    trainer = dt.Trainer(estimator, max_ep=9, best_metric="bleu", best_mode="max", patience=2)
    result = trainer.train()
    assert [row["valid"]["bleu"] for row in result.history] == [-6, 0, -6, -12]
    assert [message["bleu"] for message in events(result.run_dir, "tm")] == [-6, 0, -6, -12]
    assert (result.reason, result.best["bleu"], result.valid["bleu"], rates.seen[18]) == ("patience", 0, -12, 0.025)
    assert "bleu -12" in capsys.readouterr().out
    assert trainer.validate() == result.best


def test_a_hook_knows_which_split_it_scores():
    trainer = dt.Trainer(hooked(WithTest, Scores(lambda trainer: {trainer.split: 1})))
    assert trainer.test().keys() - trainer.train().valid.keys() == {"test"}
    assert "valid" in trainer.validate()


def test_without_a_set_the_scores_are_all_the_metrics():
    class Unsplit(Plain):
        def build_data(self):
            return dt.data.Data(points(20, 0, torch.float64))

    def validate(trainer):
        evaluator = trainer._built.evaluator
        seen.append((evaluator.validate(), evaluator.exhibits()))

    seen = []
    dt.train(hooked(Unsplit, Scores(lambda _: {"return": 3}), At(1, validate)))
    assert seen == [({"return": 3}, [])]


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ([At(2, lambda trainer: trainer.score({"bleu": 1}))], "called in post_step of 'train'"),
        ([Scores(lambda _: {"top1": 1})], "'top1' is taken"),
        ([Scores(lambda _: {"lr": 1})], "'lr' is taken"),
        ([Scores(lambda _: {"bleu": 1}), Scores(lambda _: {"bleu": 2})], "'bleu' is taken"),
        ([Scores(lambda _: {"bleu": torch.ones(2)})], "bleu must be one number"),
        ([Scores(lambda _: 0.3)], "takes numbers by name"),
        ([dt.Plateau("bleu", mode="max"), Scores(lambda _: {"bleu": 1})], "put that hook before Plateau"),
    ],
)
def test_a_score_that_cannot_be_taken_is_refused(hooks, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(hooked(Plain, *hooks))


@pytest.mark.parametrize(("method", "size", "seed"), [("validate", 20, 1), ("test", 9, 2)])
def test_without_a_run_the_model_is_scored_as_it_is_built(method, size, seed, capsys):
    scores = getattr(dt.Trainer(WithTest), method)()
    torch.manual_seed(0)
    x, y = points(size, seed, torch.float64)
    assert scores["loss"] == pytest.approx(F.cross_entropy(Plain.build_model(None)(x), y).item())
    assert "as build_model makes it" in capsys.readouterr().out
    assert not Path("runs").exists()


def test_a_run_or_a_checkpoint_that_is_named_must_be_there():
    with pytest.raises(dt.ConfigError, match="has no checkpoint"):
        dt.Trainer(Plain, model_dir="mistyped").validate()
    with pytest.raises(dt.ConfigError, match="Which run"):
        dt.Trainer(Plain).validate("latest")


def test_a_validation_at_step_0_scores_the_first_weights_and_changes_nothing():
    result = dt.train(Noisy, schedule=[[0, "validate"]])
    first = events(result.run_dir, "tm")[0]
    assert (first["s"], first["loss"]) == (0, pytest.approx(dt.Trainer(Noisy).validate()["loss"]))
    assert_same(result, dt.train(Noisy))


def test_a_run_with_no_data_set_has_only_the_hooks_scores():
    class Dataless(dt.Estimator):
        def build_data(self):
            return None

        def build_model(self):
            return torch.nn.Linear(1, 1)

        def step(self, batch):
            return self.model(torch.ones(1, device=self.device)).square().sum()

    estimator = hooked(Dataless, Scores(lambda trainer: {"return": -abs(trainer.step - 4)}))
    trainer = dt.Trainer(estimator, max_steps=20, validate_steps=2, best_metric="return", best_mode="max", patience=2)
    assert trainer.validate() == {"return": -4}
    result = trainer.train()
    assert (result.reason, result.step, result.valid) == ("patience", 8, {"return": -4})
    assert trainer.validate() == result.best == {"return": 0}
