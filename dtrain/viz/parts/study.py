"""The charts that compare many runs: the score against each setting, and parallel coordinates.

This module chooses the trials and the axes, and assets/study.html draws them.
"""

from collections.abc import Collection
from typing import NamedTuple

from dtrain.link import display
from dtrain.summaries.ranking import AVERAGED_SETTINGS
from dtrain.summaries.table import BEST, LEFT_OUT, RunRow, RunTable
from dtrain.viz import templates
from dtrain.viz.parts.axes import score_axis, setting_axis

MIN_TRIALS = 4
MAX_SETTINGS = 12


class StudyTrial(NamedTuple):
    """What the charts take from a row of the table. It has no step, so that only a new score redraws them."""

    names: tuple[str, ...]
    label: str
    score: float | None
    kind: str  # of mark: best, finished, steered, unfinished, pruned or failed
    settings: tuple[tuple[str, str], ...]

    @classmethod
    def from_row(cls, row: RunRow) -> "StudyTrial":
        score = None if row.state == "failed" else row.score
        return cls(row.names, row.label, score, _kind_of_mark(row), row.settings)


class Comparison(NamedTuple):
    """Trials that compare with each other, best first."""

    metric: str
    lower_is_better: bool
    trials: tuple[StudyTrial, ...]
    is_all: bool  # whether the page has no other runs


def _kind_of_mark(row: RunRow) -> str:
    if row.state in ("pruned", "failed"):
        return row.state
    if row.state not in ("finished", "steered"):
        return "unfinished"
    if row.steering:
        return "steered"
    return BEST if row.standing == BEST else "finished"


def choose_trials(table: RunTable, listed_labels: Collection[str], focus_name: str) -> Comparison | None:
    """The listed rows that compare with the run in focus. If those are too few, the next such set that has enough."""
    cohorts = table.cohorts(focus_name)
    for cohort in cohorts:
        leader = next((row for row in cohort if row.score is not None), None)
        if not (leader and leader.metric) or leader.standing == LEFT_OUT:
            continue
        trials = tuple(
            StudyTrial.from_row(row) for row in cohort if row.label in listed_labels and _is_drawn(row, leader.metric)
        )
        if len(trials) >= MIN_TRIALS and any(trial.score is not None for trial in trials):
            return Comparison(leader.metric, table.lower_is_better_for(leader), trials, len(cohorts) == 1)
    return None


def _is_drawn(row: RunRow, metric: str) -> bool:
    """Whether a row has a score, or has ended without one."""
    return row.state in ("finished", "failed") if row.score is None else row.metric == metric


def render(comparison: Comparison) -> str:
    """Render the charts. Returns "" if no setting varies."""
    trials = comparison.trials
    values_by_setting: dict[str, list[str]] = {}
    for trial in trials:
        for name, value in trial.settings:
            if name not in AVERAGED_SETTINGS and value != display.MISSING:
                values_by_setting.setdefault(name, []).append(value)
    axes = [setting_axis(name, values) for name, values in values_by_setting.items() if len(set(values)) > 1]
    if not axes:
        return ""
    scores = score_axis(comparison.metric, [trial.score for trial in trials], comparison.lower_is_better)
    return templates.render("study.study", trials, axes[:MAX_SETTINGS], scores, comparison.is_all)
