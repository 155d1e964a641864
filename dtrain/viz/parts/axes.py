"""The axes of a study's charts, for settings and for scores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtrain.link import display
from dtrain.summaries.filtering import natural_key
from dtrain.summaries.summary import finite_or_none

MAX_TICKS = 6
TICK_INTERVALS = MAX_TICKS - 1
LOG_RATIO = 20  # of the greatest value to the least; beyond it an axis is logarithmic
OUTLIER_FACTOR = 4  # an outlier is this many times as far from the best score as two thirds of the trials are
EDGE_SHARE = 0.14  # of a score axis, for the outliers, and as much for the trials without a score
MAX_DIGITS = 10  # the characters of a number that is shown as it was given
TOLERANCE = 1e-9  # for a tick at the very end of an axis


class Axis(NamedTuple):
    """An axis for one setting or for the score. Positions along it are from 0 to 1."""

    name: str
    positions: dict[Any, float]  # by value: a setting's as text, or a score
    ticks: list[tuple[float, str]]  # each is a position and a label


def setting_axis(name: str, values: Sequence[str]) -> Axis:
    """A numeric axis for a setting with many different numbers, and a categorical one for any other."""
    numbers = {value: number for value in values if (number := finite_or_none(value)) is not None}
    if numbers.keys() != set(values) or len(numbers) <= MAX_TICKS:
        return _categorical_axis(name, values)
    low = min(numbers.values())
    positions, ticks = _scale(list(numbers.values()), log=low > 0 and max(numbers.values()) / low > LOG_RATIO)
    return Axis(name, dict(zip(numbers, positions, strict=True)), ticks)


def _categorical_axis(name: str, values: Sequence[str]) -> Axis:
    """Space the distinct values evenly: numbers first and by size, then the rest as text."""
    choices = sorted(set(values), key=natural_key)
    positions = {choice: (index + 0.5) / len(choices) for index, choice in enumerate(choices)}
    ticks = [(position, shortened(choice) or '""') for choice, position in positions.items()]
    return Axis(name, positions, ticks[:: math.ceil(len(ticks) / MAX_TICKS)])


def shortened(value: str) -> str:
    """A setting's value for a label. A number with many digits is rounded."""
    return display.number(value) if len(value) > MAX_DIGITS and finite_or_none(value) is not None else value


def score_axis(name: str, scores: Sequence[float | None], lower_is_better: bool) -> Axis:
    """An axis for scores, of which at least one is a number.

    Outliers sit at its worse end, so that they do not squash the others. None has a place beyond those.
    """
    best_first = sorted((score for score in scores if score is not None), reverse=not lower_is_better)
    best = best_first[0]
    at_two_thirds = best_first[(len(best_first) - 1) * 2 // 3]
    max_distance = OUTLIER_FACTOR * abs(at_two_thirds - best) or math.inf
    inliers = [score for score in best_first if abs(score - best) <= max_distance]
    edges: dict[str, Sequence[float | None]] = {
        "no score": [None] if None in scores else [],
        "worse": best_first[len(inliers) :],
    }
    edges = {label: at_edge for label, at_edge in edges.items() if at_edge}

    share = 1 - EDGE_SHARE * len(edges)
    offset = 0 if lower_is_better else 1 - share
    inlier_positions, inlier_ticks = _scale(inliers, log=False)
    positions: dict[float | None, float] = {
        score: offset + share * position for score, position in zip(inliers, inlier_positions, strict=True)
    }
    ticks = [(offset + share * position, label) for position, label in inlier_ticks]
    for index, (label, at_edge) in enumerate(edges.items()):
        position = 1 - EDGE_SHARE * index if lower_is_better else EDGE_SHARE * index
        positions |= dict.fromkeys(at_edge, position)
        ticks.append((position, label))
    return Axis(name, positions, ticks)


def _scale(numbers: Sequence[float], log: bool) -> tuple[list[float], list[tuple[float, str]]]:
    """The position of each number, and the ticks."""
    values = np.log10(numbers) if log else np.array(numbers)
    low = float(values.min())
    high = float(values.max())
    if high - low <= 1e-12 * abs(high):  # all are equal, but for rounding
        return [0.5] * len(values), [(0.5, display.number(numbers[0]))]
    tick_values = _log_ticks(low, high) if log else _linear_ticks(low, high)
    ticks = [((tick - low) / (high - low), display.number(10**tick if log else tick)) for tick in tick_values]
    ticks_on_axis = [(position, label) for position, label in ticks if -TOLERANCE <= position <= 1 + TOLERANCE]
    return ((values - low) / (high - low)).tolist(), ticks_on_axis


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
