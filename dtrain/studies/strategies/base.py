"""What the scheduler asks of a strategy, and the tasks that it is given."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from dtrain.studies.catalog import Catalog, Trial
from dtrain.summaries.study_index import StudyIndex

FINAL_RUNG = 1.0


class Task(NamedTuple):
    """One job for a worker: train a trial up to a rung."""

    trial: Trial
    rung: float  # a fraction of the trial's own steps
    scores_best: bool = True  # whether an earlier validation counts if it was better than the one at the rung

    @property
    def name(self) -> str:
        return f"{self.trial.folder.name}@{self.rung}"


class Strategy(ABC):
    """Decides a study's trials, and how far each trains. It goes by the folders alone, so every host decides alike."""

    stops_at_rungs: bool
    _catalog: Catalog

    @abstractmethod
    def trials_by_point(self) -> list[list[Trial]]:
        """The trials of each point that is known so far."""

    @abstractmethod
    def advance(self) -> list[Task]:
        """Decide whatever the scores so far allow, and return the tasks that can be run now."""

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether no task is to come after those that `advance` has last returned."""

    def add_point(self) -> bool:
        """Take on another point, as a worker is idle. Returns whether it did."""
        return False

    def index(self) -> StudyIndex:
        """The index of the trials that are known so far."""
        trials_by_point = self.trials_by_point()
        return StudyIndex(
            points=[[trial.folder.name for trial in trials] for trials in trials_by_point],
            settings={trial.folder.name: trial.settings for trials in trials_by_point for trial in trials},
            code=self._catalog.version.name,
        )
