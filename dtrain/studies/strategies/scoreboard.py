"""The scores of a study's tasks, and the pruning of the trials that have lost."""

from contextlib import suppress

from dtrain import log
from dtrain.errors import ConfigError
from dtrain.link import display
from dtrain.link.folders import status_of
from dtrain.studies import scores
from dtrain.studies.claims import Claims
from dtrain.studies.plan import format_settings
from dtrain.studies.scores import Score
from dtrain.studies.strategies.base import Task


class Scoreboard:
    """Reads each task's score from its trial's folder, once."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._scores: dict[str, Score] = {}  # by the task's name
        self._pruned: set[str] = set()  # the names of the tasks whose pruning needs no more attention

    def score(self, task: Task) -> Score | None:
        """A task's score, or None while the task is pending. A task that has failed has an empty score."""
        if task.name not in self._scores:
            if score := scores.read_score(task.trial.folder, task.rung):
                self._scores[task.name] = score
            elif self._claims.has_failed(task.name):
                self._scores[task.name] = Score({})
        return self._scores.get(task.name)

    def prune(self, task: Task, reason: str) -> None:
        """Mark a trial as pruned with its score at the task's rung, once it is no longer running."""
        folder = task.trial.folder
        if task.name in self._pruned or not ((score := self.score(task)) and score.metrics):
            return
        if status_of(folder)["state"] in ("stopped", "dead") and self._claims.acquire(f"{task.name}-prune"):
            with suppress(ConfigError):  # someone has just resumed it by hand
                scores.write_final_state(folder, "pruned", reason, score)
                log_task(task, "pruned", score)
        if status_of(folder)["state"] not in ("stopped", "dead", "running"):
            self._pruned.add(task.name)


def log_task(task: Task, state: str, score: Score) -> None:
    result = f"  {score.metric} {display.number(score.value)}" if score.metrics else ""
    log.std.info("%-9s %s%s", state, format_settings(task.trial.settings), result)
