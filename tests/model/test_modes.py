"""Which layers are in training mode."""

import pytest
from support.estimators import points
from support.hooks import At
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


def test_a_mode_that_the_user_chose_holds_and_a_part_that_arrives_in_eval_mode_trains():
    def part():
        return nn.Sequential(nn.Linear(6, 6), nn.Dropout())

    parts = {
        "chosen": part().requires_grad_(False).eval(),
        "frozen": part().requires_grad_(False),
        "arrived": part().eval(),
        "by hook": part().requires_grad_(False),
        "thawed": part().requires_grad_(False).eval(),
    }
    model, modes = nn.Sequential(*parts.values(), norm := nn.BatchNorm1d(6).eval(), nn.Linear(6, 3)), {}

    class Choosing(dt.Hook):
        def begin(self, trainer):
            parts["by hook"].eval()

    look = At(3, lambda _: modes.update({name: own[1].training for name, own in parts.items()}, norm=norm.training))
    thaw = At(1, lambda _: parts["thawed"].requires_grad_(True))
    dt.fit(model, points(20), points(5), hooks=[Choosing(), thaw, look], max_ep=3)
    assert modes == {"chosen": False, "frozen": True, "arrived": True, "by hook": False, "thawed": True, "norm": False}
