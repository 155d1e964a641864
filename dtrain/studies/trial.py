"""Training one trial up to a rung, in a worker."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from dtrain import log
from dtrain.config.schema import Schema
from dtrain.config.sources import Given
from dtrain.config.spec import RunSpec
from dtrain.data import Data
from dtrain.errors import ConfigError, reason_of
from dtrain.estimator import Estimator
from dtrain.hooks import Hook, listed
from dtrain.link.messages import Command
from dtrain.run.identity import CodeChanged
from dtrain.storage.run_dir import CONFIG
from dtrain.studies import scores
from dtrain.studies.data_reuse import DataReuse
from dtrain.studies.halving import END, Task
from dtrain.studies.starts import Start
from dtrain.studies.versions import code_of
from dtrain.studies.workers import Outcome
from dtrain.trainer import CommandLine, Trainer


class StopAtRung(Hook):
    """Scores the run and stops it, by the commands that a user would give. Neither affects a weight."""

    def __init__(self, rung: float) -> None:
        self.rung, self.step = rung, math.inf
        self.valid: dict[str, float] | None = None

    def begin(self, trainer: Trainer) -> None:
        assert isinstance(trainer, TrialTrainer)
        if trainer.total_steps is None:
            raise ConfigError("Pruning needs to know a trial's length, and the data does not tell. Give max_steps.")
        first = trainer.first_step
        self.step = first + max(1, math.ceil(self.rung * (trainer.total_steps - first)))
        self.post_step(trainer)

    def post_step(self, trainer: Trainer) -> None:
        assert isinstance(trainer, TrialTrainer)
        if trainer.step >= self.step and trainer.phase == "train":
            trainer.validate_and_stop()

    def post_epoch(self, trainer: Trainer) -> None:
        if trainer.step >= self.step and trainer.phase == "valid":
            self.valid = trainer.metrics

    def state_dict(self) -> dict[str, Any]:
        """Nothing, since the trial's next start has another rung."""
        return {}


class TrialTrainer(Trainer):
    """Prints nothing, since trials run side by side. Each has its log.txt."""

    _quiet = True

    @property
    def first_step(self) -> int:
        """A fork has its parent's steps up to this one."""
        return fork.step if (fork := self._spec.stored and self._spec.stored.fork) else 0

    def validate_and_stop(self) -> None:
        """In the study's name, so that the journal tells this stop from one by the app's own hooks."""
        assert self._loop
        for command in (Command(a="validate"), Command(a="stop")):
            self._loop.commands.submit(command, "study")

    def score(self, latest: dict[str, float]) -> scores.Score:
        """That of this validation, or of an earlier one that was better."""
        evaluator = self._built.evaluator
        goals = ((valid, *evaluator.goal(valid)) for valid in (latest, evaluator.scores.best))
        found = (scores.Score(valid, metric, mode or "min") for valid, metric, mode in goals)
        return min(found, key=lambda score: score.cost)


class TrialRunner:
    """Owns what a worker keeps from trial to trial. If the study is `scored`, its trials must have a valid split.

    `version` is the name of the app's present code.
    """

    def __init__(self, estimator: type[Estimator], version: str, secrets: Sequence[str], scored: bool) -> None:
        self._estimator, self._version, self._secrets, self._scored = estimator, version, secrets, scored
        self._reuse = DataReuse()
        self._code: dict[str, str] | None = None  # as the worker began with it

    def __call__(self, given: Sequence[Given], task: Task) -> Outcome:
        """A trial that has changed the app's globals, or data that may outlive it, is its worker's last."""
        self._code = self._code or code_of(self._estimator).digests
        failure = ""
        try:
            self._train(given, task)
        except Exception as error:
            is_known = isinstance(error, CodeChanged) and task.trial.record.code != self._version
            with log.hiding(self._secrets):
                failure = "" if is_known else log.masked(reason_of(error))[:1000]
        return Outcome(failure, self._reuse.intact() and code_of(self._estimator).digests == self._code)

    def _train(self, given: Sequence[Given], task: Task) -> None:
        folder, hook = task.trial.folder, StopAtRung(task.rung)
        command_line = CommandLine(given, [sys.argv[0], "--model_dir", str(folder)])
        if not (folder / CONFIG).exists():
            self._refuse_another_start(given, task.trial.record.start)
        trainer = TrialTrainer(self._adapted([] if task.rung == END else [hook]), command_line=command_line)
        result = trainer.train()
        if result.state == "stopped" and scores.stopped_itself(folder, result.step):
            scores.mark(folder, "finished", scores.EARLY_STOPPING)
        if hook.valid is not None:
            scores.record(folder, task.rung, trainer.score(hook.valid))

    def _refuse_another_start(self, given: Sequence[Given], expected: str | None) -> None:
        if expected and Start.of(RunSpec.configure(Schema(self._estimator.Settings), given, None)).digest() != expected:
            raise ConfigError(
                "What the trial starts from has changed since the study began. Give fork_at a step, or init_from a"
                " file that stays as it is."
            )

    def _adapted(self, hooks: Sequence[Hook]) -> type[Estimator]:
        app: Any = self._estimator

        def build_data(estimator: Estimator) -> Data:
            data = self._reuse.data(estimator, lambda: app.build_data(estimator))
            if self._scored and isinstance(data, Data) and not data.valid:
                raise ConfigError("Searching and pruning go by a score, and the data has no valid split.")
            return data

        def build_hooks(estimator: Estimator) -> list[Hook]:
            return [*listed(app.build_hooks(estimator)), *hooks]

        members = {"build_data": build_data, "build_hooks": build_hooks, "__module__": app.__module__}
        return type(app.__name__, (app,), members)
