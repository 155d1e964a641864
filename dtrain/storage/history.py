"""What a run's journal says of the steps that led to where it stands."""

import math
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from dtrain.link import journal
from dtrain.link.messages import Message
from dtrain.link.view import REWINDING, View, abandon
from dtrain.storage.tree import Move

MEASURED = ("tb", "tm", "row", "mon", "image", "text", "table", "confusion")  # the kinds that belong to a step


class _Survivors(View):
    """Owns the messages of some kinds that no rewind has abandoned."""

    def __init__(self, kinds: tuple[str, ...]) -> None:
        self._kinds = kinds
        super().__init__()

    def clear(self) -> None:
        super().clear()
        self.messages: list[Message] = []

    def _add(self, messages: list[Message]) -> None:
        self.messages += (message for message in messages if message["t"] in self._kinds)

    def _rewind(self, step: int, cause: Message) -> None:
        if starts := [message for message in abandon(self.messages, step) if message["t"] == "start"]:
            self.messages.append(starts[0] | {"s": step})  # the latest one's settings hold on


def surviving(folder: Path, kinds: tuple[str, ...], line: float = math.inf) -> list[Message]:
    """The messages of these kinds, less those of the steps that a rollback or a resume has abandoned.

    With `line`, as they stood when the run left that line.
    """
    messages = journal.read(folder, (*kinds, *REWINDING))
    return surviving_among(takewhile(lambda m: m["t"] not in REWINDING or m.get("line", 0) <= line, messages), kinds)


def surviving_among(messages: Iterable[Message], kinds: tuple[str, ...]) -> list[Message]:
    survivors = _Survivors(kinds)
    survivors.add(messages)
    return survivors.messages


def of_branch(folder: Path, move: Move) -> list[Message]:
    """What the journal needs ahead of a return to a branch, so that a reader has only ever to rewind and go on."""
    if move.common == move.step:
        return []
    again = (m for m in surviving(folder, MEASURED, move.parent) if move.common < m["s"] <= move.step)
    return [{"t": "rewind", "s": move.common, "line": move.line}, *again]
