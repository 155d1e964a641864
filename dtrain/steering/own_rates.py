"""Steering the learning rates that the user's code sets itself, as a plateau scheduler does."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from torch.optim import Optimizer

FACTOR = "lr_factor"  # the key under which a parameter group holds what multiplies its own rate
STATE = "lr_steering"  # the key under which the lead group holds the rest, so that it is saved with the optimizer


class OwnRates:
    """Leaves each group's `lr` to the user's code, and multiplies it only while the optimizer steps.

    The factor is the run's curve, which is level unless it is steered, over a reference. That is the rate that the lead
    group was built with, or after an `lr` command the rate that it had then. The groups have their `lr_multiple`.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        places = [(optimizer, index) for optimizer in optimizers for index in range(len(optimizer.param_groups))]
        multiples = [optimizer.param_groups[index]["lr_multiple"] for optimizer, index in places]
        lead = multiples.index(1.0 if 1.0 in multiples else max(multiples))
        self._optimizer, self._index = places[lead]
        built = built_rate(self._lead) / multiples[lead]
        self._lead[STATE] = {"built": built, "reference": built, "set_at": None, "lr": float(self._lead["lr"])}
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group[FACTOR] = 1.0
            optimizer.step = _steered_step(optimizer)  # type: ignore[method-assign]

    @property
    def _lead(self) -> dict[str, Any]:
        return self._optimizer.param_groups[self._index]  # looked up, since loading a state makes new groups

    def before_step(self, curve: float, set_at: int | None) -> None:
        """Take the curve's value for the coming step. `set_at` is the step of the `lr` command in force, if any."""
        state = self._lead[STATE]
        state["lr"] = float(self._lead["lr"])
        if state["set_at"] != set_at:
            state["set_at"] = set_at
            state["reference"] = state["built"] if set_at is None or not state["lr"] else state["lr"]
        factor = curve / state["reference"] if state["reference"] else 1.0
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group[FACTOR] = factor

    def in_effect(self, curve: float) -> float:
        """The lead group's rate in the latest step, if the curve has this value."""
        state = self._lead[STATE]
        return state["lr"] * (curve / state["reference"]) if state["reference"] else state["lr"]


def as_steered(group: dict[str, Any]) -> dict[str, Any]:
    """A group's options as its update is to have them."""
    factor = group.get(FACTOR, 1)
    return group if factor == 1 else group | {"lr": group["lr"] * factor}


def _steered_step(optimizer: Optimizer) -> Callable[..., Any]:
    step = optimizer.step

    @wraps(step)
    def steered_step(*args: Any, **kwargs: Any) -> Any:
        own = [(group, group["lr"]) for group in optimizer.param_groups if group.get(FACTOR, 1) != 1]
        for group, _ in own:
            group["lr"] = as_steered(group)["lr"]
        try:
            return step(*args, **kwargs)
        finally:
            for group, lr in own:
                group["lr"] = lr

    return steered_step


def built_rate(group: dict[str, Any]) -> float:
    """A group's rate before any scheduler changed it."""
    return float(group.get("initial_lr", group["lr"]))
