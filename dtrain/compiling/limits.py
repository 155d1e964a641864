"""Seeing to it that a run does not trace or compile without end."""

from typing import Any

from dtrain.compiling.programs import CannotCompile

MAX_PROGRAMS = 16  # in a run
MAX_STREAK = 8  # steps in a row that each need a new trace
MAX_TRACES = 32  # in a start, and one more for each STEPS_PER_TRACE steps
STEPS_PER_TRACE = 100

KEEPS_CHANGING = (
    "it reads something that keeps changing, such as a list that it appends to. TORCH_LOGS=recompiles shows what"
)


class TooManyPrograms(CannotCompile):
    """The operations themselves keep changing, so the model alone would be compiled again and again too."""


class Limits:
    """Raises CannotCompile when there is too much that is new. A resumed run is stopped at the same step.

    A shallow copy is a snapshot.
    """

    def __init__(self) -> None:
        self._digests: list[str] = []
        self._streak = 0
        self._step = -1  # the latest that ran a graph
        self._step_was_new = False
        self._allowance: float = MAX_TRACES

    def begin_step(self, step: int) -> None:
        """Call this before each call of a graph."""
        if step != self._step:
            self._step = step
            self._streak = self._streak if self._step_was_new else 0
            self._step_was_new = False
            self._allowance += 1 / STEPS_PER_TRACE

    def add(self, digest: str) -> None:
        """Count a new trace, which has led to the program with this digest."""
        if digest not in self._digests:
            if len(self._digests) == MAX_PROGRAMS:
                raise TooManyPrograms(f"its operations or their shapes have taken over {MAX_PROGRAMS} forms")
            self._digests = [*self._digests, digest]
        self.count_trace()
        if self.is_exceeded:
            raise CannotCompile(KEEPS_CHANGING)

    def count_trace(self) -> None:
        """Count a new trace, and leave it to the caller to ask `is_exceeded`."""
        if not self._step_was_new:
            self._step_was_new = True
            self._streak += 1
        self._allowance -= 1

    @property
    def is_exceeded(self) -> bool:
        return self._streak > MAX_STREAK or self._allowance < 0

    def state_dict(self) -> dict[str, Any]:
        return {"digests": list(self._digests), "streak": self._streak if self._step_was_new else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._digests = list(state["digests"])
        self._streak = state["streak"]
        self._step_was_new = True
