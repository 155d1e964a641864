"""A study's result: a row for each trial, the means over seeds, and the winner as an ini file."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtrain.config import ini
from dtrain.link import display
from dtrain.link.folders import status_of
from dtrain.link.status import STATUS
from dtrain.storage.run_dir import CONFIG
from dtrain.studies.catalog import Trial
from dtrain.studies.scores import Score, is_steered
from dtrain.summaries.best_trial import BEST, HEADER, best_trial, first_line
from dtrain.summaries.table import SEED, mean_and_spread
from dtrain.utils.files import refuse_foreign, replace_file, writing
from dtrain.utils.text_table import text_table

_STATES = ("finished", "steered", "pruned", "stopped", "running", "paused", "dead", "waiting", "failed")  # as they rank

Row = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Study:
    """What `dt.sweep` returns. Printed, it is the summary as a table.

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
        """The first row of `summary`, unless none has finished with a score for every seed."""
        return next((row for row in self.summary[:1] if row["state"] == "finished" and row["score"] is not None), None)

    def __repr__(self) -> str:
        keys, seeds = [key for key in self.swept if key != SEED], SEED in self.swept
        figures = ("score", "spread", "count") if seeds else ("score",)
        rows = (
            [*(display.setting(row[key]) for key in keys), row["state"], *(display.number(row[f]) for f in figures)]
            for row in self.summary
        )
        return text_table((*keys, "state", self.metric or "score", *figures[1:]), rows, left=len(keys) + 1)


def collect(state: str, points: Sequence[list[Trial]], swept: list[str], folder: Path) -> Study:
    ranked_trials, ranked_points, metric = [], [], ""
    for trials in points:
        seeds = [(*_read(trial), trial) for trial in trials]
        seeds.sort(key=lambda seed: _rank(seed[0]["state"], [seed[1]]))
        ranked_trials += [(_rank(row["state"], [score]), row) for row, score, _ in seeds]
        worst = max((row["state"] for row, _, _ in seeds), key=lambda state: _rank(state, []))
        scored = [score for row, score, _ in seeds if score.value is not None and row["state"] != "failed"]
        point = {key: value for key, value in trials[0].settings.items() if key != SEED}
        means = point | {"state": worst, **_means(scored), "run_dir": seeds[0][2].folder}
        if any(row["state"] == "finished" and score.value is None for row, score, _ in seeds):
            means |= {"score": None, "spread": None}  # a mean that has a NaN in it is none
        ranked_points.append((_rank(worst, scored if means["score"] is not None else []), means))
        metric = next((score.metric for score in scored), metric)
    table, summary = ([row for _, row in sorted(rows, key=lambda r: r[0])] for rows in (ranked_trials, ranked_points))
    return Study(state, table, summary, metric, swept, folder)


def _read(trial: Trial) -> tuple[Row, Score]:
    status = status_of(trial.folder) if (trial.folder / STATUS).exists() else {"state": "waiting"}
    score, state = Score.of(status), "steered" if is_steered(trial.folder) else status["state"]
    outcome = {"state": state, "score": score.value, "best": score.metrics, "step": status.get("step", 0)}
    return trial.settings | outcome | {"reason": status.get("reason", ""), "run_dir": trial.folder}, score


def _rank(state: str, scores: Sequence[Score]) -> tuple[int, float]:
    cost = statistics.fmean(score.cost for score in scores) if scores else float("inf")
    return (*_STATES, state).index(state), cost


def _means(scores: Sequence[Score]) -> Row:
    mean, spread = mean_and_spread([score.value for score in scores if score.value is not None])
    names = [name for score in scores[:1] for name in score.metrics if all(name in s.metrics for s in scores)]
    best = {name: sum(score.metrics[name] for score in scores) / len(scores) for name in names}
    return {"score": mean, "spread": spread, "count": len(scores), "best": best}


def refuse_foreign_best(folder: Path) -> None:
    refuse_foreign(folder / BEST, rb"\A" + HEADER.encode())


def write_best(study: Study) -> None:
    """The winning trial's own config.ini, so that `-c` on it repeats that trial. It names no host."""
    if best := study.best:
        refuse_foreign_best(study.folder)
        note = first_line(f"{study.metric} {display.number(best['score'])}", best["run_dir"])
        text = ini.without((best["run_dir"] / CONFIG).read_text("utf-8"), ("work_dir", "host", "port"))
        with writing(study.folder):
            replace_file(study.folder / BEST, (note + text).encode())
    elif best_trial(study.folder):  # it is the winner among other trials
        with writing(study.folder):
            (study.folder / BEST).unlink(missing_ok=True)
