"""What a logger has to do."""

from abc import ABC, abstractmethod
from pathlib import Path

from dtrain.link.messages import Message


class Logger(ABC):
    """Keeps a record of a run, whose steps only ever rise."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # the run's

    @abstractmethod
    def open(self, record: str | None, start: Message) -> str:
        """Go on with a record, or begin a new one, and return its id. `start` is the run's latest."""

    @abstractmethod
    def scalars(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def image(self, step: int, name: str, png: bytes) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def close(self, state: str) -> None:
        """`state` is the run's last, or "abandoned" if the run has gone back and a new record follows."""
