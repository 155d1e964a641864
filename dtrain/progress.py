"""How far a run has come. All of it is in each checkpoint."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Progress:
    step: int = 0  # optimizer steps done
    epoch: int = 0  # epochs done
    position: int = 0  # samples done in this epoch
    settled: bool = False  # whether the validation and commands that are due at this step have run
    sums: dict[str, Any] = field(default_factory=dict)  # of this epoch's training metrics
    train: dict[str, float] = field(default_factory=dict)  # the metrics of the latest whole epoch
    valid: dict[str, float] = field(default_factory=dict)  # the metrics of the latest validation
    best: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    stale: int = 0  # validations since the best
    anchor: int | None = None  # the step of the latest checkpoint that the settings, not the clock, asked for
    history: list[dict[str, Any]] = field(default_factory=list)
    products: dict[str, list[tuple[int, int, int]]] = field(default_factory=dict)  # the shapes that oneDNN takes
