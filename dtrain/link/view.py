"""The base of everything that is built from a run's messages, and the handling of rewinds.

A rewind is a restart or a rollback that takes the run to another step. A line is the run's history between two
rollbacks: each rollback begins a new one, which branches off its parent line.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, MutableSequence
from operator import itemgetter
from typing import Any, TypeVar

from dtrain.link.messages import Message

T = TypeVar("T")

MALFORMED_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)  # what a bad message raises
REWINDING_KINDS = ("start", "ack", "rewind")  # the kinds of message that can rewind


def rewinds(message: Message) -> bool:
    """Whether a message abandons all that came before it and lies beyond its step."""
    if message["t"] == "ack":
        return bool(message.get("ok")) and message.get("a") == "rollback"
    return message["t"] in REWINDING_KINDS


def parent_and_new_line(rewind: Message, current: int) -> tuple[int, int]:
    """The line that a rewind goes back into, and the line that goes on from there. A start stays on the `current`."""
    parent = rewind.get("parent") if rewind["t"] == "ack" else None
    parent_line = current if parent is None else int(parent)
    return parent_line, int(rewind.get("line", current))


def pop_after_step(items: MutableSequence[T], step: int, step_of: Callable[[Any], float] = itemgetter("s")) -> list[T]:
    """Remove the items beyond `step` from the end of a sequence, and return them, the latest first."""
    abandoned = []
    while items and step_of(items[-1]) > step:
        abandoned.append(items.pop())
    return abandoned


class View(ABC):
    """State that is built from a run's messages in order, and cut back at each rewind.

    Unknown and malformed messages are skipped.
    """

    IGNORED: tuple[str, ...] = ()  # kinds of message that need not even be decoded

    def __init__(self) -> None:
        self.version = 0  # rises with every change
        self.clear()

    def clear(self) -> None:
        """Return to the empty state. A subclass sets up its attributes here."""
        self.version += 1

    def add(self, messages: Iterable[Message]) -> None:
        """Apply the next messages, calling `_rewind` for each that rewinds."""
        batch: list[Message] = []
        for message in messages:
            kind = message.get("t") if type(message) is dict else None
            if type(kind) is not str:
                continue
            if kind in REWINDING_KINDS and rewinds(message):
                self._add(batch)
                batch = []
                try:
                    self._rewind(int(message["s"]), message)
                except MALFORMED_ERRORS:
                    continue
            batch.append(message)
        self._add(batch)
        self.version += 1

    @abstractmethod
    def _add(self, messages: list[Message]) -> None:
        """Apply messages between which no rewind falls."""

    @abstractmethod
    def _rewind(self, step: int, cause: Message) -> None:
        """Abandon what lies beyond `step`. The message that is the `cause` is added next."""
