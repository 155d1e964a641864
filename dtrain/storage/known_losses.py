"""The losses that a journal has of the steps after a checkpoint, for a run that is about to take them again."""

import math
from pathlib import Path
from typing import Any

from dtrain.config.settings import INCIDENTAL
from dtrain.link import journal
from dtrain.link.messages import Message, is_change, step_losses
from dtrain.link.view import REWINDING, View, lines_joined

_NO_BEARING = (*INCIDENTAL, "fork_from", "fork_at", "replay")  # on a step's loss; a replay's changes are recorded


def losses_after(folder: Path, step: int) -> dict[int, float]:
    """The loss, by step, that the run should meet if it goes on from its checkpoint of `step` and nothing is changed.

    Call it once the journal has the start or the rollback that came to that checkpoint. The losses are those of every
    earlier attempt from there: abandoned ones, and a fork's parent's. They end at the first recorded change or skip,
    and at the first step that was taken with other settings, ranks or device than the latest start's. They have six
    significant digits or more, and a step that had no loss is left out.
    """
    starts = list(journal.read(folder, "start"))
    if not starts:
        return {}
    conditions, parent = _conditions(starts[-1]), starts[-1].get("parent")
    own = _Attempts.read(folder, step, conditions)
    losses = own.losses(own.line)
    if parent and step <= parent["step"]:
        losses |= _Attempts.read(Path(parent["run"]), step, conditions).losses(parent["line"])
    return {at: loss for at, loss in sorted(losses.items()) if at <= own.first_change}


def _conditions(start: Message) -> dict[str, Any]:
    """What a start brings to the losses, besides the checkpoint and the code."""
    settings = {key: value for key, value in start.get("settings", {}).items() if key not in _NO_BEARING}
    return {"settings": settings, "workers": start.get("workers"), "device": start.get("device")}


class _Continuation:
    """The losses of all attempts that went on from one state."""

    def __init__(self) -> None:
        self.losses: dict[int, float] = {}  # of the first attempt that took each step
        self.end = math.inf  # the last step before one that was taken under other conditions


class _Attempts(View):
    """Owns, for each line of a run, what came after the state that the line had at one step."""

    def __init__(self, step: int, conditions: dict[str, Any]) -> None:
        self._step, self._conditions = step, conditions
        super().__init__()

    @classmethod
    def read(cls, folder: Path, step: int, conditions: dict[str, Any]) -> "_Attempts":
        attempts = cls(step, conditions)
        attempts.add(journal.read(folder, ("tb", *REWINDING)))
        return attempts

    def clear(self) -> None:
        super().clear()
        self.line = 0
        # On whichever line: a resume makes a recorded change again, and does not record that.
        self.first_change = math.inf
        self._by_line = {0: _Continuation()}
        self._comparable = False  # whether the present start has the conditions

    def losses(self, line: int) -> dict[int, float]:
        found = self._by_line.get(line, _Continuation())
        return {at: loss for at, loss in found.losses.items() if at <= min(found.end, self.first_change)}

    def _rewind(self, step: int, cause: Message) -> None:
        parent, self.line = lines_joined(cause, self.line)
        same_state = step >= self._step and parent in self._by_line
        self._by_line[self.line] = self._by_line[parent] if same_state else _Continuation()

    def _add(self, messages: list[Message]) -> None:
        for message in messages:
            if message["t"] == "start":
                self._comparable = _conditions(message) == self._conditions
            elif message["t"] == "tb" and message["s"] > self._step:
                self._add_losses(message)
            elif message["t"] == "ack" and message["ok"] and is_change(message) and message["s"] >= self._step:
                self.first_change = min(self.first_change, message["s"])

    def _add_losses(self, message: Message) -> None:
        continuation = self._by_line[self.line]
        for at, loss in step_losses(message).items():
            if not self._comparable:
                continuation.end = min(continuation.end, at - 1)
            elif at > self._step:
                continuation.losses.setdefault(at, loss)
