"""Handing out a study's tasks to the workers until none is left."""

import math
from contextlib import suppress
from pathlib import Path
from time import monotonic

from dtrain import log
from dtrain.config.sources import GivenValue
from dtrain.errors import ConfigError
from dtrain.link.folders import status_of
from dtrain.link.status import is_live
from dtrain.run.signals import Interrupted, Signals
from dtrain.storage.run_dir import read_stored
from dtrain.studies import scores
from dtrain.studies.catalog import Catalog, Trial
from dtrain.studies.claims import Claims
from dtrain.studies.plan import StudyPlan, format_settings
from dtrain.studies.resources import Resources
from dtrain.studies.strategies.base import FINAL_RUNG, Strategy, Task
from dtrain.studies.strategies.scoreboard import Scoreboard, log_task
from dtrain.studies.trial_warnings import WarningPrinter
from dtrain.studies.workers import WorkerPool
from dtrain.summaries.ranking import AVERAGED_SETTINGS
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.study_index import StudyIndex

POLL_SECONDS = 0.25


class Scheduler:
    """Runs this process's share of the tasks that a strategy gives."""

    def __init__(
        self,
        plan: StudyPlan,
        catalog: Catalog,
        root: Path,
        strategy: Strategy,
        scoreboard: Scoreboard,
        claims: Claims,
        workers: WorkerPool[Task],
        resources: Resources,
    ) -> None:
        self._plan = plan
        self._catalog = catalog
        self._root = root
        self._strategy = strategy
        self._scoreboard = scoreboard
        self._claims = claims
        self._workers = workers
        self._resources = resources
        self._warnings = WarningPrinter()
        self._written_index: StudyIndex | None = None

    def run(self, signals: Signals) -> str:
        """Run the study. Returns "finished", or "stopped" at the time limit. A signal raises KeyboardInterrupt."""
        workers = self._workers
        strategy = self._strategy
        deadline = monotonic() + (self._plan.config.ctx.time_limit or math.inf)
        self._check_same_model_and_data(signals)
        while monotonic() < deadline:
            if signals.received or workers.interrupted:
                raise Interrupted(signals.received)
            pending = strategy.advance()
            self._update_index()
            if not pending and not workers.running and strategy.is_complete:
                return "finished"
            self._start_tasks(pending)
            if workers.free_slot is not None and strategy.add_point():
                continue
            for task, outcome in workers.poll(POLL_SECONDS):
                self._warnings.show(format_settings(task.trial.settings), outcome.warnings)
                self._on_task_end(task, outcome.failure)
        return "stopped"

    def _update_index(self) -> None:
        index = self._strategy.index()
        if index != self._written_index:
            index.write(self._root)
            self._written_index = index

    def _check_same_model_and_data(self, signals: Signals) -> None:
        """Restart a trial without training it. That fails if the model or the data is not what it was."""
        trials = [trial for repeats in self._strategy.trials_by_point() for trial in repeats]
        finished = [*trials, *(other for trial in trials for other in self._catalog.trials_of_any_version(trial))]
        restarts = (Task(trial, FINAL_RUNG) for trial in finished if _stays_finished(trial))
        task = next(restarts, None)
        if not task and self._strategy.stops_at_rungs:  # a trial stops at once for a rung that it has passed
            task = next((Task(trial, 0.0) for trial in trials if _is_under_way(trial)), None)
        if task and self._claims.acquire(f"{task.trial.folder.name}-again"):
            self._submit(task, slot=0)
        while self._workers.running and not signals.received:
            for _, outcome in self._workers.poll(POLL_SECONDS):
                if outcome.failure:
                    raise ConfigError(f"New trials could not be compared with those in {self._root}. {outcome.failure}")

    def _start_tasks(self, pending: list[Task]) -> None:
        """Fill the free slots with tasks that this process can claim."""
        for task in sorted(pending, key=_data_sharing_key):
            slot = self._workers.free_slot
            if slot is None:
                break
            if is_live(task.trial.folder) or not self._claims.acquire(task.name):
                continue
            if not self._scoreboard.score(task):  # or another process has just done it
                task.trial.write_record()
                self._submit(task, slot)

    def _submit(self, task: Task, slot: int) -> None:
        self._workers.submit(slot, task, self._trial_entries(task.trial, slot), task)

    def _trial_entries(self, trial: Trial, slot: int) -> list[GivenValue]:
        """All the settings that a trial is given."""
        overrides = {"model_dir": trial.folder, "dashboard": False, "port": 0, "time_limit": None}
        has_threads = bool(trial.descent or read_stored(trial.folder))
        overrides |= self._resources.trial_settings(slot, has_threads)
        return self._plan.entries_with(overrides | trial.given_settings())

    def _on_task_end(self, task: Task, failure: str) -> None:
        folder = task.trial.folder
        if failure and status_of(folder)["state"] != "finished":
            if status_of(folder).get("reason") != failure:  # the trial had no chance to record the failure itself
                with suppress(ConfigError):
                    scores.write_final_state(folder, "failed", failure)
            self._claims.mark_failed(task.name)
            state = "pruned" if status_of(folder)["state"] == "pruned" else "failed"
            log.std.warning("%-9s %s: %s", state, format_settings(task.trial.settings), failure)
            return
        score = scores.read_score(folder, task.rung)
        if not score:
            self._claims.mark_failed(task.name)
            log.std.info("stopped   %s", format_settings(task.trial.settings))
        elif status_of(folder)["state"] == "finished":
            log_task(task, "finished", score)
        else:
            log_task(task, f"{100 * task.rung:.3g}%", score)


def _stays_finished(trial: Trial) -> bool:
    """Whether a trial is finished, and a restart would not train it on, as it would one that stopped itself."""
    status = status_of(trial.folder)
    if status["state"] != "finished" or status["reason"] == scores.EARLY_STOPPING:
        return False
    return not is_live(trial.folder) and not SummarizedRun.from_folder(trial.folder).is_changed_by_hand


def _is_under_way(trial: Trial) -> bool:
    return status_of(trial.folder)["state"] in ("stopped", "dead")


def _data_sharing_key(task: Task) -> list[str]:
    """Sort key that puts trials with the same seed, fold and batch size in a row, as they often share their data."""
    return [str(task.trial.settings.get(key)) for key in (*AVERAGED_SETTINGS, "batch_size")]
