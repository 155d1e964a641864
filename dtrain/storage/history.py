"""What a run's journal says of the steps that led to where it stands."""

import math
from collections.abc import Iterable
from pathlib import Path

from dtrain.link import journal
from dtrain.link.messages import Message, rewinds
from dtrain.storage.tree import Move

MEASURED = ("tb", "tm", "row", "mon", "image", "text", "table", "confusion")  # the kinds that belong to a step


def surviving(folder: Path, kinds: tuple[str, ...], line: float = math.inf) -> list[Message]:
    """The messages of these kinds, less those of the steps that a rollback or a resume has abandoned.

    With `line`, as they stood when the run left that line.
    """
    return surviving_among(journal.read(folder, (*kinds, "start", "ack", "rewind")), kinds, line)


def surviving_among(messages: Iterable[Message], kinds: tuple[str, ...], line: float = math.inf) -> list[Message]:
    kept: list[Message] = []
    for message in messages:
        kind = message["t"]
        if kind in ("ack", "rewind") and message.get("line", 0) > line:
            break
        if rewinds(message):
            starts = []
            while kept and kept[-1]["s"] > message["s"]:
                starts += [gone] if (gone := kept.pop())["t"] == "start" else []
            kept += [start | {"s": message["s"]} for start in starts[:1]]  # its settings hold on
        if kind in kinds:
            kept.append(message)
    return kept


def of_branch(folder: Path, move: Move) -> list[Message]:
    """What the journal needs ahead of a return to a branch, so that a reader has only ever to rewind and go on."""
    if move.common == move.step:
        return []
    again = (m for m in surviving(folder, MEASURED, move.parent) if move.common < m["s"] <= move.step)
    return [{"t": "rewind", "s": move.common, "line": move.line}, *again]
