"""Successive halving: all points train a little, the better half goes on, and so on to the last rung."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dtrain.studies.catalog import Catalog, Trial
from dtrain.studies.scores import Score
from dtrain.studies.space import Point
from dtrain.studies.strategies.base import FINAL_RUNG, Strategy, Task
from dtrain.studies.strategies.scoreboard import Scoreboard
from dtrain.studies.strategies.search import Search
from dtrain.summaries.study_index import StudyIndex

RUNGS = (0.125, 0.25, 0.5, FINAL_RUNG)
FINALISTS = 2  # so few points are not halved any further
SEARCH_BRACKET_SIZE = 16  # the points of a search that are halved together, before Optuna is asked for more


class Halving(Strategy):
    """Trains the `points` of a grid, or those that a search suggests. Without `prune`, the only rung is the last."""

    def __init__(self, catalog: Catalog, points: list[Point] | Search, prune: bool, scoreboard: Scoreboard) -> None:
        self.stops_at_rungs = prune
        self._catalog = catalog
        self._scoreboard = scoreboard
        self._rungs = RUNGS if prune else (FINAL_RUNG,)
        self._search: Search | None = None
        if isinstance(points, Search):
            self._search = points
            self._points = points.load_points()
            self._bracket_size = SEARCH_BRACKET_SIZE if prune else 1
        else:
            self._points = points
            self._bracket_size = len(points)
        self._trials: dict[str, list[Trial]] = {}  # by their point as JSON
        self._pending_rung: float | None = None

    def trials_by_point(self) -> list[list[Trial]]:
        keys = list(map(json.dumps, self._points))
        for key, point in zip(keys, self._points, strict=True):
            if key not in self._trials:
                self._trials[key] = self._catalog.trials(point)
        return [self._trials[key] for key in keys]

    def advance(self) -> list[Task]:
        """Mark the trials that have been pruned, tell Optuna the final costs, and return the pending tasks."""
        search = self._search
        if search:
            self._points = search.load_points()
        trials_by_point = self.trials_by_point()
        pending = []
        for first in range(0, len(trials_by_point), self._bracket_size):
            bracket = trials_by_point[first : first + self._bracket_size]
            if len(bracket) < self._bracket_size and not self.is_complete:
                break  # the bracket is still filling up
            status = bracket_status(bracket, self._rungs, self._scoreboard.score)
            pending += status.pending
            for task in status.pruned:
                self._scoreboard.prune(task, f"in the worse half after {100 * task.rung:g}% of its steps")
            if search:
                for index, cost in status.final_costs.items():
                    search.tell(self._points[first + index], cost)
        self._pending_rung = min((task.rung for task in pending if task.rung != FINAL_RUNG), default=None)
        return pending

    @property
    def is_complete(self) -> bool:
        return not self._search or self._search.is_complete

    def add_point(self) -> bool:
        return bool(self._search and self._search.ask())

    def index(self) -> StudyIndex:
        points_to_come = self._search.points_to_come if self._search else 0
        return super().index().model_copy(update={"points_to_come": points_to_come, "rung": self._pending_rung})


class BracketStatus(NamedTuple):
    """How far the halving of a bracket of points has come."""

    pending: list[Task]  # what has to be done before any more can be decided
    pruned: list[Task]  # the trials that have lost, each with the rung at which it did
    final_costs: dict[int, float]  # of the points that will train no further, by index


def bracket_status(
    trials_by_point: Sequence[list[Trial]], rungs: Sequence[float], get_score: Callable[[Task], Score | None]
) -> BracketStatus:
    """Work out the halving from the scores so far. A point's cost is the mean over its trials.

    A rung is judged only when every trial has reached it, so the outcome does not depend on which was quickest.
    """
    pruned: list[Task] = []
    final_costs: dict[int, float] = {}
    survivors = list(range(len(trials_by_point)))
    for rung in rungs:
        is_final = rung == FINAL_RUNG
        if not is_final and len(survivors) <= FINALISTS:
            continue
        tasks = {index: [Task(trial, rung) for trial in trials_by_point[index]] for index in survivors}
        scores = {index: [get_score(task) for task in tasks[index]] for index in survivors}
        pending = [
            task for index in survivors for task, score in zip(tasks[index], scores[index], strict=True) if not score
        ]
        if pending:
            return BracketStatus(pending, pruned, final_costs)
        costs = {index: statistics.fmean(score.cost for score in scores[index] if score) for index in survivors}
        survivors = [] if is_final else _better_half(costs)
        for index in sorted(costs.keys() - survivors):
            final_costs[index] = costs[index]
            if not is_final:
                pruned += tasks[index]
    return BracketStatus([], pruned, final_costs)


def _better_half(costs: dict[int, float]) -> list[int]:
    """The indices of the half with the lowest costs, rounded up, but of none that has no score."""
    ranked = sorted(costs, key=costs.__getitem__)
    return sorted(index for index in ranked[: math.ceil(len(ranked) / 2)] if costs[index] < math.inf)
