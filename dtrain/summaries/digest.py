"""What the readers of a journal have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from dtrain.link.messages import Message

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


class Digest(ABC):
    """Takes messages in the journal's order. Unknown and malformed ones are passed over."""

    IGNORED: tuple[str, ...] = ()  # kinds of message that need not even be decoded

    def __init__(self) -> None:
        self.version = 0  # rises with every change
        self.clear()

    def clear(self) -> None:
        self.version += 1

    def add(self, messages: Iterable[Message]) -> None:
        self._add([message for message in messages if type(message) is dict and type(message.get("t")) is str])
        self.version += 1

    @abstractmethod
    def _add(self, messages: list[Message]) -> None: ...
