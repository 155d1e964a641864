"""The table of all runs: its rows and columns, their order, and which of them pass the filter."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from dtrain.config.settings import LENGTH_SETTINGS
from dtrain.link import display
from dtrain.link.messages import Message
from dtrain.summaries.filtering import Filter, natural_key
from dtrain.summaries.ranking import RankedPoint, Ranking, best_first, common_goal
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.summary import finite_or_none

# What a row's `standing` can be, apart from "" for any other row that is ranked.
BEST = "best"
LEFT_OUT = "left out"  # by its study, as it had other code, other settings or another start
NOT_COMPARABLE = "not comparable"  # it has another metric, other data or another loss, or its study has other code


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

    def __init__(self, ranking: Ranking[Any], mean_of_seeds: bool) -> None:
        self.ranking = ranking
        runs = ranking.runs
        self.metric, self.lower_is_better = common_goal(ranking.ranked)
        self.default_sort = "score" if self.lower_is_better else "-score"
        self.columns = ranking.differing_settings  # the settings that get a column
        self._runs = {run.name: run for run in runs}
        self._best_run = ranking.best.best_run if ranking.best else None

        self._rows_by_cohort: list[list[RunRow]] = []  # each in the order of its ranking
        for cohort in ranking.cohorts:
            points = cohort if mean_of_seeds else [single for point in cohort for single in point.singles]
            is_ranked = cohort is ranking.ranked
            self._rows_by_cohort.append([self._make_row(point, is_ranked) for point in best_first(points)])
        self._rows_by_rank = [row for rows in self._rows_by_cohort for row in rows]
        positions = {run.name: position for position, run in enumerate(runs)}
        self.rows = sorted(self._rows_by_rank, key=lambda row: positions[row.names[0]])

    def cohorts(self, first_name: str) -> list[list[RunRow]]:
        """The sets of rows that compare with each other, each best first. That of the named run comes first."""
        return sorted(self._rows_by_cohort, key=lambda rows: not any(first_name in row.names for row in rows))

    def lower_is_better_for(self, row: RunRow) -> bool:
        return self._runs[row.names[0]].summary.lower_is_better

    def _is_comparable(self, row: RunRow) -> bool:
        return row.standing in ("", BEST) and row.score is not None and row.metric == self.metric

    def select(self, sort: str, terms: str) -> list[RunRow]:
        """The rows that match every term, such as `adam` or `lr_initial<0.1`.

        They are in order of the column `sort`, and descending if it begins with "-". `default_sort` is the ranking.
        """
        if sort == self.default_sort:
            rows = self._rows_by_rank
        elif sort.removeprefix("-") == "score":
            worst_first = _sort_rows(filter(self._is_comparable, self.rows), "score", descending=self.lower_is_better)
            rows = [*worst_first, *(row for row in self.rows if not self._is_comparable(row))]
        else:
            rows = _sort_rows(self.rows, sort.removeprefix("-"), descending=sort.startswith("-"))
        if not terms.strip():
            return list(rows)
        wanted = Filter(terms)
        return [row for row in rows if self._passes(row, wanted)]

    def _passes(self, row: RunRow, wanted: Filter) -> bool:
        settings = self.ranking.settings[self._runs[row.names[0]]]
        words = [row.state, row.standing, *row.steering, *(value for _, value in row.settings)]
        return wanted.passes(row.names, words, settings | {row.metric or "score": row.score} | row.cells)

    def _make_row(self, point: RankedPoint[SummarizedRun], is_ranked: bool) -> RunRow:
        runs = point.runs
        first = runs[0]
        steering = first.steering
        settings = [self.ranking.settings[run] for run in runs]
        distinct_values = (
            dict.fromkeys(own[name] for own in settings if name in own) or [display.MISSING] for name in self.columns
        )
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
        if self.ranking.is_left_out(point):
            return LEFT_OUT
        if self._best_run in point.runs:
            return BEST
        return "" if is_ranked or point.score is None else NOT_COMPARABLE


def _is_shown_as_setting(ack: Message, run: SummarizedRun) -> bool:
    """Whether its setting's column says all about a change: a length given at a restart, or a fork's settings."""
    if ack.get("by") != "restart" and ack.get("id") != "fork_lr":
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
        (cell for cell in cells if cell[0] is not None), key=lambda cell: natural_key(cell[0]), reverse=descending
    )
    return [row for _, row in filled] + [row for value, row in cells if value is None]
