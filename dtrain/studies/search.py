"""Optuna chooses the points of a search, and keeps them in a storage that all hosts share."""

import json
from pathlib import Path
from typing import Any

from dtrain import extras
from dtrain.studies.catalog import Catalog
from dtrain.studies.claims import Claims
from dtrain.studies.plan import StudyPlan
from dtrain.studies.space import Point, Range

STORAGE = "optuna.log"
MAX_ASKS = 20  # for each point wanted, since among few choices Optuna offers the same one again and again


class Search:
    """Owns the Optuna study. Its values are costs: lower is better."""

    def __init__(self, plan: StudyPlan, catalog: Catalog, root: Path, wanted: int, claims: Claims) -> None:
        self._optuna = optuna = extras.require("optuna", "A search")
        self._axes, self._wanted, self._claims = plan.space.axes, wanted, claims
        self._distributions = {key: self._distribution(axis) for key, axis in self._axes.items()}
        self._catalog, self._name = catalog, catalog.search_name()
        path, journal = str(root.absolute() / STORAGE), optuna.storages.journal
        storage = optuna.storages.JournalStorage(journal.JournalFileBackend(path, journal.JournalFileOpenLock(path)))
        self._verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(storage=storage, study_name=self._name, load_if_exists=True)
        self._asked: list[Any] = []
        self._numbers: dict[str, list[int]] = {}  # of Optuna's trials, by their point as JSON
        if not self._study.get_trials(deepcopy=False) and claims.take(f"{self._name}-inherit"):
            for name in optuna.get_all_study_names(storage):
                if name != self._name:
                    self._inherit(optuna.load_study(study_name=name, storage=storage))

    def _inherit(self, earlier: Any) -> None:
        """The points of another search that lie in this space, and have trials here. Their folders have the scores."""
        kinds, known = self._optuna.trial, [asked.params for asked in self._study.get_trials(deepcopy=False)]
        for params in (asked.params for asked in earlier.get_trials(deepcopy=False) if asked.params not in known):
            if self._contains(params) and any(t.folder.exists() for t in self._catalog.trials(self._point(params))):
                state, distributions = kinds.TrialState.RUNNING, self._distributions
                self._study.add_trial(kinds.create_trial(state=state, params=params, distributions=distributions))

    def _contains(self, params: dict[str, Any]) -> bool:
        def on_axis(value: Any, axis: list[Any] | Range) -> bool:
            if not isinstance(axis, Range):
                return value in map(json.dumps, axis)
            return isinstance(value, int if axis.whole else int | float) and axis.low <= value <= axis.high

        return params.keys() == self._axes.keys() and all(on_axis(params[k], a) for k, a in self._axes.items())

    def _point(self, params: dict[str, Any]) -> Point:
        return {k: params[k] if isinstance(a, Range) else json.loads(params[k]) for k, a in self._axes.items()}

    def _distribution(self, axis: list[Any] | Range) -> Any:
        kinds = self._optuna.distributions
        if not isinstance(axis, Range):
            return kinds.CategoricalDistribution([json.dumps(choice) for choice in axis])
        return (kinds.IntDistribution if axis.whole else kinds.FloatDistribution)(axis.low, axis.high, log=axis.log)

    def points(self) -> list[Point]:
        """Those that any host has been given so far, in order. The other methods go by the last call of this."""
        self._asked, self._numbers = self._study.get_trials(deepcopy=False), {}
        for asked in filter(self._is_whole, self._asked):
            self._numbers.setdefault(json.dumps(self._point(asked.params)), []).append(asked.number)
        return [json.loads(point) for point in self._numbers][: self._wanted]

    def _is_whole(self, asked: Any) -> bool:
        """It is not while a host is asking for it, or if that host was killed."""
        return len(asked.params) == len(self._axes)

    @property
    def complete(self) -> bool:
        return len(self._numbers) >= self._wanted or len(self._asked) >= MAX_ASKS * self._wanted

    def grow(self) -> bool:
        """Ask for one more point, unless there are enough or another host is asking. Returns whether it did."""
        number = len(self._asked)
        if number and not self._is_whole(self._asked[-1]) and self._claims.held(f"{self._name}-ask-{number - 1}"):
            return False
        if self.complete or not self._claims.take(f"{self._name}-ask-{number}"):
            return False
        self._study.sampler = self._optuna.samplers.TPESampler(seed=number)
        self._study.ask(self._distributions)
        return True

    def tell(self, point: Point, cost: float) -> None:
        for number in self._numbers[json.dumps(point)]:
            if not self._asked[number].state.is_finished() and self._claims.take(f"{self._name}-tell-{number}"):
                self._study.tell(number, cost, skip_if_finished=True)

    def close(self) -> None:
        self._optuna.logging.set_verbosity(self._verbosity)
