"""Handing out a study's tasks until none is left."""

import json
import math
from contextlib import suppress
from pathlib import Path
from time import monotonic

from dtrain import log
from dtrain.config.sources import Given
from dtrain.errors import ConfigError
from dtrain.link import display
from dtrain.link.folders import status_of
from dtrain.link.status import is_live
from dtrain.run.signals import Interrupted, Signals
from dtrain.storage.run_dir import CONFIG
from dtrain.studies import halving, scores
from dtrain.studies.catalog import Catalog, Trial
from dtrain.studies.claims import Claims
from dtrain.studies.halving import END, Task
from dtrain.studies.machine import Machine
from dtrain.studies.plan import StudyPlan, label
from dtrain.studies.scores import Score
from dtrain.studies.search import Search
from dtrain.studies.space import Point
from dtrain.studies.workers import WorkerPool
from dtrain.summaries.table import SEED

POLL_SECONDS = 0.25
BRACKET = 16  # points of a search that are halved together, before Optuna is asked for more


class Scheduler:
    """Owns this process's turn at a study. What is due follows from the folders alone, alike on every host."""

    def __init__(
        self,
        plan: StudyPlan,
        catalog: Catalog,
        root: Path,
        points: list[Point] | Search,
        prune: bool,
        claims: Claims,
        workers: WorkerPool[Task],
        machine: Machine,
    ) -> None:
        self._plan, self._root, self._claims, self._workers, self._machine = plan, root, claims, workers, machine
        self._catalog = catalog
        self._search = points if isinstance(points, Search) else None
        self._points = [] if isinstance(points, Search) else points
        self._rungs = halving.RUNGS if prune else (END,)
        self._bracket = (BRACKET if prune else 1) if self._search else len(self._points)
        self._trials: dict[str, list[Trial]] = {}  # by their point as JSON
        self._scores: dict[str, Score] = {}  # by task
        self._pruned: set[str] = set()

    def trials(self) -> list[list[Trial]]:
        """By point."""
        keys = list(map(json.dumps, self._points))
        for key, point in zip(keys, self._points, strict=True):
            if key not in self._trials:
                self._trials[key] = self._catalog.trials(point)
        return [self._trials[key] for key in keys]

    def run(self, signals: Signals) -> str:
        """Returns "finished", or "stopped" at the time limit. Raises KeyboardInterrupt after a signal."""
        workers, search = self._workers, self._search
        deadline = monotonic() + (self._plan.config.ctx.time_limit or math.inf)
        self._refuse_another_app(signals)
        while monotonic() < deadline:
            if signals.received or workers.interrupted:
                raise Interrupted(signals.received)
            due = self._due()
            if not due and not workers.busy and (not search or search.complete):
                return "finished"
            # Trials that follow each other with the same seed and batch size can often share their data.
            for task in sorted(due, key=lambda t: [t.trial.settings.get(key, 0) for key in (SEED, "batch_size")]):
                if (slot := workers.free_slot) is None:
                    break
                if not is_live(task.trial.folder) and self._claims.take(task.name) and not self._score(task):
                    task.trial.write_record()
                    workers.submit(slot, task, self._given(task.trial, slot), task)
            if not (search and workers.free_slot is not None and search.grow()):
                for task, failure in workers.finished(POLL_SECONDS):
                    self._ended(task, failure)
        return "stopped"

    def _refuse_another_app(self, signals: Signals) -> None:
        """Start a finished trial again, which does nothing, unless its model or its data is not what it was."""
        self._points = self._search.points() if self._search else self._points
        trials = [trial for seeds in self.trials() for trial in seeds]
        trials += [earlier for trial in trials for earlier in self._catalog.of_earlier_code(trial)]
        statuses = ((trial, status_of(trial.folder)) for trial in trials)
        # One that has stopped early would train on.
        finished = (t for t, s in statuses if s["state"] == "finished" and s["reason"] != scores.EARLY_STOPPING)
        trial = next((t for t in finished if not (is_live(t.folder) or scores.is_steered(t.folder))), None)
        if trial and self._claims.take(f"{trial.folder.name}-again"):
            self._workers.submit(0, Task(trial, END), self._given(trial, 0), Task(trial, END))
        while self._workers.busy and not signals.received:
            for _, failure in self._workers.finished(POLL_SECONDS):
                if failure:
                    raise ConfigError(f"New trials could not be compared with those in {self._root}. {failure}")

    def _due(self) -> list[Task]:
        """Also acts on what has been decided: it marks the pruned, and tells Optuna."""
        search, due = self._search, []
        self._points = search.points() if search else self._points
        trials = self.trials()
        for first in range(0, len(trials), self._bracket):
            bracket = trials[first : first + self._bracket]
            if search and len(bracket) < self._bracket and not search.complete:
                break
            standing = halving.standing(bracket, self._rungs, self._score)
            due += standing.due
            for task in standing.pruned:
                self._prune(task)
            for index, cost in standing.costs.items():
                if search:
                    search.tell(self._points[first + index], cost)
        return due

    def _score(self, task: Task) -> Score | None:
        """None while the task is still to be done. One that has failed has an empty score."""
        if task.name not in self._scores:
            score = scores.read(task.trial.folder, task.rung)
            if not (score := score or (Score({}) if self._claims.given_up(task.name) else None)):
                return None
            self._scores[task.name] = score
        return self._scores[task.name]

    def _given(self, trial: Trial, slot: int) -> list[Given]:
        own = {"model_dir": trial.folder, "dashboard": False, "port": 0, "time_limit": None}
        own |= self._machine.settings(slot, new=not (trial.folder / CONFIG).exists())
        return self._plan.given_to(own | trial.settings)

    def _prune(self, task: Task) -> None:
        folder, score = task.trial.folder, self._scores[task.name]
        if task.name in self._pruned or not score.metrics:
            return
        if status_of(folder)["state"] in ("stopped", "dead") and self._claims.take(f"{task.name}-prune"):
            with suppress(ConfigError):  # someone has just resumed it by hand
                scores.mark(folder, "pruned", f"in the worse half after {100 * task.rung:g}% of its steps", score)
                self._announce(task, "pruned", score)
        if status_of(folder)["state"] not in ("stopped", "dead", "running"):
            self._pruned.add(task.name)

    def _ended(self, task: Task, failure: str) -> None:
        folder = task.trial.folder
        if failure and status_of(folder)["state"] != "finished":
            if status_of(folder).get("reason") != failure:  # it had no turn to say so itself
                with suppress(ConfigError):
                    scores.mark(folder, "failed", failure)
            self._claims.give_up(task.name)
            log.std.warning("failed    %s: %s", label(task.trial.settings), failure)
        elif not (score := scores.read(folder, task.rung)):
            self._claims.give_up(task.name)
            log.std.info("stopped   %s", label(task.trial.settings))
        elif status_of(folder)["state"] == "finished":
            self._announce(task, "finished", score)
        else:
            self._announce(task, f"{100 * task.rung:g}%", score)

    def _announce(self, task: Task, state: str, score: Score) -> None:
        figure = f"  {score.metric} {display.number(score.value)}" if score.metrics else ""
        log.std.info("%-9s %s%s", state, label(task.trial.settings), figure)
