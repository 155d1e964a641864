"""Options of an optimizer's groups that a hook sets."""

import pytest
import torch
from support.estimators import Plain
from support.hooks import Rates, by_hand, hooked, stop_at
from support.own_optimizers import assert_resumes, with_optimizer
from support.run_folders import assert_same

import dtrain as dt


class Sets(dt.Hook):
    """Sets an option of the optimizer before one step."""

    def __init__(self, step, **options):
        self.step, self.options = step, options

    def pre_step(self, trainer):
        if (trainer.phase, trainer.step) == ("train", self.step):
            trainer.optimizer.param_groups[0].update(self.options)


def first_group(estimator, **settings):
    (trainer := dt.Trainer(estimator, **settings)).train()
    return trainer.optimizer.param_groups[0]


@pytest.mark.parametrize("step", [0, 4, 6])  # the run's first, any, and the first after a resume
@pytest.mark.parametrize(
    "options",
    [{"eps": 0.1}, {"betas": (0.5, 0.999)}, {"betas": (0.9, 0.5)}, {"weight_decay": 0.3}, {"maximize": True}],
    ids=str,
)
def test_an_option_that_a_hook_sets_stays_and_is_resumed(options, step):
    estimator = hooked(Plain, Sets(step, **options))
    assert first_group(estimator, optim="Adam").items() >= options.items()
    assert_resumes(estimator, optim="Adam")


def test_a_second_beta_that_a_hook_sets_is_resumed_beside_a_curve_for_the_first():
    estimator = hooked(Plain, Sets(4, betas=(0.9, 0.5)))
    assert_resumes(estimator, optim="Adam", momentum_curve=[["linear", 0.5, "rest"]])


@pytest.mark.parametrize(("key", "value"), [("eps", 0.1), ("betas", (0.5, 0.6)), ("weight_decay", 0.3)])
def test_an_option_that_a_hook_sets_is_rolled_back(key, value):
    class Seen(Rates):
        def state_dict(self):
            return {}

    with dt.ctx(optim="Adam"):
        rolled = dt.train(hooked(Plain, Sets(8, **{key: value}), seen := Seen(key), by_hand(10, "rollback 6")))
        assert_same(rolled, dt.train(hooked(Plain, Sets(8, **{key: value}))))
    assert seen.seen[7] == seen.seen[0] != seen.seen[8] == value


def test_an_option_that_is_given_anew_holds_over_what_a_hook_has_set():
    def built_with(**options):
        return with_optimizer(lambda model: ([torch.optim.Adam(model.parameters(), **options)], None))

    dt.train(hooked(built_with(), Sets(2, eps=0.1, betas=(0.5, 0.6)), stop_at(4)), model_dir="run")
    group = first_group(hooked(built_with(eps=0.01), stop_at(6)), model_dir="run")
    assert (group["eps"], group["betas"]) == (0.01, (0.5, 0.6))
    group = first_group(built_with(eps=0.01, betas=(0.9, 0.7)), model_dir="run")
    assert (group["eps"], group["betas"]) == (0.01, (0.5, 0.7))
