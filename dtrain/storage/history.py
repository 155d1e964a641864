"""A run's history: the messages in its journal that no rollback or resume has abandoned."""

import math
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from dtrain.link import journal
from dtrain.link.messages import Message
from dtrain.link.view import REWINDING_KINDS, View, pop_after_step, rewinds
from dtrain.storage.tree import Move

# The kinds of message that describe one step: training and validation metrics, history rows, plots and exhibits.
# In a copy of these, a `clock` message stands for each start, rollback and end of a pause, from which time counts.
PER_STEP_KINDS = ("tb", "tm", "row", "mon", "image", "text", "table", "confusion", "clock")


class _SurvivingMessages(View):
    """Collects the messages of some kinds that no rewind has abandoned."""

    def __init__(self, kinds: tuple[str, ...]) -> None:
        self._kinds = kinds
        super().__init__()

    def clear(self) -> None:
        super().clear()
        self.messages: list[Message] = []

    def _add(self, messages: list[Message]) -> None:
        for message in messages:
            if message["t"] in self._kinds:
                self.messages.append(message)
            elif "clock" in self._kinds and _restarts_clock(message):
                self.messages.append(_clock_at(message))

    def _rewind(self, step: int, cause: Message) -> None:
        abandoned_starts = [message for message in pop_after_step(self.messages, step) if message["t"] == "start"]
        if abandoned_starts:
            self.messages.append(abandoned_starts[0] | {"s": step})  # the latest one's settings still hold


def _restarts_clock(message: Message) -> bool:
    return rewinds(message) or (message["t"] == "state" and message.get("state") == "running" and "s" in message)


def _clock_at(message: Message) -> Message:
    return {"t": "clock", "s": message["s"], "ts": message["ts"]}


def surviving(folder: Path, kinds: tuple[str, ...], line: float = math.inf) -> list[Message]:
    """The messages of these kinds, less those of the steps that a rollback or a resume has abandoned.

    With `line`, as they stood when the run left that line.
    """

    def is_within_line(message: Message) -> bool:
        return message["t"] not in REWINDING_KINDS or message.get("line", 0) <= line

    messages = journal.read(folder, (*kinds, *REWINDING_KINDS, "state"))
    return filter_surviving(takewhile(is_within_line, messages), kinds)


def filter_surviving(messages: Iterable[Message], kinds: tuple[str, ...]) -> list[Message]:
    """The given messages of these kinds, less those that a later rewind among them abandons."""
    survivors = _SurvivingMessages(kinds)
    survivors.add(messages)
    return survivors.messages


def branch_return_messages(folder: Path, move: Move) -> list[Message]:
    """The messages to append before a rollback that returns to a branch: a rewind, then the branch's history again.

    So a reader of the journal has only ever to rewind and go on. An ordinary rollback needs none.
    """
    if move.common == move.step:
        return []
    messages = surviving(folder, PER_STEP_KINDS, move.parent)
    on_branch = [message for message in messages if move.common < message["s"] <= move.step]
    timed = [message for message in messages if message["t"] in ("tb", "clock") and message["s"] <= move.common]
    return [{"t": "rewind", "s": move.common, "line": move.line}, *map(_clock_at, timed[-1:]), *on_branch]
