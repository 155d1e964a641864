"""The table of all runs: its rows and columns, their order, and which of them pass the filter."""

import operator
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from dtrain.config.settings import INCIDENTAL, LENGTHS
from dtrain.config.sources import DEFAULT
from dtrain.link import display
from dtrain.link.messages import Message
from dtrain.summaries.run import SummarizedRun
from dtrain.summaries.summary import TRAIN_LOSS, finite

SEED = "random_seed"
UNSHOWN = ("model_dir", "work_dir", "port", "dashboard", "gpu0")  # they say nothing in a comparison
WITHIN_A_GROUP = {SEED, *INCIDENTAL} - {"name", "tag", "data_dir"}  # seeds of one point may differ in these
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
    overridden: frozenset[str]  # the settings that they made untrue, which a restart's own are not
    settings: tuple[tuple[str, str], ...]  # those in which runs differ

    @property
    def label(self) -> str:
        return self.names[0] + (f" +{len(self.names) - 1}" if len(self.names) > 1 else "")

    @property
    def cells(self) -> dict[str, Any]:
        """By column."""
        own = {"run": self.names[0], "state": self.state, "step": self.step, "score": self.score}
        return dict(self.settings) | own | {"steered": ", ".join(self.steering) or None}


class RunTable:
    """Owns the comparison of all runs at one moment."""

    def __init__(self, runs: Sequence[SummarizedRun], mean_of_seeds: bool) -> None:
        self.metric, self.lower_is_better = _goal(runs)
        self.columns = _differing(runs)  # the settings among them
        seeds: dict[object, list[SummarizedRun]] = {}
        for run in runs:
            others = [run.summary.settings.get(name) for name in self.columns if name not in WITHIN_A_GROUP]
            steering = [(ack["s"], display.command(ack)) for ack in run.steering]
            seeds.setdefault((*others, *steering) if SEED in run.summary.settings else run, []).append(run)
        self.has_seeds = SEED in self.columns and len(seeds) < len(runs)
        groups = list(seeds.values()) if mean_of_seeds and self.has_seeds else [[run] for run in runs]
        self.rows = [self._row(group) for group in groups]
        self.ranked = _sorted(filter(self.competes, self.rows), "score", descending=not self.lower_is_better)
        self.default_sort = "score" if self.lower_is_better else "-score"

    def competes(self, row: RunRow) -> bool:
        """Whether it has a score that can be compared with the others."""
        return row.score is not None and row.metric == self.metric

    def listed(self, sort: str, terms: str) -> list[RunRow]:
        """The rows that pass every term, such as `adam` or `lr_initial<0.1`."""
        terms = re.sub(r"\s*([<>!=]+)\s*", r"\1", terms)
        rows = [row for row in self.rows if all(self._passes(row, term) for term in terms.split())]
        rows = _sorted(rows, column := sort.removeprefix("-"), sort.startswith("-"))
        return sorted(rows, key=lambda row: column == "score" and not self.competes(row))

    def _passes(self, row: RunRow, term: str) -> bool:
        cells = {self.metric: row.score} | row.cells
        if (condition := CONDITION.fullmatch(term)) and condition[1] in cells:
            name, comparison, wanted = condition.groups()
            have, want = _order(cells[name]), _order(wanted)
            return COMPARISONS[comparison](have, want) if have[0] == want[0] else comparison == "!="
        words = [*row.names, row.state, *row.steering, *(value for _, value in row.settings)]
        return any(term.lower() in word.lower() for word in words)

    def _row(self, runs: Sequence[SummarizedRun]) -> RunRow:
        first, steering = runs[0], runs[0].steering
        counted = [run for run in runs if run.state != "failed" or len(runs) == 1]
        by_seed = {run.summary.settings.get(SEED): score for run in counted if (score := run.score) is not None}
        scores = list(by_seed.values())
        score, spread = mean_and_spread(scores)
        values = ({run.summary.settings.get(name, "-"): None for run in runs} for name in self.columns)
        return RunRow(
            names=tuple(run.name for run in runs),
            state=min(runs, key=lambda run: (not run.live, run.state == "finished")).state,
            step=min(finite(run.status.get("step")) or 0 for run in runs),
            total=first.summary.start.total,
            metric=first.summary.metric,
            score=score,
            spread=spread,
            scored=len(scores),
            steering=tuple(display.command(ack) for ack in steering if not _is_plain_setting(ack, first)),
            overridden=frozenset(_overridden(ack) for ack in steering if ack.get("by") != "restart"),
            settings=tuple(zip(self.columns, map(", ".join, values), strict=True)),
        )


def ranking(runs: Sequence[R]) -> list[R]:
    """Those with a comparable score, the best first."""
    metric, lower_is_better = _goal(runs)
    scores = {run: score for run in runs if run.summary.metric == metric and (score := run.score) is not None}
    return sorted(scores, key=scores.__getitem__, reverse=not lower_is_better)


def mean_and_spread(scores: Sequence[float]) -> tuple[float | None, float | None]:
    """The spread is the sample's standard deviation, which takes two scores."""
    return statistics.fmean(scores) if scores else None, statistics.stdev(scores) if len(scores) > 1 else None


def _goal(runs: Sequence[SummarizedRun]) -> tuple[str | None, bool]:
    """The metric that most runs are scored by, one of validation if any has that, and whether lower is better."""
    goals = Counter((run.summary.metric, run.summary.lower_is_better) for run in runs if run.score is not None)
    return max(goals, key=lambda goal: (goal[0] != TRAIN_LOSS, goals[goal]), default=(None, False))


def _differing(runs: Sequence[SummarizedRun]) -> list[str]:
    """A run from before dtrain had a setting counts as having its default."""
    summaries = [run.summary for run in runs if run.summary.settings]
    defaults = {k: v for s in summaries for k, v in s.settings.items() if s.start.origins.get(k) == DEFAULT}
    settings = [defaults | summary.settings for summary in summaries]
    differing = {name for values in settings for name, _ in values.items() ^ settings[0].items()}
    names = dict.fromkeys(name for summary in summaries for name in summary.settings)
    return [name for name in names if name in differing and name not in UNSHOWN]


def _is_plain_setting(ack: Message, run: SummarizedRun) -> bool:
    """A length that a start gave, and what a fork was made with, need no more than their settings' columns."""
    parent = run.summary.start.parent
    return ack.get("by") == "restart" and (ack.get("key") in LENGTHS or bool(parent and ack["s"] == parent.step))


def _overridden(ack: Message) -> str:
    return "lr_initial" if ack["a"] in ("scale", "reset") or ack.get("key") == "lr" else str(ack.get("key"))


def _sorted(rows: Iterable[RunRow], column: str, descending: bool) -> list[RunRow]:
    """Rows with nothing in the column come last, either way."""
    cells = [(row.cells.get(column), row) for row in rows]
    filled = sorted(
        (cell for cell in cells if cell[0] is not None), key=lambda cell: _order(cell[0]), reverse=descending
    )
    return [row for _, row in filled] + [row for value, row in cells if value is None]


def _order(value: Any) -> tuple[bool, Any]:
    """Numbers by size, then words, in which trial9 comes before trial10."""
    if (number := finite(value)) is not None:
        return False, number
    return True, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(value).lower())
