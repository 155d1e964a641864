"""The losses that a journal has of the steps after a checkpoint, for a run that is about to take them again."""

import math
from pathlib import Path
from typing import Any

from dtrain.config.paths import run_path
from dtrain.config.settings import FORK_SETTINGS, OPERATIONAL_SETTINGS
from dtrain.link import journal
from dtrain.link.messages import Message, is_change, step_losses
from dtrain.link.view import REWINDING_KINDS, View, parent_and_new_line

# The settings that cannot affect a step's loss. What a replay changes is recorded as commands.
_IRRELEVANT_SETTINGS = (*OPERATIONAL_SETTINGS, *FORK_SETTINGS, "replay")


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
    conditions = _conditions(starts[-1])
    parent = starts[-1].get("parent")
    attempts = _Attempts.read(folder, step, conditions)
    losses = attempts.losses(attempts.line)
    if parent and step <= parent["step"]:
        losses |= _Attempts.read(run_path(parent["run"]), step, conditions).losses(parent["line"])
    return {loss_step: loss for loss_step, loss in sorted(losses.items()) if loss_step <= attempts.first_change_step}


def _conditions(start: Message) -> dict[str, Any]:
    """The facts of a start message that the losses depend on, besides the checkpoint and the code."""
    settings = {key: value for key, value in start.get("settings", {}).items() if key not in _IRRELEVANT_SETTINGS}
    return {"settings": settings, "workers": start.get("workers"), "device": start.get("device")}


class _Continuation:
    """The losses of all attempts that went on from one state."""

    def __init__(self) -> None:
        self.losses: dict[int, float] = {}  # of the first attempt that took each step
        self.last_comparable_step = math.inf  # the last before one that was taken under other conditions


class _Attempts(View):
    """Collects, for each line of a run, the losses that followed the state that the line had at `step`."""

    def __init__(self, step: int, conditions: dict[str, Any]) -> None:
        self._step = step
        self._conditions = conditions
        super().__init__()

    @classmethod
    def read(cls, folder: Path, step: int, conditions: dict[str, Any]) -> "_Attempts":
        attempts = cls(step, conditions)
        attempts.add(journal.read(folder, ("tb", *REWINDING_KINDS)))
        return attempts

    def clear(self) -> None:
        super().clear()
        self.line = 0
        # On whichever line: a resume makes a recorded change again, and does not record that.
        self.first_change_step = math.inf
        self._continuation_by_line = {0: _Continuation()}
        self._comparable = False  # whether the latest start so far has the wanted conditions

    def losses(self, line: int) -> dict[int, float]:
        """The losses by step that follow on a line, up to the first change of any kind."""
        continuation = self._continuation_by_line.get(line, _Continuation())
        last_step = min(continuation.last_comparable_step, self.first_change_step)
        return {step: loss for step, loss in continuation.losses.items() if step <= last_step}

    def _rewind(self, step: int, cause: Message) -> None:
        parent, self.line = parent_and_new_line(cause, self.line)
        same_state = step >= self._step and parent in self._continuation_by_line
        self._continuation_by_line[self.line] = self._continuation_by_line[parent] if same_state else _Continuation()

    def _add(self, messages: list[Message]) -> None:
        for message in messages:
            if message["t"] == "start":
                self._comparable = _conditions(message) == self._conditions
            elif message["t"] == "tb" and message["s"] > self._step:
                self._add_losses(message)
            elif message["t"] == "ack" and message["ok"] and is_change(message) and message["s"] >= self._step:
                self.first_change_step = min(self.first_change_step, message["s"])

    def _add_losses(self, message: Message) -> None:
        continuation = self._continuation_by_line[self.line]
        for step, loss in step_losses(message).items():
            if not self._comparable:
                continuation.last_comparable_step = min(continuation.last_comparable_step, step - 1)
            elif step > self._step:
                continuation.losses.setdefault(step, loss)
