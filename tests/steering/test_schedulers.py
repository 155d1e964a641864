"""Schedulers of torch, transformers and timm become curves."""

import itertools

import pytest
import torch
from support.estimators import points
from support.own_optimizers import assert_resumes, plain_loop, with_optimizer
from support.run_folders import assert_same
from torch import nn
from torch.optim import lr_scheduler

import dtrain as dt


def from_transformers(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 4, 18)


def in_sequence(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


@pytest.mark.parametrize(
    "schedule",
    [from_transformers, in_sequence, lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.05], total_steps=19)],
)
def test_a_scheduler_becomes_the_curve(schedule):
    def make(model):
        optimizer = torch.optim.AdamW(
            [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.01}], 0.02
        )
        return [optimizer], schedule(optimizer)

    expected = plain_loop(make, lambda scheduler: scheduler.step())[0].state_dict()
    assert_same(dt.train(with_optimizer(make)), expected, 1e-14)
    assert_resumes(with_optimizer(make))


def test_a_scheduler_by_epochs_in_a_fit_that_is_steered(capsys):
    def make(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return [optimizer], dt.optim.per_epoch(lr_scheduler.StepLR(optimizer, 1, 0.5))

    assert_same(dt.train(with_optimizer(make)), plain_loop(make, after_epoch=lambda s: s.step())[0].state_dict())
    assert "StepLR, once an epoch" in capsys.readouterr().out
    scheduler = make(model := nn.Linear(6, 3))[1]
    history = dt.fit(model, points(20), scheduler=scheduler, max_ep=3, schedule=[[2, "scale", 2]]).history
    assert [row["lr"] for row in history] == [0.1, 0.05, 0.05]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("schedule", "warns"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 10), True),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5), True),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch), True),
        (lambda optimizer: dt.optim.per_epoch(lr_scheduler.StepLR(optimizer, 1)), False),
        (lambda optimizer: dt.optim.per_step(lr_scheduler.StepLR(optimizer, 10)), False),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 250), False),
        (lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.1, 4), False),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1 - step / 250)), False),
    ],
)
def test_a_scheduler_that_seems_to_count_epochs_is_named(schedule, warns, capsys):
    model = nn.Linear(6, 3)
    scheduler = schedule(torch.optim.SGD(model.parameters(), 0.1))
    dt.fit(model, points(50), scheduler=scheduler, batch_size=1, max_ep=5, schedule=[["1 step", "stop"]])
    assert (f"{type(scheduler).__name__} steps after every batch" in "".join(capsys.readouterr())) == warns


@pytest.mark.parametrize("in_epochs", [True, False])
def test_a_scheduler_of_timm_gives_the_rates_of_its_own_loop_with_layer_decay(in_epochs):
    from timm.scheduler import CosineLRScheduler

    def make(model):
        groups = [{"params": model[0].parameters(), "lr_scale": 0.5}, {"params": model[2].parameters()}]
        optimizer, length = torch.optim.AdamW(groups, 0.02), 3 if in_epochs else 18
        options = {"warmup_t": length // 3, "warmup_lr_init": 0, "t_in_epochs": in_epochs}
        return [optimizer], CosineLRScheduler(optimizer, length, **options)

    class App(with_optimizer(make)):
        def build_curve(self):
            return self.scheduler

    steps, epochs = itertools.count(1), itertools.count(1)
    model, _ = plain_loop(make, lambda s: s.step_update(next(steps)), lambda s: s.step(next(epochs)))
    assert_same(dt.train(App), model.state_dict(), 1e-14)
    assert_resumes(App)


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        (lr_scheduler.ReduceLROnPlateau, "Use the hook dt.Plateau"),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda step: 1 - step]), "0 or more"),
    ],
)
def test_a_scheduler_that_cannot_be_a_curve_is_refused(schedule, cause):
    def make(model):
        optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model[::2]], 0.1)
        return [optimizer], schedule(optimizer)

    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(with_optimizer(make))


def test_a_scheduler_that_fit_is_not_given_is_asked_for():
    optimizer = torch.optim.SGD((model := nn.Linear(6, 3)).parameters(), 0.1)
    lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(dt.ConfigError, match=r"give it to dt\.fit"):
        dt.fit(model, points(20), optimizer=optimizer)
