"""The charts that compare many runs: the score against each setting, and parallel coordinates.

This module lays out the axes, and assets/study.html draws them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtrain.link import display
from dtrain.summaries.ranking import AVERAGED_SETTINGS
from dtrain.summaries.summary import finite_or_none
from dtrain.summaries.table import RunRow
from dtrain.viz import templates

MIN_TRIALS = 4
MAX_SETTINGS = 12
MAX_TICKS = 6
TICK_INTERVALS = MAX_TICKS - 1
LOG_RATIO = 20  # of the greatest value to the least; beyond it an axis is logarithmic
OUTLIER_FACTOR = 4  # an outlier is this many times as far from the best score as two thirds of the trials are
INLIER_SHARE = 0.86  # of a score axis that has outliers
OUTLIER_SHARE = 0.14
TOLERANCE = 1e-9  # for a tick at the very end of an axis


class StudyAxis(NamedTuple):
    """An axis for one setting or for the score. Positions along it are from 0 to 1."""

    name: str
    positions: list[float]  # one for each trial
    ticks: list[tuple[float, str]]  # each is a position and a label


class StudyTrial(NamedTuple):
    """What the charts take from a row of the table. It has no step, so that only a new score redraws them."""

    names: tuple[str, ...]
    label: str
    score: float
    steered: bool
    settings: tuple[tuple[str, str], ...]

    @classmethod
    def from_row(cls, row: RunRow) -> "StudyTrial":
        assert row.score is not None
        return cls(row.names, row.label, row.score, bool(row.steering), row.settings)


def render(metric: str, trials: tuple[StudyTrial, ...]) -> str:
    """Render the charts for `trials`, which come best first. Returns "" if they are too few, or no setting varies."""
    if len(trials) < MIN_TRIALS:
        return ""
    names = [name for name, _ in trials[0].settings if name not in AVERAGED_SETTINGS]
    columns = {name: [dict(trial.settings)[name] for trial in trials] for name in names}
    axes = [_setting_axis(name, values) for name, values in columns.items() if len(set(values)) > 1][:MAX_SETTINGS]
    score_axis = _score_axis(metric, [trial.score for trial in trials])
    return templates.render("study.study", trials, axes, score_axis) if axes else ""


def _setting_axis(name: str, values: Sequence[str]) -> StudyAxis:
    """A numeric axis for a setting with many different numbers, and a categorical one for any other."""
    numbers = [number for number in map(finite_or_none, values) if number is not None]
    if len(numbers) == len(values) and len(set(numbers)) > MAX_TICKS:
        return _numeric_axis(name, numbers, log=min(numbers) > 0 and max(numbers) / min(numbers) > LOG_RATIO)
    return _categorical_axis(name, values)


def _categorical_axis(name: str, values: Sequence[str]) -> StudyAxis:
    """Space the distinct values evenly: numbers first and by size, then the rest as text."""
    choices = sorted(set(values), key=lambda value: (finite_or_none(value) is None, finite_or_none(value) or 0, value))
    positions = {choice: (index + 0.5) / len(choices) for index, choice in enumerate(choices)}
    ticks = [(position, choice or '""') for choice, position in positions.items()]
    stride = math.ceil(len(ticks) / MAX_TICKS)
    return StudyAxis(name, [positions[value] for value in values], ticks[::stride])


def _score_axis(name: str, scores: Sequence[float]) -> StudyAxis:
    """An axis for scores that come best first. Outliers sit at its edge, so that they do not squash the others."""
    best = scores[0]
    at_two_thirds = scores[(len(scores) - 1) * 2 // 3]
    max_distance = OUTLIER_FACTOR * abs(at_two_thirds - best) or math.inf
    inliers = [score for score in scores if abs(score - best) <= max_distance]
    axis = _numeric_axis(name, inliers, log=False)
    outlier_count = len(scores) - len(inliers)
    if not outlier_count:
        return axis
    worse_is_lower = scores[-1] < best
    edge = 0.0 if worse_is_lower else 1.0
    offset = OUTLIER_SHARE if worse_is_lower else 0.0
    positions = [offset + INLIER_SHARE * position for position in axis.positions]
    ticks = [(offset + INLIER_SHARE * position, label) for position, label in axis.ticks]
    return StudyAxis(name, positions + [edge] * outlier_count, [*ticks, (edge, "worse")])


def _numeric_axis(name: str, numbers: Sequence[float], log: bool) -> StudyAxis:
    values = np.log10(numbers) if log else np.array(numbers)
    low = float(values.min())
    high = float(values.max())
    if high - low <= 1e-12 * abs(high):  # all are equal, but for rounding
        return StudyAxis(name, [0.5] * len(values), [(0.5, display.number(numbers[0]))])
    tick_values = _log_ticks(low, high) if log else _linear_ticks(low, high)
    ticks = [((tick - low) / (high - low), display.number(10**tick if log else tick)) for tick in tick_values]
    ticks_on_axis = [(position, label) for position, label in ticks if -TOLERANCE <= position <= 1 + TOLERANCE]
    return StudyAxis(name, ((values - low) / (high - low)).tolist(), ticks_on_axis)


def _log_ticks(low: float, high: float) -> list[float]:
    """Ticks at powers of ten, and on a short axis at three times those. The ends and the ticks are exponents."""
    decades = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / TICK_INTERVALS))
    digits = (1, 3) if high - low < 2.5 else (1,)
    return [decade + math.log10(digit) for decade in decades for digit in digits]


def _linear_ticks(low: float, high: float) -> list[float]:
    """Ticks at the multiples of 1, 2 or 5 times a power of ten."""
    min_spacing = (high - low) / TICK_INTERVALS
    unit = 10 ** math.floor(math.log10(min_spacing))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= min_spacing)
    return [spacing * index for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]
