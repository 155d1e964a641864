"""Runs that add parameter groups, and whose hooks give scores. As a program, it makes those for several ranks."""

import json
from pathlib import Path

import torch
from torch import nn

import dtrain as dt
from support.estimators import Plain
from support.hooks import Rates, by_hand, hooked, stop_at


class Probe(Plain):
    """Its optimizer has only the head."""

    def build_optimizer(self):
        self.model[0].requires_grad_(False)
        return torch.optim.AdamW(self.model[2].parameters(), 0.05)


def unfreeze(model, optimizer, **options):
    optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters(), **options})


def grow(model, optimizer, **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(dt.rank())
        model.append(nn.Linear(3, 3).to(model[0].weight))
    optimizer.add_param_group({"params": model[-1].parameters(), **options})


class Adds(dt.Hook):
    """Calls `add` at an event, once so many steps are done."""

    def __init__(self, add, step=7, event="pre_step", phase="train", **options):
        self.add, self.when, self.options = add, (step, event, phase), options

    def at(self, event, trainer):
        if (trainer.step, event, trainer.phase) == self.when:
            self.add(trainer.model, trainer.optimizer, **self.options)

    def pre_step(self, trainer):
        self.at("pre_step", trainer)

    def post_step(self, trainer):
        self.at("post_step", trainer)

    def post_epoch(self, trainer):
        self.at("post_epoch", trainer)


class Scores(dt.Hook):
    """Gives what a function of the trainer returns, at the end of each validation."""

    def __init__(self, function):
        self.function = function

    def post_epoch(self, trainer):
        if trainer.phase == "valid":
            trainer.score(self.function(trainer))


class OnlyOnChief(Scores):
    pass


class InStep(Probe):
    def step(self, batch):
        if self.progress.step == 7 and len(self.optimizer.param_groups) == 1:
            unfreeze(self.model, self.optimizer, lr=0.01)
        return super().step(batch)


class InOptimize(Probe):
    def optimize(self, batch):
        if self.progress.step == 7:
            grow(self.model, self.optimizer, lr=0.01)
        super().optimize(batch)


GROWING = hooked(Probe, Adds(unfreeze, 4, lr=0.01), Adds(grow, 6, "post_epoch", lr=0.02))
SETTINGS = {"lr_curve": [["cos", 0, "rest"]], "average": "ema"}


def added_groups():
    dt.train(GROWING, model_dir="unbroken", **SETTINGS)
    for estimator in (InStep, InOptimize):
        dt.train(estimator, model_dir=estimator.__name__, **SETTINGS)
    dt.train(GROWING, fork_from="unbroken", fork_at="8 steps", model_dir="fork")
    for step in (5, 6, 8):
        dt.train(hooked(GROWING, stop_at(step)), model_dir="broken", keep=10, **SETTINGS)
    dt.train(hooked(GROWING, by_hand(10, "rollback 5")), model_dir="broken")


def scores():
    hooks = [OnlyOnChief(lambda _: {"own": 7})] if dt.is_chief() else []
    hooks += [
        Scores(lambda trainer: {"chief": trainer.step} if dt.is_chief() else {}),
        Scores(lambda _: {"mean": dt.rank(), "weighted": (dt.rank(), 1 + 2 * dt.rank())}),
        dt.Plateau("chief", 0.5, patience=1, mode="min"),
        rates := Rates(),
    ]
    result = dt.train(hooked(Plain, *hooks), model_dir="scores", best_metric="chief", best_mode="min")
    return {"valid": result.valid, "best": result.best["chief"], "lr": rates.seen[17]}


if __name__ == "__main__":
    added_groups()
    Path(f"scores.{dt.rank()}.json").write_text(json.dumps(scores()))
