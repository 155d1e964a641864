"""Many runs at a glance: the score against each setting, and parallel coordinates. assets/study.html draws them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtrain.link import display
from dtrain.summaries.summary import finite
from dtrain.summaries.table import SEED, RunRow
from dtrain.viz import markup

MIN_ROWS = 4
MAX_SETTINGS = 12
MAX_TICKS = 6
LOG_RATIO = 20  # from the least value to the greatest; beyond it an axis is logarithmic


class StudyAxis(NamedTuple):
    """Places are from 0 to 1."""

    name: str
    places: list[float]  # one for each trial
    ticks: list[tuple[float, str]]


class StudyPoint(NamedTuple):
    """What the study's charts take from a row. Without its step, so that they are drawn anew only for a new score."""

    names: tuple[str, ...]
    label: str
    score: float
    steered: bool
    settings: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, row: RunRow) -> "StudyPoint":
        assert row.score is not None
        return cls(row.names, row.label, row.score, bool(row.steering), row.settings)


def render(metric: str, trials: tuple[StudyPoint, ...]) -> str:
    """`trials` come best first. Too few, or too much alike, give nothing."""
    if len(trials) < MIN_ROWS:
        return ""
    columns = {name: [dict(trial.settings)[name] for trial in trials] for name, _ in trials[0].settings if name != SEED}
    axes = [_setting_axis(name, values) for name, values in columns.items() if len(set(values)) > 1][:MAX_SETTINGS]
    scores = _score_axis(metric, [trial.score for trial in trials])
    return markup.render("study.study", trials, axes, scores) if axes else ""


def _setting_axis(name: str, values: Sequence[str]) -> StudyAxis:
    numbers = [number for value in values if (number := finite(value)) is not None]
    if len(numbers) == len(values) and len(set(numbers)) > MAX_TICKS:
        return _number_axis(name, numbers, log=min(numbers) > 0 and max(numbers) / min(numbers) > LOG_RATIO)
    choices = sorted(set(values), key=lambda value: (finite(value) is None, finite(value) or 0, value))
    places = {choice: (index + 0.5) / len(choices) for index, choice in enumerate(choices)}
    ticks = [(place, choice or '""') for choice, place in places.items()]
    return StudyAxis(name, [places[value] for value in values], ticks[:: math.ceil(len(ticks) / MAX_TICKS)])


def _score_axis(name: str, scores: Sequence[float]) -> StudyAxis:
    """Trials that are far worse than the bulk sit at the edge, so that they do not flatten it."""
    best, mediocre = scores[0], scores[(len(scores) - 1) * 2 // 3]
    reach = 4 * abs(mediocre - best) or math.inf
    bulk = [score for score in scores if abs(score - best) <= reach]
    if len(bulk) == len(scores):
        return _number_axis(name, scores, log=False)
    axis = _number_axis(name, bulk, log=False)
    edge, shift = (0.0, 0.14) if scores[-1] < best else (1.0, 0.0)
    places = [shift + 0.86 * place for place in axis.places] + [edge] * (len(scores) - len(bulk))
    return StudyAxis(name, places, [(shift + 0.86 * place, label) for place, label in axis.ticks] + [(edge, "worse")])


def _number_axis(name: str, numbers: Sequence[float], log: bool) -> StudyAxis:
    values = np.log10(numbers) if log else np.array(numbers)
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-12 * abs(high):
        return StudyAxis(name, [0.5] * len(values), [(0.5, display.number(numbers[0]))])
    if log:
        decades = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 5))
        ticks = [decade + math.log10(digit) for decade in decades for digit in ((1, 3) if high - low < 2.5 else (1,))]
    else:
        unit = 10 ** math.floor(math.log10((high - low) / 5))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= (high - low) / 5)
        ticks = [gap * index for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
    labelled = [((tick - low) / (high - low), display.number(10**tick if log else tick)) for tick in ticks]
    places = ((values - low) / (high - low)).tolist()
    return StudyAxis(name, places, [(place, label) for place, label in labelled if -1e-9 <= place <= 1 + 1e-9])
