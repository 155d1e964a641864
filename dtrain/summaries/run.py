"""A run as a comparison sees it."""

import time
from pathlib import Path
from typing import Self

from dtrain.link import journal
from dtrain.link.folders import status_of
from dtrain.link.messages import Message
from dtrain.link.status import LIVE
from dtrain.link.view import REWINDING
from dtrain.summaries.summary import RunSummary, finite

UNATTENDED = ("hook", "schedule")  # their changes follow from the settings, so they are no steering


class SummarizedRun:
    """Owns a run's summary and its status."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.summary = RunSummary()
        self.status: Message = {"state": "running", "ts": time.time()}  # with the fields of status.json

    @classmethod
    def of_folder(cls, folder: Path) -> Self:
        """As it stands now."""
        run = cls(str(folder))
        run.status = status_of(folder)
        run.summary.add(journal.read(folder, (*REWINDING, "state", "tm", "row")))
        return run

    @property
    def state(self) -> str:
        return str(self.status["state"])

    @property
    def live(self) -> bool:
        return self.state in LIVE

    @property
    def steering(self) -> list[Message]:
        """The changes that it was given by hand or at a restart."""
        return [ack for ack in self.summary.changes if ack.get("by") not in UNATTENDED]

    @property
    def score(self) -> float | None:
        """The journal's, or if that has none, as after a resume from the checkpoints alone, the status's."""
        if self.summary.score is None and isinstance(best := self.status.get("best"), dict):
            return finite(best.get(self.status.get("best_metric")))
        return self.summary.score
