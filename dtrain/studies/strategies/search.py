"""Optuna chooses the points of a search, and keeps them in a storage that all hosts share."""

import json
from pathlib import Path
from typing import Any

from dtrain import extras
from dtrain.studies.catalog import Catalog
from dtrain.studies.claims import Claims
from dtrain.studies.plan import StudyPlan
from dtrain.studies.space import Axis, Point, Range

STORAGE_FILE = "optuna.log"
MAX_ASKS_PER_POINT = 20  # among few choices, Optuna suggests the same point again and again


class Search:
    """An Optuna study that suggests `point_count` distinct points, and is told their costs.

    An Optuna trial stands for one point here, with all its seeds. Choices are given to Optuna as JSON text.
    """

    def __init__(self, plan: StudyPlan, catalog: Catalog, root: Path, point_count: int, claims: Claims) -> None:
        optuna = extras.require("optuna", "A search")
        self._optuna = optuna
        self._axes = plan.space.axes
        self._point_count = point_count
        self._claims = claims
        self._catalog = catalog
        self._distributions = {key: self._distribution(axis) for key, axis in self._axes.items()}
        self._name = catalog.search_name()
        self._optuna_trials: list[Any] = []
        self._trial_numbers: dict[str, list[int]] = {}  # of Optuna's trials, by their point as JSON

        path = str(root.absolute() / STORAGE_FILE)
        backends = optuna.storages.journal
        storage = optuna.storages.JournalStorage(backends.JournalFileBackend(path, backends.JournalFileOpenLock(path)))
        self._previous_verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(storage=storage, study_name=self._name, load_if_exists=True)

        is_new = not self._study.get_trials(deepcopy=False)
        if is_new and claims.acquire(f"{self._name}-inherit"):
            for name in optuna.get_all_study_names(storage):
                if name != self._name:
                    self._inherit_points(optuna.load_study(study_name=name, storage=storage))

    def load_points(self) -> list[Point]:
        """Read the points that Optuna has given any host so far, in order.

        `is_complete`, `ask` and `tell` rely on what the last call of this has read.
        """
        self._optuna_trials = self._study.get_trials(deepcopy=False)
        self._trial_numbers = {}
        for optuna_trial in filter(self._has_all_params, self._optuna_trials):
            key = json.dumps(self._to_point(optuna_trial.params))
            self._trial_numbers.setdefault(key, []).append(optuna_trial.number)
        return [json.loads(key) for key in self._trial_numbers][: self._point_count]

    @property
    def is_complete(self) -> bool:
        """Whether the search has all its points, or has asked too often to hope for new ones."""
        has_all_points = len(self._trial_numbers) >= self._point_count
        return has_all_points or len(self._optuna_trials) >= MAX_ASKS_PER_POINT * self._point_count

    @property
    def points_to_come(self) -> int:
        return 0 if self.is_complete else self._point_count - len(self._trial_numbers)

    def ask(self) -> bool:
        """Ask Optuna for one more point, unless there are enough or another host is asking. Returns whether it did."""
        number = len(self._optuna_trials)
        if self._is_another_host_asking() or self.is_complete:
            return False
        if not self._claims.acquire(f"{self._name}-ask-{number}"):
            return False
        self._study.sampler = self._optuna.samplers.TPESampler(seed=number)
        self._study.ask(self._distributions)
        return True

    def tell(self, point: Point, cost: float) -> None:
        """Report a point's cost to each Optuna trial that suggested it, unless some host has done so."""
        for number in self._trial_numbers[json.dumps(point)]:
            is_reported = self._optuna_trials[number].state.is_finished()
            if not is_reported and self._claims.acquire(f"{self._name}-tell-{number}"):
                self._study.tell(number, cost, skip_if_finished=True)

    def close(self) -> None:
        self._optuna.logging.set_verbosity(self._previous_verbosity)

    def _is_another_host_asking(self) -> bool:
        if not self._optuna_trials or self._has_all_params(self._optuna_trials[-1]):
            return False
        return self._claims.is_held(f"{self._name}-ask-{len(self._optuna_trials) - 1}")

    def _has_all_params(self, optuna_trial: Any) -> bool:
        """An Optuna trial lacks parameters while a host is asking for it, and for good if that host was killed."""
        return len(optuna_trial.params) == len(self._axes)

    def _inherit_points(self, earlier_study: Any) -> None:
        """Add the points of another search that lie in this space and have trials here, whose folders have scores."""
        known_params = [optuna_trial.params for optuna_trial in self._study.get_trials(deepcopy=False)]
        for optuna_trial in earlier_study.get_trials(deepcopy=False):
            params = optuna_trial.params
            if params in known_params or not self._is_in_space(params):
                continue
            if any(trial.folder.exists() for trial in self._catalog.trials(self._to_point(params))):
                state = self._optuna.trial.TrialState.RUNNING
                copy = self._optuna.trial.create_trial(state=state, params=params, distributions=self._distributions)
                self._study.add_trial(copy)

    def _is_in_space(self, params: dict[str, Any]) -> bool:
        if params.keys() != self._axes.keys():
            return False
        return all(_is_on_axis(params[key], axis) for key, axis in self._axes.items())

    def _to_point(self, params: dict[str, Any]) -> Point:
        return {
            key: params[key] if isinstance(axis, Range) else json.loads(params[key]) for key, axis in self._axes.items()
        }

    def _distribution(self, axis: Axis) -> Any:
        distributions = self._optuna.distributions
        if not isinstance(axis, Range):
            return distributions.CategoricalDistribution([json.dumps(choice) for choice in axis])
        if axis.integer:
            return distributions.IntDistribution(axis.low, axis.high, log=axis.log)
        return distributions.FloatDistribution(axis.low, axis.high, log=axis.log)


def _is_on_axis(param: Any, axis: Axis) -> bool:
    if not isinstance(axis, Range):
        return param in map(json.dumps, axis)
    number_type = int if axis.integer else int | float
    return isinstance(param, number_type) and axis.low <= param <= axis.high
