"""Groups that follow different curves, and groups that are added in mid-run."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest
import torch
from support.commands import launcher
from support.estimators import Plain, points
from support.hooks import At, by_hand, hooked, stop_at
from support.own_optimizers import assert_resumes, plain_loop, with_optimizer
from support.run_folders import assert_same
from support.scenarios.groups import GROWING, SETTINGS, Adds, InOptimize, InStep, Probe, grow, unfreeze
from torch.optim import lr_scheduler

import dtrain as dt

SCHEDULES = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 18, eta_min=0.004),
    "lambdas": lambda optimizer: lr_scheduler.LambdaLR(optimizer, [lambda step: 0.9**step, lambda step: step >= 2]),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, [0.1, 0.02], total_steps=19, base_momentum=[0.5, 0.8], max_momentum=[0.9, 0.95]
    ),
}


class AllRates(dt.Hook):
    transient = ("seen",)

    def __init__(self, key="lr"):
        self.key, self.seen = key, {}

    def post_step(self, trainer):
        if trainer.phase == "train":
            self.seen[trainer.step - 1] = [group[self.key] for group in trainer.optimizer.param_groups]


def discriminative(schedule):
    def make(model):
        groups = [{"params": model[0].parameters(), "lr": 0.005}, {"params": model[2].parameters()}]
        optimizer = torch.optim.AdamW(groups, 0.05)
        return [optimizer], schedule(optimizer)

    return make


@pytest.mark.parametrize("name", SCHEDULES)
def test_groups_with_curves_of_their_own_equal_a_plain_loop(name):
    make = discriminative(SCHEDULES[name])
    assert_same(dt.train(with_optimizer(make)), plain_loop(make, lambda scheduler: scheduler.step())[0].state_dict())
    assert_resumes(with_optimizer(make))


@pytest.mark.quick
def test_steering_multiplies_every_groups_curve_by_one_factor():
    estimator = with_optimizer(discriminative(SCHEDULES["cosine"]))
    dt.train(hooked(estimator, plain := AllRates()))
    schedule = [["3 steps", "scale", 0.5], ["6 steps", "lr", 0.2], ["9 steps", "reset"]]
    result = dt.train(hooked(estimator, steered := AllRates()), schedule=schedule, lr_minimal=0.01)
    factors = [1] * 3 + [0.5] * 3 + [0.2 / plain.seen[6][1]] * 3 + [1] * 9
    for step, factor in enumerate(factors):
        body, head = plain.seen[step]
        assert steered.seen[step] == pytest.approx([max(body * factor, 0.001), max(head * factor, 0.01)])
    assert result.history[1]["lr"] == steered.seen[11][1]


def probing(model):
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[2].parameters(), 0.05)
    return [optimizer], lr_scheduler.ExponentialLR(optimizer, 0.9)


def plain_probe_then(add, **options):
    steps, models = itertools.count(1), []

    def after_step(scheduler):
        scheduler.step()
        if next(steps) == 7:
            add(models[0], scheduler.optimizer, **options)

    return plain_loop(lambda model: models.append(model) or probing(model), after_step)[0].state_dict()


@pytest.mark.parametrize("add", [unfreeze, grow])
def test_an_added_group_equals_a_plain_loop_with_a_scheduler(add):
    options = {"lr": 0.01, "weight_decay": 0.2, "betas": (0.5, 0.9)}
    estimator = hooked(with_optimizer(probing), Adds(add, **options))
    assert_same(dt.train(estimator), plain_probe_then(add, **options), 1e-13)
    assert_resumes(estimator)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "ratio"), [({"lr": 0.005}, 0.2), ({"lr": 0.05}, 2), ({"lr_multiple": 0.1}, 0.1), ({}, 1)], ids=str
)
def test_an_added_group_keeps_the_ratio_of_its_first_step(options, ratio):
    estimator = hooked(Probe, Adds(unfreeze, 7, "post_step", **options), rates := AllRates())
    dt.train(hooked(estimator, stop_at(7)), model_dir="run", lr_curve=[["*", 0.5, 1, 2]], schedule=[[2, "scale", 3]])
    dt.train(estimator, model_dir="run")
    assert rates.seen[7] == pytest.approx([0.025, 0.025 * ratio])
    assert rates.seen[17] == pytest.approx([0.0375, 0.0375 * ratio])


@pytest.mark.quick
def test_a_group_that_copies_anothers_options_has_the_rate_that_it_is_given():
    def copy(model, optimizer):
        optimizer.add_param_group(optimizer.param_groups[0] | {"params": list(model[0].parameters()), "lr": 0.001})

    dt.train(hooked(Probe, Adds(copy), rates := AllRates()))
    assert rates.seen[17] == pytest.approx([0.05, 0.001])


@pytest.mark.quick
def test_a_weight_decay_holds_in_a_run_that_has_none():
    dt.train(hooked(Plain, Adds(grow, weight_decay=0.1), decays := AllRates("weight_decay")), weight_decay=0)
    assert decays.seen[17] == [0, 0.1]


@pytest.mark.quick
def test_a_rate_that_has_no_ratio_to_the_runs_is_refused():
    with pytest.raises(dt.ConfigError, match="lr_multiple"):
        dt.train(hooked(Probe, Adds(unfreeze, lr=0.01)), lr_curve=[["=", 0, 1, 1]])


@pytest.mark.parametrize("add", [unfreeze, grow])
@pytest.mark.parametrize("when", [(7, "pre_step", "train"), (6, "post_epoch", "valid")], ids=str)
def test_an_added_group_is_resumed_and_rolled_back(add, when):
    estimator = hooked(Probe, Adds(add, *when, lr=0.01))
    unbroken = dt.train(estimator, **SETTINGS)
    for step in (4, 6, 8):
        dt.train(hooked(estimator, stop_at(step)), model_dir="run", keep=10, **SETTINGS)
    rollbacks = by_hand(10, "rollback 8"), by_hand(11, "validate", "rollback 6"), by_hand(13, "rollback 4")
    assert_same(dt.train(hooked(estimator, *rollbacks), model_dir="run"), unbroken)


@pytest.mark.parametrize(("estimator", "add"), [(InStep, unfreeze), (InOptimize, grow)])
def test_a_group_that_the_estimator_adds_equals_a_hooks(estimator, add):
    expected = dt.train(hooked(Probe, Adds(add, lr=0.01)), **SETTINGS)
    assert_same(dt.train(estimator, **SETTINGS), expected)
    assert_same(dt.train(estimator, accumulate=2, **SETTINGS), expected, 1e-12)
    assert_resumes(estimator, **SETTINGS)


@pytest.mark.parametrize("at", [3, 6, 12])
def test_a_run_that_adds_groups_is_forked(at):
    parent = dt.train(GROWING, model_dir="parent", keep=10, **SETTINGS)
    assert_same(dt.train(GROWING, fork_from="parent", fork_at=f"{at} steps"), parent)


def test_a_fork_with_another_optimizer_keeps_the_added_groups():
    estimator = hooked(Plain, Adds(grow, lr=0.01), rates := AllRates())
    dt.train(estimator, model_dir="parent")
    dt.train(estimator, fork_from="parent", optim="Adam", max_ep=4)
    assert rates.seen[23] == pytest.approx([0.05, 0.01])


@pytest.mark.quick
def test_an_added_layer_is_averaged():
    def note(trainer):
        weights.append(trainer.model[-1].weight.detach().clone())

    weights = []
    hooks = Adds(grow, lr=0.1), *(At(step, note) for step in range(13, 19))
    result = dt.train(hooked(Probe, *hooks), average="swa", average_start="12 steps")
    torch.testing.assert_close(result.model[-1].weight, torch.stack(weights).mean(0))


@pytest.mark.quick
def test_a_fit_gives_the_optimizer_back_with_the_groups_that_it_had():
    model = Plain.build_model(None)
    optimizer = torch.optim.Adam(model[2].parameters())
    dt.fit(model, points(20, 0, torch.float64), optimizer=optimizer, hooks=[Adds(unfreeze, 1)], max_steps=3)
    assert len(optimizer.state_dict()["param_groups"]) == 1


def test_a_group_that_begin_adds_is_resumed():
    class AtBegin(dt.Hook):
        def begin(self, trainer):
            unfreeze(trainer.model, trainer.optimizer, lr=0.01)

    assert_resumes(hooked(Probe, AtBegin()), **SETTINGS)


def test_two_ranks_add_groups_and_give_scores_as_one_does():
    done = subprocess.run([*launcher("torchrun", 2), "-m", "support.scenarios.groups"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    assert_same("unbroken", dt.train(GROWING, **SETTINGS), 1e-9)
    assert_same("broken", "unbroken")
    assert_same("fork", "unbroken")
    for estimator in (InStep, InOptimize):
        assert_same(estimator.__name__, dt.train(estimator, **SETTINGS), 1e-9)
    chief, other = (json.loads(Path(f"scores.{rank}.json").read_text()) for rank in range(2))
    assert chief == other
    assert chief["valid"].items() >= {"own": 7, "chief": 18, "mean": 0.5, "weighted": 0.75}.items()
    assert (chief["best"], chief["lr"]) == (6, 0.025)
