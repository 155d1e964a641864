"""Steering the learning rates that the user's code sets itself, as a plateau scheduler does."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from torch.optim import Optimizer

MARK = "lr_is_own"  # the key that tells of a parameter group that its rate is state
STATE = "lr_steering"  # the key under which the lead group holds the rest, so that it is saved with the optimizer


class OwnRates:
    """Leaves each group's `lr` to the user's code, and multiplies it only while the optimizer steps.

    The factor is the run's curve, which is level unless it is steered, over a reference. That is the rate that the lead
    group was built with, or after an `lr` command the rate that it had then. The groups have their `lr_multiple`.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._factor = 1.0
        places = [(optimizer, index) for optimizer in optimizers for index in range(len(optimizer.param_groups))]
        multiples = [optimizer.param_groups[index]["lr_multiple"] for optimizer, index in places]
        lead = multiples.index(1.0 if 1.0 in multiples else max(multiples))
        self._optimizer, self._index = places[lead]
        built = built_rate(self._lead) / multiples[lead]
        self._lead[STATE] = {"built": built, "reference": built, "set_at": None, "lr": float(self._lead["lr"])}
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group[MARK] = True
            optimizer.step = self._steered(optimizer, optimizer.step)  # type: ignore[method-assign]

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
        self._factor = curve / state["reference"] if state["reference"] else 1.0

    def in_effect(self, curve: float) -> float:
        """The lead group's rate in the latest step, if the curve has this value."""
        state = self._lead[STATE]
        return state["lr"] * (curve / state["reference"]) if state["reference"] else state["lr"]

    def _steered(self, optimizer: Optimizer, step: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(step)
        def steered_step(*args: Any, **kwargs: Any) -> Any:
            if self._factor == 1:
                return step(*args, **kwargs)
            own = [(group, group["lr"]) for group in optimizer.param_groups]
            for group, lr in own:
                group["lr"] = lr * self._factor
            try:
                return step(*args, **kwargs)
            finally:
                for group, lr in own:
                    group["lr"] = lr

        return steered_step


def built_rate(group: dict[str, Any]) -> float:
    """A group's rate before any scheduler changed it."""
    return float(group.get("initial_lr", group["lr"]))
