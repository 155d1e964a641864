"""A study's result: a row for each trial, the means over seeds, and the winner as an ini file."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config import ini
from dtrain.link import display
from dtrain.link.folders import status_of
from dtrain.link.status import STATUS
from dtrain.storage.run_dir import CONFIG
from dtrain.studies.catalog import Trial
from dtrain.studies.scores import Score, is_steered
from dtrain.summaries.best_trial import BEST_INI, HEADER, best_trial, first_line
from dtrain.summaries.table import SEED, mean_and_spread
from dtrain.utils.files import check_safe_to_overwrite, explain_write_errors, replace_file
from dtrain.utils.text_table import text_table

_STATES_BY_RANK = ("finished", "steered", "pruned", "stopped", "running", "paused", "dead", "waiting", "failed")

Row = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Study:
    """The result of `dt.sweep`. Printing it shows `summary` as a table.

    `table` has a dict for each trial, and `summary` one for each point, with means over its seeds. Both come best
    first, and hold the `swept` settings, `state`, `score` (the value of `metric`), `best` (all metrics of the best
    validation) and `run_dir`. `table` adds `step` and `reason`, and `summary` adds `spread` and `count`.
    The study's own `state` is "finished", or "stopped" at the time limit. Its trials are in `folder`.
    """

    state: str
    table: list[Row]
    summary: list[Row]
    metric: str
    swept: list[str]
    folder: Path

    @property
    def reason(self) -> str:
        """Why the study stopped early, or "" if it has finished."""
        return "time_limit" if self.state == "stopped" else ""

    @property
    def best(self) -> Row | None:
        """The first row of `summary`, or None if no point has finished with a score for every seed."""
        if not self.summary:
            return None
        first = self.summary[0]
        return first if first["state"] == "finished" and first["score"] is not None else None

    def __repr__(self) -> str:
        keys = [key for key in self.swept if key != SEED]
        seed_columns = ("spread", "count") if SEED in self.swept else ()
        rows = []
        for row in self.summary:
            settings = [display.setting(row[key]) for key in keys]
            numbers = [display.number(row[column]) for column in ("score", *seed_columns)]
            rows.append([*settings, row["state"], *numbers])
        return text_table((*keys, "state", self.metric or "score", *seed_columns), rows, left=len(keys) + 1)


class _TrialResult(NamedTuple):
    trial: Trial
    state: str
    score: Score
    row: Row  # for `Study.table`

    @property
    def sort_key(self) -> tuple[int, float]:
        return _sort_key(self.state, [self.score])

    @property
    def counts_in_mean(self) -> bool:
        return self.score.value is not None and self.state != "failed"


class _PointResult(NamedTuple):
    sort_key: tuple[int, float]
    row: Row  # for `Study.summary`


def collect(state: str, trials_by_point: Sequence[list[Trial]], swept: list[str], folder: Path) -> Study:
    """Read the trials' folders, and rank the trials and the points."""
    trial_results: list[_TrialResult] = []
    point_results: list[_PointResult] = []
    metric = ""
    for trials in trials_by_point:
        seed_results = sorted(map(_read_trial, trials), key=attrgetter("sort_key"))
        trial_results += seed_results
        point = {key: value for key, value in trials[0].settings.items() if key != SEED}
        point_results.append(_summarize_point(point, seed_results))
        metric = next((result.score.metric for result in seed_results if result.counts_in_mean), metric)
    table = [result.row for result in sorted(trial_results, key=attrgetter("sort_key"))]
    summary = [result.row for result in sorted(point_results, key=attrgetter("sort_key"))]
    return Study(state, table, summary, metric, swept, folder)


def _read_trial(trial: Trial) -> _TrialResult:
    status = status_of(trial.folder) if (trial.folder / STATUS).exists() else {"state": "waiting"}
    score = Score.from_status(status)
    state = "steered" if is_steered(trial.folder) else status["state"]
    row = trial.settings | {
        "state": state,
        "score": score.value,
        "best": score.metrics,
        "step": status.get("step", 0),
        "reason": status.get("reason", ""),
        "run_dir": trial.folder,
    }
    return _TrialResult(trial, state, score, row)


def _summarize_point(point: Row, seed_results: Sequence[_TrialResult]) -> _PointResult:
    """Average a point's trials, which come best first. The point has the state of the worst."""
    worst_state = max((result.state for result in seed_results), key=_state_rank)
    scores = [result.score for result in seed_results if result.counts_in_mean]
    row = point | {"state": worst_state, **_mean_columns(scores), "run_dir": seed_results[0].trial.folder}
    if any(result.state == "finished" and result.score.value is None for result in seed_results):
        row |= {"score": None, "spread": None}  # a mean over a NaN has no value
    ranked_scores = scores if row["score"] is not None else []
    return _PointResult(_sort_key(worst_state, ranked_scores), row)


def _state_rank(state: str) -> int:
    """Lower is better, and an unknown state comes last."""
    return _STATES_BY_RANK.index(state) if state in _STATES_BY_RANK else len(_STATES_BY_RANK)


def _sort_key(state: str, scores: Sequence[Score]) -> tuple[int, float]:
    mean_cost = statistics.fmean(score.cost for score in scores) if scores else math.inf
    return _state_rank(state), mean_cost


def _mean_columns(scores: Sequence[Score]) -> Row:
    """The columns of a summary row that average over seeds. `best` has the metrics that every seed has."""
    mean, spread = mean_and_spread([score.value for score in scores if score.value is not None])
    mean_metrics = {}
    if scores:
        for name in scores[0].metrics:
            if all(name in score.metrics for score in scores):
                mean_metrics[name] = sum(score.metrics[name] for score in scores) / len(scores)
    return {"score": mean, "spread": spread, "count": len(scores), "best": mean_metrics}


def check_best_file_is_ours(folder: Path) -> None:
    """Raise if the winner's ini file would overwrite a file that no study wrote."""
    check_safe_to_overwrite(folder / BEST_INI, rb"\A" + HEADER.encode())


def write_best_file(study: Study) -> None:
    """Copy the winning trial's config.ini, so that `-c` on the copy repeats that trial. The copy names no host."""
    if best := study.best:
        check_best_file_is_ours(study.folder)
        header = first_line(f"{study.metric} {display.number(best['score'])}", best["run_dir"])
        text = ini.remove_settings((best["run_dir"] / CONFIG).read_text("utf-8"), ("work_dir", "host", "port"))
        with explain_write_errors(study.folder):
            replace_file(study.folder / BEST_INI, (header + text).encode())
    elif best_trial(study.folder):  # the file is stale: it names the winner among other trials
        with explain_write_errors(study.folder):
            (study.folder / BEST_INI).unlink(missing_ok=True)
