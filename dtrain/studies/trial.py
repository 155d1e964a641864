"""Training one trial up to a rung, in a worker."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dtrain import log
from dtrain.config.schema import Schema
from dtrain.config.sources import GivenValue
from dtrain.config.spec import RunSpec
from dtrain.data import Data
from dtrain.errors import ConfigError, Diverged, describe_error
from dtrain.estimator import Estimator
from dtrain.hooks import Hook, as_hook_list
from dtrain.link.messages import Command
from dtrain.run.identity import CodeChanged
from dtrain.run.invocation import CommandLine, Invocation
from dtrain.storage.run_dir import CONFIG, read_stored
from dtrain.studies import scores
from dtrain.studies.data_cache import DataCache
from dtrain.studies.starting_point import StartingPoint
from dtrain.studies.strategies.base import FINAL_RUNG, Task
from dtrain.studies.versions import digest_app_code
from dtrain.studies.workers import Outcome
from dtrain.summaries.summary import STUDY
from dtrain.trainer import Trainer

MAX_FAILURE_LENGTH = 1000  # characters
NO_FORKS = "the run is a trial, and its study shares out the devices"


class StopAtRung(Hook):
    """Validates and stops a trial at a rung, by the commands that a user would give. Neither affects a weight.

    The rung is a share of the steps that `founder` does not inherit. That is the trial, or its first ancestor.
    """

    def __init__(self, rung: float, founder: Path) -> None:
        self.rung = rung
        self.founder = founder
        self.step = math.inf  # the step of the rung, which is known once training begins
        self.valid: dict[str, float] | None = None  # the validation metrics at the rung

    def begin(self, trainer: Trainer) -> None:
        if trainer.total_steps is None:
            raise ConfigError("prune and evolve need a trial's length, and the data does not tell. Give max_steps.")
        stored = read_stored(self.founder)
        inherited_steps = stored.fork.step if stored and stored.fork else 0
        self.step = inherited_steps + max(1, math.ceil(self.rung * (trainer.total_steps - inherited_steps)))
        self.post_step(trainer)  # a resumed trial may be there already

    def post_step(self, trainer: Trainer) -> None:
        assert isinstance(trainer, TrialTrainer)
        if trainer.step >= self.step and trainer.phase == "train":
            trainer.validate_and_stop()

    def post_epoch(self, trainer: Trainer) -> None:
        if trainer.step >= self.step and trainer.phase == "valid":
            self.valid = trainer.metrics

    def state_dict(self) -> dict[str, Any]:
        """Save nothing, since the trial's next start has another rung."""
        return {}


class TrialTrainer(Trainer):
    """A trainer that prints nothing, since trials run side by side. Each trial has its log.txt."""

    _quiet = True
    _starts_ranks = False  # the study shares the GPUs among its trials

    def validate_and_stop(self) -> None:
        """Submit both commands in the study's name, so that the journal tells this stop from one by the app's hooks."""
        assert self._loop
        for command in (Command(a="validate"), Command(a="stop")):
            self._loop.commands.submit(command, STUDY)

    def score_at_rung(self, latest_metrics: dict[str, float], or_best: bool) -> scores.Score:
        """The score of the latest validation, or with `or_best` that of an earlier one that was better."""
        evaluator = self._built.evaluator
        candidates = []
        for metrics in (latest_metrics, evaluator.scores.best) if or_best else (latest_metrics,):
            metric, mode = evaluator.goal(metrics)
            candidates.append(scores.Score(metrics, metric, mode or "min"))
        return min(candidates, key=lambda score: score.cost)


class TrialRunner:
    """Runs tasks in a worker, and caches the data from one trial to the next.

    `version_name` names the app's present code. With `needs_scores`, a trial's data must have a valid split.
    """

    def __init__(
        self,
        estimator: type[Estimator],
        version_name: str,
        secrets: Sequence[str],
        needs_scores: bool,
        invocation: Invocation | None,
    ) -> None:
        self._estimator = estimator
        self._version_name = version_name
        self._secrets = secrets
        self._needs_scores = needs_scores
        self._invocation = invocation
        self._data_cache = DataCache()
        self._initial_code: dict[str, str] | None = None  # the digests before the worker's first trial

    def __call__(self, given: Sequence[GivenValue], task: Task) -> Outcome:
        """Run a task. The worker is not reused if the trial changed the app's globals, or data that may outlive it.

        Nor is it after an error, since one such as a failed CUDA assert leaves the device unusable for the process.
        """
        if not self._initial_code:
            self._initial_code = digest_app_code(self._estimator).digests
        failure = ""
        try:
            self._train(given, task)
        except Exception as error:
            # A restarted trial of an earlier version is bound to find that the code has changed.
            is_expected = isinstance(error, CodeChanged) and task.trial.record.code != self._version_name
            if not is_expected:
                with log.masking_secrets(self._secrets):
                    failure = log.masked(describe_error(error))[:MAX_FAILURE_LENGTH]
                if not isinstance(error, Diverged):
                    return Outcome(failure, reusable=False)
        reusable = self._data_cache.is_unmodified() and digest_app_code(self._estimator).digests == self._initial_code
        return Outcome(failure, reusable)

    def _train(self, given: Sequence[GivenValue], task: Task) -> None:
        folder = task.trial.folder
        command_line = CommandLine(given, [sys.argv[0], "--model_dir", str(folder)], self._invocation, NO_FORKS)
        descent = task.trial.descent
        if not (descent or (folder / CONFIG).exists()):
            self._check_starting_point(given, task.trial.record.start)
        stop_hook = StopAtRung(task.rung, (descent.founder.folder if descent else folder).absolute())
        extra_hooks = [] if task.rung == FINAL_RUNG else [stop_hook]
        trainer = TrialTrainer(self._subclass_estimator(extra_hooks), command_line=command_line)
        result = trainer.train()
        if result.state == "stopped" and scores.has_stopped_itself(folder, result.step):
            scores.write_final_state(folder, "finished", scores.EARLY_STOPPING)
        if stop_hook.valid is not None:
            scores.write_score(folder, task.rung, trainer.score_at_rung(stop_hook.valid, task.scores_best))

    def _check_starting_point(self, given: Sequence[GivenValue], expected_digest: str | None) -> None:
        if not expected_digest:
            return
        config = RunSpec.configure(Schema(self._estimator.Settings), given, None)
        if StartingPoint.from_config(config).digest() != expected_digest:
            raise ConfigError(
                "What the trial starts from has changed since the study began. Give fork_at a step, or init_from a"
                " file that stays as it is."
            )

    def _subclass_estimator(self, extra_hooks: Sequence[Hook]) -> type[Estimator]:
        """Make a subclass of the app's estimator, under the same name, that uses the data cache and adds hooks."""
        app: Any = self._estimator

        def build_data(estimator: Estimator) -> Data:
            data = self._data_cache.get_or_build(estimator, lambda: app.build_data(estimator))
            if self._needs_scores and isinstance(data, Data) and not data.valid:
                raise ConfigError("Searching, pruning and evolving go by a score, and the data has no valid split.")
            return data

        def build_hooks(estimator: Estimator) -> list[Hook]:
            return [*as_hook_list(app.build_hooks(estimator)), *extra_hooks]

        members = {"build_data": build_data, "build_hooks": build_hooks, "__module__": app.__module__}
        return type(app.__name__, (app,), members | {"needs_best_metric": True})
