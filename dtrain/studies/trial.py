"""Training one trial up to a rung, in a worker."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dtrain import log
from dtrain.config.sources import Given
from dtrain.data import Data
from dtrain.errors import ConfigError, reason_of
from dtrain.estimator import Estimator
from dtrain.hooks import Hook, listed
from dtrain.link.messages import Command
from dtrain.studies import scores
from dtrain.studies.data_reuse import DataReuse
from dtrain.studies.halving import END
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
    """Owns what a worker keeps from trial to trial. If the study is `scored`, its trials must have a valid split."""

    def __init__(self, estimator: type[Estimator], secrets: Sequence[str], scored: bool) -> None:
        self._estimator, self._secrets, self._scored = estimator, secrets, scored
        self._reuse = DataReuse()

    def __call__(self, given: Sequence[Given], folder: Path, rung: float) -> str:
        """Returns why the trial failed, if it did."""
        hook = StopAtRung(rung)
        command_line = CommandLine(given, [sys.argv[0], "--model_dir", str(folder)])
        try:
            trainer = TrialTrainer(self._adapted([hook] * (rung != END)), command_line=command_line)
            result = trainer.train()
            if result.state == "stopped" and scores.stopped_itself(folder, result.step):
                scores.mark(folder, "finished", scores.EARLY_STOPPING)
            if hook.valid is not None:
                scores.record(folder, rung, trainer.score(hook.valid))
        except Exception as error:
            with log.hiding(self._secrets):
                return log.masked(reason_of(error))[:1000]
        return ""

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
