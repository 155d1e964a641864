"""What is made of a run's messages, and what a rewind takes out of it again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, MutableSequence
from operator import itemgetter
from typing import Any, TypeVar

from dtrain.link.messages import Message

T = TypeVar("T")

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
REWINDING = ("start", "ack", "rewind")  # the kinds of message that can rewind


def rewinds(message: Message) -> bool:
    """Whether a message abandons all that came before it and lies beyond its step."""
    if message["t"] == "ack":
        return bool(message.get("ok")) and message.get("a") == "rollback"
    return message["t"] in REWINDING


def lines_joined(rewind: Message, present: int) -> tuple[int, int]:
    """The line that a rewind goes back into, and the line that goes on from there. A start stays on the `present`."""
    parent = rewind.get("parent") if rewind["t"] == "ack" else None
    return present if parent is None else int(parent), int(rewind.get("line", present))


def abandon(items: MutableSequence[T], step: int, step_of: Callable[[Any], float] = itemgetter("s")) -> list[T]:
    """Remove the items beyond `step` from the end of a sequence, and return them, the latest first."""
    abandoned = []
    while items and step_of(items[-1]) > step:
        abandoned.append(items.pop())
    return abandoned


class View(ABC):
    """Built from a run's messages in order, and told of each rewind. Unknown and malformed ones are passed over."""

    IGNORED: tuple[str, ...] = ()  # kinds of message that need not even be decoded

    def __init__(self) -> None:
        self.version = 0  # rises with every change
        self.clear()

    def clear(self) -> None:
        self.version += 1

    def add(self, messages: Iterable[Message]) -> None:
        batch: list[Message] = []
        for message in messages:
            if type(message) is not dict or type(kind := message.get("t")) is not str:
                continue
            if kind in REWINDING and rewinds(message):
                self._add(batch)
                batch = []
                try:
                    self._rewind(int(message["s"]), message)
                except MALFORMED:
                    continue
            batch.append(message)
        self._add(batch)
        self.version += 1

    @abstractmethod
    def _add(self, messages: list[Message]) -> None:
        """Take in messages between which no rewind falls."""

    @abstractmethod
    def _rewind(self, step: int, cause: Message) -> None:
        """Abandon what lies beyond `step`. The message that is the `cause` is added next."""
