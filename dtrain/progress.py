"""How far a run has come, and how well it scores. Both are in each checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dtrain.curves import Extent, Length


class _Saved:
    """A dataclass whose fields are its state."""

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class Progress(_Saved):
    step: int = 0  # optimizer steps done
    epoch: int = 0  # epochs done
    position: int = 0  # samples done in this epoch
    settled: bool = False  # whether the validation and commands that are due at this step have run
    sums: dict[str, Any] = field(default_factory=dict)  # of this epoch's training metrics
    train: dict[str, float] = field(default_factory=dict)  # the metrics of the latest whole epoch
    anchor: int | None = None  # the step of the latest checkpoint that the settings, not the clock, asked for
    rebatched: list[tuple[int, float, int]] = field(default_factory=list)  # as `Extent` has it

    def epochs(self, samples: int | None) -> float:
        """Epochs done, with the fraction where the number of samples in one is known."""
        return round(self.epoch + (self.position / samples if samples else 0), 5)


@dataclass
class Scores(_Saved):
    valid: dict[str, float] = field(default_factory=dict)  # the metrics of the latest validation
    valid_step: int | None = None
    best: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    matrices: dict[str, Any] = field(default_factory=dict)  # the metrics of the latest validation that are no numbers
    best_matrices: dict[str, Any] = field(default_factory=dict)
    scored_copy: str = ""  # the name of a copy of the model that validation scores in its place
    stale: int = 0  # validations since the best


def limit_reached(ctx: Mapping[str, Any], progress: Progress, scores: Scores, extent: Extent) -> str:
    """The setting by which the run is finished, if it is."""
    fraction = (ctx["max_ep"] or 0) % 1 and progress.step >= extent.step_at(Length(ctx["max_ep"], "epoch"), "max_ep")
    counts = {"max_ep": math.inf if fraction else progress.epoch, "max_steps": progress.step, "patience": scores.stale}
    return next((limit for limit, count in counts.items() if ctx[limit] and count >= ctx[limit]), "")
