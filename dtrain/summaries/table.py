"""The table of all runs: its rows and columns, their order, and which of them pass the filter."""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dtrain.config.settings import LENGTH_SETTINGS
from dtrain.link import display
from dtrain.link.messages import Message
from dtrain.summaries.ranking import AVERAGED_SETTINGS, RankedPoint, Ranking, best_first, common_goal
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.summary import finite_or_none

COMPARISONS = {
    "<=": operator.le, ">=": operator.ge, "!=": operator.ne, "<": operator.lt, ">": operator.gt, "=": operator.eq,
}  # fmt: skip
CONDITION = re.compile(f"(.+?)({'|'.join(COMPARISONS)})(.+)")

# What a row's `standing` can be, apart from "" for any other row that is ranked.
BEST = "best"
LEFT_OUT = "left out"  # by its study, as it had other code, other settings or another start
NOT_COMPARABLE = "not comparable"  # it has another metric, other data or another loss


class RunRow(NamedTuple):
    """One run, or several that differ only in their seed or fold."""

    names: tuple[str, ...]
    state: str
    step: float
    total: int | None
    metric: str | None
    score: float | None
    spread: float | None  # the standard deviation over the runs
    scored: int  # how many of them have a score
    standing: str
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
    """A comparison of runs at one moment. With `mean_of_seeds`, the runs of a point share a row."""

    def __init__(self, runs: Sequence[SummarizedRun], mean_of_seeds: bool) -> None:
        self._ranking = ranking = Ranking(runs)
        self.metric, self.lower_is_better = common_goal(ranking.ranked)
        self.default_sort = "score" if self.lower_is_better else "-score"
        self.columns = ranking.differing_settings  # the settings that get a column
        self.has_seeds = bool({*AVERAGED_SETTINGS} & {*self.columns}) and len(ranking.points) < len(runs)
        self._best_run = ranking.best.best_run if ranking.best else None

        self._rows_by_rank: list[RunRow] = []
        for cohort in ranking.cohorts:
            points = cohort if mean_of_seeds else [single for point in cohort for single in point.each_run()]
            self._rows_by_rank += [self._make_row(point, cohort is ranking.ranked) for point in best_first(points)]
        positions = {run.name: position for position, run in enumerate(runs)}
        self.rows = sorted(self._rows_by_rank, key=lambda row: positions[row.names[0]])

    @property
    def comparable_rows(self) -> list[RunRow]:
        """The rows whose scores can be compared, from the best score to the worst, whatever their states."""
        rows = [row for row in self._rows_by_rank if self._is_comparable(row)]
        return _sort_rows(rows, "score", descending=not self.lower_is_better)

    def _is_comparable(self, row: RunRow) -> bool:
        return row.standing in ("", BEST) and row.score is not None and row.metric == self.metric

    def select(self, sort: str, terms: str) -> list[RunRow]:
        """The rows that match every term, such as `adam` or `lr_initial<0.1`.

        They are in order of the column `sort`, and descending if it begins with "-". `default_sort` is the ranking.
        """
        if sort == self.default_sort:
            rows = self._rows_by_rank
        elif sort.removeprefix("-") == "score":
            rows = [*reversed(self.comparable_rows), *(row for row in self.rows if not self._is_comparable(row))]
        else:
            rows = _sort_rows(self.rows, sort.removeprefix("-"), descending=sort.startswith("-"))
        terms = re.sub(r"\s*([<>!=]+)\s*", r"\1", terms)
        return [row for row in rows if all(self._matches(row, term) for term in terms.split())]

    def _matches(self, row: RunRow, term: str) -> bool:
        """Whether a row meets a condition on a column, or else contains the term as text."""
        cells = {row.metric: row.score} | row.cells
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

    def _make_row(self, point: RankedPoint[SummarizedRun], is_ranked: bool) -> RunRow:
        runs = point.runs
        first = runs[0]
        steering = first.steering
        distinct_values = (dict.fromkeys(run.summary.settings.get(name, "-") for run in runs) for name in self.columns)
        return RunRow(
            names=tuple(run.name for run in runs),
            state=point.state,
            step=min(finite_or_none(run.status.get("step")) or 0 for run in runs),
            total=first.summary.start.total,
            metric=point.metric,
            score=point.score if len(runs) > 1 else first.score,  # a failed run's is shown, though it counts nowhere
            spread=point.spread,
            scored=len(point.counted),
            standing=self._standing(point, is_ranked),
            steering=tuple(display.command(ack) for ack in steering if not _is_shown_as_setting(ack, first)),
            overridden=frozenset(_overridden_setting(ack) for ack in steering if ack.get("by") != "restart"),
            settings=tuple(zip(self.columns, map(", ".join, distinct_values), strict=True)),
        )

    def _standing(self, point: RankedPoint[SummarizedRun], is_ranked: bool) -> str:
        if self._ranking.is_left_out(point):
            return LEFT_OUT
        if self._best_run in point.runs:
            return BEST
        return "" if is_ranked or point.score is None else NOT_COMPARABLE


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
