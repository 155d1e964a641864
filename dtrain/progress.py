"""How far a run has come, and how well it scores. Both are in each checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dtrain.curves import Extent, Length


class _Checkpointed:
    """A base for dataclasses whose fields are saved in checkpoints, under their own names."""

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class Progress(_Checkpointed):
    """A run's position in its training, with the epoch's running metrics."""

    step: int = 0  # optimizer steps done
    epoch: int = 0  # epochs done
    position: int = 0  # samples done in this epoch
    settled: bool = False  # whether the validation and commands that are due at this step have run
    sums: dict[str, Any] = field(default_factory=dict)  # of this epoch's training metrics
    train: dict[str, float] = field(default_factory=dict)  # the metrics of the latest whole epoch
    anchor: int | None = None  # the step of the latest checkpoint that the settings, not the clock, asked for
    rebatched: list[tuple[int, float, int]] = field(default_factory=list)  # changes of epoch length; see `Extent`

    def epochs(self, samples: int | None) -> float:
        """Epochs done, with the fraction where the number of samples in one is known."""
        return round(self.epoch + (self.position / samples if samples else 0), 5)


@dataclass
class Scores(_Checkpointed):
    """The results of a run's latest and best validations."""

    valid: dict[str, float] = field(default_factory=dict)  # the metrics of the latest validation
    valid_step: int | None = None
    best: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    matrices: dict[str, Any] = field(default_factory=dict)  # the metrics of the latest validation that are no numbers
    best_matrices: dict[str, Any] = field(default_factory=dict)
    scored_copy: str = ""  # the name of a copy of the model that validation scores in its place
    stale: int = 0  # validations since the best


def limit_reached(ctx: Mapping[str, Any], progress: Progress, scores: Scores, extent: Extent) -> str:
    """The name of the setting whose limit the run has reached, or "" if it is not finished."""
    max_ep = ctx["max_ep"]
    is_fractional = max_ep and max_ep % 1
    if is_fractional and progress.step >= extent.step_at(Length(max_ep, "epoch"), "max_ep"):
        return "max_ep"
    counts = {"max_ep": progress.epoch, "max_steps": progress.step, "patience": scores.stale}
    return next((limit for limit, count in counts.items() if ctx[limit] and count >= ctx[limit]), "")
