"""The table of all runs: its rows and columns, their order, and which of them pass the filter."""

import operator
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from dtrain.config.settings import LENGTH_SETTINGS, OPERATIONAL_SETTINGS
from dtrain.config.sources import DEFAULT
from dtrain.link import display
from dtrain.link.messages import Message
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.summary import TRAIN_LOSS, finite_or_none

SEED = "random_seed"
HIDDEN_SETTINGS = ("model_dir", "work_dir", "port", "dashboard", "gpu0")  # they say nothing in a comparison
MAY_DIFFER_AMONG_SEEDS = {SEED, *OPERATIONAL_SETTINGS} - {"name", "tag", "data_dir"}
COMPARISONS = {
    "<=": operator.le, ">=": operator.ge, "!=": operator.ne, "<": operator.lt, ">": operator.gt, "=": operator.eq,
}  # fmt: skip
CONDITION = re.compile(f"(.+?)({'|'.join(COMPARISONS)})(.+)")

R = TypeVar("R", bound=SummarizedRun)


class RunRow(NamedTuple):
    """One run, or several that differ only in their seed."""

    names: tuple[str, ...]
    state: str
    step: float
    total: int | None
    metric: str | None
    score: float | None
    spread: float | None  # the standard deviation over the seeds
    scored: int  # how many of them have a score
    steering: tuple[str, ...]  # the commands that changed it
    overridden: frozenset[str]  # the settings whose values no longer hold; a restart's changes are not among them
    settings: tuple[tuple[str, str], ...]  # those in which runs differ

    @property
    def label(self) -> str:
        return self.names[0] + (f" +{len(self.names) - 1}" if len(self.names) > 1 else "")

    @property
    def cells(self) -> dict[str, Any]:
        """The row's values, by column."""
        fixed = {"run": self.names[0], "state": self.state, "step": self.step, "score": self.score}
        return dict(self.settings) | fixed | {"steered": ", ".join(self.steering) or None}


class RunTable:
    """A comparison of runs at one moment. With `mean_of_seeds`, runs that differ only in their seed share a row."""

    def __init__(self, runs: Sequence[SummarizedRun], mean_of_seeds: bool) -> None:
        self.metric, self.lower_is_better = _common_metric(runs)
        self.columns = _differing_settings(runs)  # the settings that get a column
        seed_groups = _group_seeds(runs, self.columns)
        self.has_seeds = SEED in self.columns and len(seed_groups) < len(runs)
        groups = seed_groups if mean_of_seeds and self.has_seeds else [[run] for run in runs]
        self.rows = [self._make_row(group) for group in groups]
        self.ranked = _sort_rows(filter(self.is_comparable, self.rows), "score", descending=not self.lower_is_better)
        self.default_sort = "score" if self.lower_is_better else "-score"

    def is_comparable(self, row: RunRow) -> bool:
        """Whether a row has a score that can be compared with the others."""
        return row.score is not None and row.metric == self.metric

    def select(self, sort: str, terms: str) -> list[RunRow]:
        """The rows that match every term, such as `adam` or `lr_initial<0.1`.

        They are in order of the column `sort`, and descending if it begins with "-".
        """
        terms = re.sub(r"\s*([<>!=]+)\s*", r"\1", terms)
        rows = [row for row in self.rows if all(self._matches(row, term) for term in terms.split())]
        column = sort.removeprefix("-")
        rows = _sort_rows(rows, column, descending=sort.startswith("-"))
        if column == "score":  # scores of another metric go last
            rows.sort(key=lambda row: not self.is_comparable(row))
        return rows

    def _matches(self, row: RunRow, term: str) -> bool:
        """Whether a row meets a condition on a column, or else contains the term as text."""
        cells = {self.metric: row.score} | row.cells
        condition = CONDITION.fullmatch(term)
        if condition and condition[1] in cells:
            name, comparison, operand = condition.groups()
            actual = _natural_key(cells[name])
            wanted = _natural_key(operand)
            if actual.is_text != wanted.is_text:
                return comparison == "!="
            return COMPARISONS[comparison](actual, wanted)
        words = [*row.names, row.state, *row.steering, *(value for _, value in row.settings)]
        return any(term.lower() in word.lower() for word in words)

    def _make_row(self, runs: Sequence[SummarizedRun]) -> RunRow:
        first = runs[0]
        steering = first.steering
        counted = [run for run in runs if run.state != "failed" or len(runs) == 1]
        by_seed = {run.summary.settings.get(SEED): run.score for run in counted if run.score is not None}
        scores = list(by_seed.values())
        score, spread = mean_and_spread(scores)
        distinct_values = (dict.fromkeys(run.summary.settings.get(name, "-") for run in runs) for name in self.columns)
        least_finished = min(runs, key=lambda run: (not run.live, run.state == "finished"))
        return RunRow(
            names=tuple(run.name for run in runs),
            state=least_finished.state,
            step=min(finite_or_none(run.status.get("step")) or 0 for run in runs),
            total=first.summary.start.total,
            metric=first.summary.metric,
            score=score,
            spread=spread,
            scored=len(scores),
            steering=tuple(display.command(ack) for ack in steering if not _is_shown_as_setting(ack, first)),
            overridden=frozenset(_overridden_setting(ack) for ack in steering if ack.get("by") != "restart"),
            settings=tuple(zip(self.columns, map(", ".join, distinct_values), strict=True)),
        )


def ranking(runs: Sequence[R]) -> list[R]:
    """The runs that have a comparable score, the best first."""
    metric, lower_is_better = _common_metric(runs)
    scores = {run: run.score for run in runs if run.summary.metric == metric and run.score is not None}
    return sorted(scores, key=scores.__getitem__, reverse=not lower_is_better)


def mean_and_spread(scores: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation. Each is None where there are too few scores for it."""
    mean = statistics.fmean(scores) if scores else None
    spread = statistics.stdev(scores) if len(scores) > 1 else None
    return mean, spread


def _group_seeds(runs: Sequence[SummarizedRun], columns: Sequence[str]) -> list[list[SummarizedRun]]:
    """Group the runs that have the same settings and the same steering, apart from their seed."""
    groups: dict[object, list[SummarizedRun]] = {}
    for run in runs:
        settings = [run.summary.settings.get(name) for name in columns if name not in MAY_DIFFER_AMONG_SEEDS]
        steering = [(ack["s"], display.command(ack)) for ack in run.steering]
        key = (*settings, *steering) if SEED in run.summary.settings else run
        groups.setdefault(key, []).append(run)
    return list(groups.values())


def _common_metric(runs: Sequence[SummarizedRun]) -> tuple[str | None, bool]:
    """The metric that most runs are scored by, one of validation if any has that, and whether lower is better."""
    goals = Counter((run.summary.metric, run.summary.lower_is_better) for run in runs if run.score is not None)
    return max(goals, key=lambda goal: (goal[0] != TRAIN_LOSS, goals[goal]), default=(None, False))


def _differing_settings(runs: Sequence[SummarizedRun]) -> list[str]:
    """The settings in which the runs differ. A run from before dtrain had a setting counts as having its default."""
    summaries = [run.summary for run in runs if run.summary.settings]
    defaults = {
        name: value
        for summary in summaries
        for name, value in summary.settings.items()
        if summary.start.origins.get(name) == DEFAULT
    }
    settings = [defaults | summary.settings for summary in summaries]
    differing = {name for values in settings for name, _ in values.items() ^ settings[0].items()}
    names = dict.fromkeys(name for summary in summaries for name in summary.settings)
    return [name for name in names if name in differing and name not in HIDDEN_SETTINGS]


def _is_shown_as_setting(ack: Message, run: SummarizedRun) -> bool:
    """Whether its setting's column says all about a change: a length given at a restart, or a fork's settings."""
    if ack.get("by") != "restart":
        return False
    parent = run.summary.start.parent
    return ack.get("key") in LENGTH_SETTINGS or (parent is not None and ack["s"] == parent.step)


def _overridden_setting(ack: Message) -> str:
    """The setting whose configured value no longer holds after a change."""
    return "lr_initial" if ack["a"] in ("scale", "reset") or ack.get("key") == "lr" else str(ack.get("key"))


def _sort_rows(rows: Iterable[RunRow], column: str, descending: bool) -> list[RunRow]:
    """Sort rows by a column. Those with nothing in it come last, in either direction."""
    cells = [(row.cells.get(column), row) for row in rows]
    filled = sorted(
        (cell for cell in cells if cell[0] is not None), key=lambda cell: _natural_key(cell[0]), reverse=descending
    )
    return [row for _, row in filled] + [row for value, row in cells if value is None]


class _NaturalKey(NamedTuple):
    is_text: bool
    value: Any


def _natural_key(value: Any) -> _NaturalKey:
    """A sort key that puts numbers first, by size, and then text, in which trial9 comes before trial10."""
    number = finite_or_none(value)
    if number is not None:
        return _NaturalKey(False, number)
    return _NaturalKey(True, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(value).lower()))
