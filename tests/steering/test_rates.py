"""The optimizer's rate follows the curves."""

import pytest
import torch
from support.estimators import Plain
from support.hooks import At, Rates, hooked
from support.run_folders import assert_same

import dtrain as dt

pytestmark = pytest.mark.quick


def test_the_optimizer_follows_the_curves_and_the_floor():
    rates, betas = Rates(), Rates("betas")
    curves = {"lr_curve": [["linear", 0, "rest"]], "momentum_curve": [["linear", 0.5, "2 steps"]]}
    dt.train(hooked(Plain, rates, betas), optim="Adam", max_steps=5, lr_minimal=0.015, **curves)
    assert list(rates.seen.values()) == pytest.approx([0.05, 0.04, 0.03, 0.02, 0.015])
    assert [beta for beta, _ in betas.seen.values()] == pytest.approx([0.9, 0.7, 0.5, 0.5, 0.5])


class OwnOptimizer(Plain):
    class Settings(dt.Settings):
        samples: int = 53
        valid_samples: int = 21

    def build_optimizer(self):
        groups = [{"params": self.model[0].parameters(), "lr": 0.003}, {"params": self.model[2].parameters()}]
        return torch.optim.SGD(groups, lr=0.03, momentum=0.5)


@pytest.mark.parametrize(("given", "expected"), [({}, [0.0015, 0.015]), ({"lr_initial": 0.2}, [0.01, 0.1])])
def test_a_users_optimizer_keeps_its_ratios_and_its_rate_unless_one_is_given(given, expected):
    trainer = dt.Trainer(OwnOptimizer, max_ep=2, lr_curve=[["*", 0.5, 1, 1]], **given)
    first = trainer.train()
    assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx(expected)
    assert trainer.optimizer.param_groups[0]["momentum"] == 0.5
    assert_same(dt.train(OwnOptimizer, first.run_dir / "config.ini"), first)


def test_build_curve_gives_the_rate_and_any_other_write_raises():
    rates = Rates()
    dt.train(hooked(type("Own", (Plain,), {"build_curve": lambda _: lambda s: 0.1 / (s + 1)}), rates), max_steps=3)
    assert list(rates.seen.values()) == pytest.approx([0.1, 0.05, 0.1 / 3])
    with pytest.raises(dt.ConfigError, match=r"Something set an optimizer's lr to 0\.5"):
        dt.train(hooked(Plain, At(2, lambda trainer: trainer.optimizer.param_groups[0].update(lr=0.5))))
