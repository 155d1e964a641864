"""Successive halving: all points train a little, the better half goes on, and so on to the last rung."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dtrain.studies.catalog import Trial
from dtrain.studies.scores import Score

FINAL_RUNG = 1.0
RUNGS = (0.125, 0.25, 0.5, FINAL_RUNG)  # fractions of a trial's own steps
FINALISTS = 2  # so few points are not halved any further


class Task(NamedTuple):
    """One job for a worker: train a trial up to a rung."""

    trial: Trial
    rung: float

    @property
    def name(self) -> str:
        return f"{self.trial.folder.name}@{self.rung}"


class BracketStatus(NamedTuple):
    """How far the halving of a bracket of points has come."""

    pending: list[Task]  # what has to be done before any more can be decided
    pruned: list[Task]  # the trials that have lost, each with the rung at which it did
    final_costs: dict[int, float]  # of the points that will train no further, by index


def bracket_status(
    trials_by_point: Sequence[list[Trial]], rungs: Sequence[float], get_score: Callable[[Task], Score | None]
) -> BracketStatus:
    """Work out the halving from the scores so far. A point's cost is the mean over its trials, one for each seed.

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
