"""A run's summary together with its status, which is what a comparison of runs works on."""

import time
from pathlib import Path
from typing import Self

from dtrain.config.settings import OPERATIONAL_SETTINGS
from dtrain.link import journal
from dtrain.link.folders import status_of
from dtrain.link.messages import Message
from dtrain.link.status import LIVE, shown_state
from dtrain.link.view import REWINDING_KINDS
from dtrain.summaries.summary import RunSummary, finite_or_none

AUTOMATIC_SENDERS = ("hook", "schedule")  # their changes follow from the settings, so they are no steering
WAITING = "waiting"  # the state of a trial that its study has stopped at a rung, or has yet to begin
UNDER_WAY = (WAITING, "suspended", *LIVE)


class SummarizedRun:
    """A run's name, the summary of its journal, and its status."""

    folder: Path | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.summary = RunSummary()
        self.status: Message = {"state": "running", "ts": time.time()}  # with the fields of status.json
        self.is_left_out = False  # by its study, which has moved on to other code or settings. A Ranking sets this

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Read a run as it stands now. The result does not follow the run."""
        run = cls(str(folder))
        run.folder = folder
        run.status = status_of(folder)
        run.summary.add(journal.read(folder, (*REWINDING_KINDS, "state", "settings", "tm", "row")))
        return run

    @property
    def state(self) -> str:
        state = shown_state(self.status)
        is_waiting = state == "stopped" and self.summary.is_stopped_at_rung and not self.is_left_out
        return WAITING if is_waiting else state

    @property
    def live(self) -> bool:
        return self.status["state"] in LIVE

    @property
    def steering(self) -> list[Message]:
        """The acks of the changes that the run was given by hand or at a restart."""
        return [ack for ack in self.summary.changes if ack.get("by") not in AUTOMATIC_SENDERS]

    @property
    def is_changed_by_hand(self) -> bool:
        """Whether the run was steered, so that its score is not that of its settings."""
        parent = self.summary.start.parent

        def came_with_fork(change: Message) -> bool:
            """A fork has its parent's changes, and its own settings are recorded as changes too."""
            if not parent:
                return False
            is_setting = change["by"] == "restart" or change.get("id") == "fork_lr"
            return bool(change["s"] < parent.step or (change["s"] == parent.step and is_setting))

        return any(ack.get("key") not in OPERATIONAL_SETTINGS and not came_with_fork(ack) for ack in self.steering)

    @property
    def score(self) -> float | None:
        """The run's best score. For a trial that is under way, the validations at its study's rungs count too."""
        score = self._regular_score
        summary = self.summary
        if not (summary.rung_validations and self.state in UNDER_WAY):
            return score
        metric = summary.metric or ""
        scores = [score, *(finite_or_none(validation.get(metric)) for validation in summary.rung_validations)]
        choose_best = min if summary.lower_is_better else max
        return choose_best((score for score in scores if score is not None), default=None)

    @property
    def _regular_score(self) -> float | None:
        """The journal's best score, or the status's if the journal has none, as after a resume without it."""
        score = self.summary.score
        best = self.status.get("best")
        if score is None and isinstance(best, dict):
            return finite_or_none(best.get(self.status.get("best_metric")))
        return score
