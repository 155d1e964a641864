"""Successive halving: all points train a little, the better half goes on, and so again."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dtrain.studies.catalog import Trial
from dtrain.studies.scores import Score

END = 1.0
RUNGS = (0.125, 0.25, 0.5, END)  # shares of a trial's own steps
FINALISTS = 2  # so few are not halved any further


class Task(NamedTuple):
    """To train a trial up to a rung."""

    trial: Trial
    rung: float

    @property
    def name(self) -> str:
        return f"{self.trial.folder.name}@{self.rung}"


class Standing(NamedTuple):
    due: list[Task]  # what has to be done before any more can be decided
    pruned: list[Task]  # with the rung at which each lost
    costs: dict[int, float]  # of the points that will train no further, by index


def standing(points: Sequence[list[Trial]], rungs: Sequence[float], score: Callable[[Task], Score | None]) -> Standing:
    """Each point is its trials, one for each seed.

    A rung is judged only when every trial has reached it, so the outcome does not depend on who was quickest.
    """
    now, alive = Standing([], [], {}), list(range(len(points)))
    for rung in rungs:
        if rung != END and len(alive) <= FINALISTS:
            continue
        tasks = {index: [Task(trial, rung) for trial in points[index]] for index in alive}
        scores = {index: [score(task) for task in tasks[index]] for index in alive}
        now.due.extend(task for i in alive for task, found in zip(tasks[i], scores[i], strict=True) if not found)
        if now.due:
            break
        costs = {index: statistics.fmean(found.cost for found in scores[index] if found) for index in alive}
        ranked = sorted(alive, key=costs.__getitem__)
        alive = [] if rung == END else sorted(i for i in ranked[: math.ceil(len(ranked) / 2)] if costs[i] < math.inf)
        for index in sorted(costs.keys() - alive):
            now.costs[index] = costs[index]
            now.pruned.extend(tasks[index] if rung != END else ())
    return now
