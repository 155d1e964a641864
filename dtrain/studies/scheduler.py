"""Handing out a study's tasks to the workers until none is left."""

import json
import math
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from dtrain import log
from dtrain.config.sources import GivenValue
from dtrain.errors import ConfigError
from dtrain.link import display
from dtrain.link.folders import status_of
from dtrain.link.status import is_live
from dtrain.run.signals import Interrupted, Signals
from dtrain.storage.run_dir import CONFIG
from dtrain.studies import halving, scores
from dtrain.studies.catalog import Catalog, Trial
from dtrain.studies.claims import Claims
from dtrain.studies.halving import FINAL_RUNG, Task
from dtrain.studies.plan import StudyPlan, format_settings
from dtrain.studies.resources import Resources
from dtrain.studies.scores import Score
from dtrain.studies.search import Search
from dtrain.studies.space import Point
from dtrain.studies.workers import WorkerPool
from dtrain.summaries.table import SEED

POLL_SECONDS = 0.25
SEARCH_BRACKET_SIZE = 16  # the points of a search that are halved together, before Optuna is asked for more


class Scheduler:
    """Runs this process's share of a study. The pending tasks follow from the folders alone, the same on every host.

    `points` is a grid, or a search that suggests the points as the study goes.
    """

    def __init__(
        self,
        plan: StudyPlan,
        catalog: Catalog,
        root: Path,
        points: list[Point] | Search,
        prune: bool,
        claims: Claims,
        workers: WorkerPool[Task],
        resources: Resources,
    ) -> None:
        self._plan = plan
        self._catalog = catalog
        self._root = root
        self._claims = claims
        self._workers = workers
        self._resources = resources
        self._rungs = halving.RUNGS if prune else (FINAL_RUNG,)
        self._search: Search | None = None
        self._points: list[Point] = []
        if isinstance(points, Search):
            self._search = points
            self._bracket_size = SEARCH_BRACKET_SIZE if prune else 1
        else:
            self._points = points
            self._bracket_size = len(points)
        self._trials: dict[str, list[Trial]] = {}  # by their point as JSON
        self._scores: dict[str, Score] = {}  # by the task's name
        self._pruned: set[str] = set()  # the names of the tasks whose pruning needs no more attention

    def trials_by_point(self) -> list[list[Trial]]:
        """The trials of each point that is known so far."""
        keys = list(map(json.dumps, self._points))
        for key, point in zip(keys, self._points, strict=True):
            if key not in self._trials:
                self._trials[key] = self._catalog.trials(point)
        return [self._trials[key] for key in keys]

    def run(self, signals: Signals) -> str:
        """Run the study. Returns "finished", or "stopped" at the time limit. A signal raises KeyboardInterrupt."""
        workers = self._workers
        search = self._search
        deadline = monotonic() + (self._plan.config.ctx.time_limit or math.inf)
        self._check_same_model_and_data(signals)
        while monotonic() < deadline:
            if signals.received or workers.interrupted:
                raise Interrupted(signals.received)
            pending = self._update_brackets()
            has_all_points = not search or search.is_complete
            if not pending and not workers.running and has_all_points:
                return "finished"
            self._start_tasks(pending)
            if search and workers.free_slot is not None and search.ask():
                continue
            for task, failure in workers.poll(POLL_SECONDS):
                self._on_task_end(task, failure)
        return "stopped"

    def _load_points(self) -> None:
        if self._search:
            self._points = self._search.load_points()

    def _check_same_model_and_data(self, signals: Signals) -> None:
        """Restart a finished trial. That does nothing, but fails if the model or the data is not what it was."""
        self._load_points()
        trials = [trial for seeds in self.trials_by_point() for trial in seeds]
        trials += [other for trial in trials for other in self._catalog.trials_of_any_version(trial)]
        trial = next(filter(_can_restart_without_training, trials), None)
        if trial and self._claims.acquire(f"{trial.folder.name}-again"):
            self._submit(Task(trial, FINAL_RUNG), slot=0)
        while self._workers.running and not signals.received:
            for _, failure in self._workers.poll(POLL_SECONDS):
                if failure:
                    raise ConfigError(f"New trials could not be compared with those in {self._root}. {failure}")

    def _update_brackets(self) -> list[Task]:
        """Mark the trials that have been pruned, tell Optuna the final costs, and return the pending tasks."""
        search = self._search
        self._load_points()
        trials_by_point = self.trials_by_point()
        pending = []
        for first in range(0, len(trials_by_point), self._bracket_size):
            bracket = trials_by_point[first : first + self._bracket_size]
            if search and len(bracket) < self._bracket_size and not search.is_complete:
                break  # the bracket is still filling up
            status = halving.bracket_status(bracket, self._rungs, self._get_score)
            pending += status.pending
            for task in status.pruned:
                self._prune(task)
            if search:
                for index, cost in status.final_costs.items():
                    search.tell(self._points[first + index], cost)
        return pending

    def _start_tasks(self, pending: list[Task]) -> None:
        """Fill the free slots with tasks that this process can claim."""
        for task in sorted(pending, key=_data_sharing_key):
            slot = self._workers.free_slot
            if slot is None:
                break
            if is_live(task.trial.folder) or not self._claims.acquire(task.name):
                continue
            if not self._get_score(task):  # or another process has just done it
                task.trial.write_record()
                self._submit(task, slot)

    def _submit(self, task: Task, slot: int) -> None:
        self._workers.submit(slot, task, self._trial_entries(task.trial, slot), task)

    def _trial_entries(self, trial: Trial, slot: int) -> list[GivenValue]:
        """All the settings that a trial is given."""
        overrides = {"model_dir": trial.folder, "dashboard": False, "port": 0, "time_limit": None}
        overrides |= self._resources.trial_settings(slot, is_new=not (trial.folder / CONFIG).exists())
        return self._plan.entries_with(overrides | trial.settings)

    def _get_score(self, task: Task) -> Score | None:
        """A task's score, or None while the task is pending. A task that has failed has an empty score."""
        if task.name not in self._scores:
            if score := scores.read_score(task.trial.folder, task.rung):
                self._scores[task.name] = score
            elif self._claims.has_failed(task.name):
                self._scores[task.name] = Score({})
        return self._scores.get(task.name)

    def _prune(self, task: Task) -> None:
        """Mark a trial as pruned, once it is no longer running."""
        folder = task.trial.folder
        score = self._scores[task.name]
        if task.name in self._pruned or not score.metrics:
            return
        if status_of(folder)["state"] in ("stopped", "dead") and self._claims.acquire(f"{task.name}-prune"):
            reason = f"in the worse half after {100 * task.rung:g}% of its steps"
            with suppress(ConfigError):  # someone has just resumed it by hand
                scores.write_final_state(folder, "pruned", reason, score)
                _log_task(task, "pruned", score)
        if status_of(folder)["state"] not in ("stopped", "dead", "running"):
            self._pruned.add(task.name)

    def _on_task_end(self, task: Task, failure: str) -> None:
        folder = task.trial.folder
        if failure and status_of(folder)["state"] != "finished":
            if status_of(folder).get("reason") != failure:  # the trial had no chance to record the failure itself
                with suppress(ConfigError):
                    scores.write_final_state(folder, "failed", failure)
            self._claims.mark_failed(task.name)
            log.std.warning("failed    %s: %s", format_settings(task.trial.settings), failure)
            return
        score = scores.read_score(folder, task.rung)
        if not score:
            self._claims.mark_failed(task.name)
            log.std.info("stopped   %s", format_settings(task.trial.settings))
        elif status_of(folder)["state"] == "finished":
            _log_task(task, "finished", score)
        else:
            _log_task(task, f"{100 * task.rung:g}%", score)


def _can_restart_without_training(trial: Trial) -> bool:
    status = status_of(trial.folder)
    if status["state"] != "finished" or status["reason"] == scores.EARLY_STOPPING:  # an early stop would train on
        return False
    return not is_live(trial.folder) and not scores.is_steered(trial.folder)


def _data_sharing_key(task: Task) -> list[Any]:
    """Sort key that puts trials with the same seed and batch size in a row, since they can often share their data."""
    return [task.trial.settings.get(key, 0) for key in (SEED, "batch_size")]


def _log_task(task: Task, state: str, score: Score) -> None:
    result = f"  {score.metric} {display.number(score.value)}" if score.metrics else ""
    log.std.info("%-9s %s%s", state, format_settings(task.trial.settings), result)
