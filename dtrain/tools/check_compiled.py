"""The part of `check` that compares compiled steps with eager ones."""

from statistics import median
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dtrain.metrics.named import Sums

TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "bf16": 1e-1, "fp16": 1e-1}  # by precision, for a loss
UPDATE_TOLERANCE = 20  # times that, for the change of the weights, since Adam magnifies rounding


class Outcome(NamedTuple):
    """What some steps from the first weights have led to."""

    losses: Sums
    changes: dict[str, Tensor]  # of each parameter


def difference(compiled: Outcome, eager: Outcome, precision: str) -> str:
    """Say in what the two differ by more than rounding, if they do."""
    tolerance = TOLERANCES[precision]
    scale = np.abs(np.nan_to_num(eager.losses)).max()
    apart = ~np.isclose(compiled.losses, eager.losses, rtol=0, atol=tolerance * scale, equal_nan=True)
    if apart.any():
        step = int(apart.argmax())
        return (
            f"The loss of step {step + 1} is {compiled.losses[step]:.5g} compiled, and {eager.losses[step]:.5g} eager."
        )
    errors = [
        float((compiled.changes[name] - change).norm() / change.norm())
        for name, change in eager.changes.items()
        if change.any()
    ]
    if errors and median(errors) > min(0.5, UPDATE_TOLERANCE * tolerance):
        return f"The compiled updates are {median(errors):.0%} off the eager ones."
    return ""
