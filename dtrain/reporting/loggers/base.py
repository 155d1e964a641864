"""The interface that each logger implements."""

from abc import ABC, abstractmethod
from pathlib import Path

from dtrain.link.messages import Message


class Logger(ABC):
    """Sends a run's metrics and images to one back end. A module of this package names its subclass `LOGGER`.

    A *record* is the back end's copy of the run, such as an MLflow run. Within one record, the steps only ever rise.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # the run's

    @abstractmethod
    def open(self, record: str | None, start: Message) -> str:
        """Resume the record of this id or begin one, and return its id. `start` is the run's latest start message."""

    @abstractmethod
    def scalars(self, step: int, values: dict[str, float]) -> None:
        """Log the values of some series at a step. The same step may come again with other series."""

    @abstractmethod
    def image(self, step: int, name: str, png: bytes) -> None:
        """Log an image at a step."""

    @abstractmethod
    def flush(self) -> None:
        """Write out all that has been logged."""

    @abstractmethod
    def close(self, state: str) -> None:
        """End the record. `state` is the run's last, or "abandoned" if it has gone back and a new record follows."""
