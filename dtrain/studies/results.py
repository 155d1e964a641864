"""A study's result: a row for each trial, the means over seeds and folds, and the winner as an ini file."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dtrain.config import ini
from dtrain.config.paths import FilePath
from dtrain.errors import Error
from dtrain.link import display
from dtrain.link.status import STATUS
from dtrain.storage.run_dir import CONFIG
from dtrain.studies.catalog import Trial
from dtrain.studies.ensemble import App, Ensemble
from dtrain.studies.scores import Score
from dtrain.summaries import ranking
from dtrain.summaries.best_trial import BEST_INI, HEADER, best_trial, first_line
from dtrain.summaries.ranking import AVERAGED_SETTINGS, RankedPoint
from dtrain.summaries.run import WAITING, SummarizedRun
from dtrain.summaries.summary import TRAIN_LOSS
from dtrain.trainer import Which
from dtrain.utils.files import check_safe_to_overwrite, explain_write_errors, replace_file
from dtrain.utils.text_table import text_table

Row = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Study:
    """The result of `dt.sweep`. Printing it shows `summary` as a table.

    `table` has a dict for each trial, and `summary` one for each point, with means over its seeds and folds. Both come
    best first, and hold the `swept` settings, `state`, `score` (the value of `metric`), `best` (all metrics of the best
    validation) and `run_dir`. `table` adds `step` and `reason`, and `summary` adds `spread`, `count` and `run_dirs`.
    `best` is the first row of `summary`, or None if no point has finished with a score for every seed and fold.
    The study's own `state` is "finished", or "stopped" at the time limit. Its trials are in `folder`.

    In a study that has `evolved`, a row has the values that its member ended with, and the `schedule` that led there.
    """

    state: str
    table: list[Row]
    summary: list[Row]
    best: Row | None
    metric: str
    swept: list[str]
    folder: Path
    evolved: bool
    _app: App = field(compare=False)

    @property
    def reason(self) -> str:
        """Why the study stopped early, or "" if it has finished."""
        return "time_limit" if self.state == "stopped" else ""

    def predict(
        self,
        input: Any = None,
        output: FilePath | None = None,
        checkpoint: Which = "best",
        *,
        loss: bool = False,
        point: Row | None = None,
    ) -> Any:
        """Do what `Trainer.predict` does, with the mean of the outputs of a point's runs for all seeds and folds.

        `point` is a row of `summary`, by default the best.
        """
        return self._ensemble(point).predict(input, output, checkpoint, loss)

    def out_of_fold(self, checkpoint: Which = "best", *, loss: bool = False, point: Row | None = None) -> Any:
        """Each training sample's output from the runs that held it out, in the data's order and averaged over seeds.

        If the app makes its own folds, it is their validation samples, one fold after the other. With `loss`, the
        result is a named tuple of `output`, `target` and each sample's `loss`. `point` is as in `predict`.
        """
        return self._ensemble(point).out_of_fold(checkpoint, loss)

    def _ensemble(self, point: Row | None) -> Ensemble:
        point = point or self.best
        if not point:
            raise Error("No point has finished with a score, so none is the best. Give a row of summary as point.")
        return Ensemble(self._app, point.get("run_dirs") or [point["run_dir"]])

    def __repr__(self) -> str:
        keys = [key for key in self.swept if key not in AVERAGED_SETTINGS]
        mean_columns = ("spread", "count") if keys != self.swept else ()
        rows = []
        for row in self.summary:
            if self.evolved and row["state"] == "pruned":  # they are several times as many as the population
                continue
            settings = [display.setting(row[key]) for key in keys]
            numbers = [display.number(row[column]) for column in ("score", *mean_columns)]
            rows.append([*settings, row["state"], *numbers])
        return text_table((*keys, "state", self.metric or "score", *mean_columns), rows, left=len(keys) + 1)


class _TrialRun(SummarizedRun):
    """A trial, as its folder has it now."""

    trial: Trial

    @classmethod
    def read(cls, trial: Trial) -> "_TrialRun":
        run = cls.from_folder(trial.folder)
        if not (trial.folder / STATUS).exists():
            run.status = {"state": WAITING}
        run.trial = trial
        return run


def collect(
    state: str, trials_by_point: Sequence[list[Trial]], swept: list[str], folder: Path, evolved: bool, app: App
) -> Study:
    """Read the trials' folders, and rank the trials and the points."""
    points = [RankedPoint(list(map(_TrialRun.read, trials)), in_study=True) for trials in trials_by_point]
    singles = [single for point in points for single in point.singles]
    table = [_trial_row(single, evolved) for single in ranking.best_first(singles)]
    summary = [_point_row(point, evolved) for point in ranking.best_first(points)]
    best = summary[0] if ranking.winner(points) else None
    metric, _ = ranking.common_goal(point for point in points if point.metric != TRAIN_LOSS)
    return Study(state, table, summary, best, metric or "", swept, folder, evolved, app)


def _trial_row(single: RankedPoint[_TrialRun], evolved: bool) -> Row:
    (run,) = single.runs
    score = Score.from_status(run.status)
    return _settings_columns(run.trial, evolved) | {
        "state": single.state,
        "score": run.score if run.state == WAITING else score.value,
        "best": score.metrics,
        "step": run.status.get("step", 0),
        "reason": run.status.get("reason", ""),
        "run_dir": run.trial.folder,
    }


def _point_row(point: RankedPoint[_TrialRun], evolved: bool) -> Row:
    trial = point.best_run.trial
    settings = {key: value for key, value in _settings_columns(trial, evolved).items() if key not in AVERAGED_SETTINGS}
    is_validated = point.metric != TRAIN_LOSS
    counted = point.counted if is_validated else []
    return settings | {
        "state": point.state,
        "score": point.score if is_validated else None,
        "spread": point.spread if is_validated else None,
        "count": len(counted),
        "best": _mean_metrics([Score.from_status(run.status).metrics for run in counted]),
        "run_dir": trial.folder,
        "run_dirs": [run.trial.folder for run in point.runs],
    }


def _settings_columns(trial: Trial, evolved: bool) -> Row:
    if not evolved:
        return trial.settings
    return trial.settings | {"schedule": trial.descent.schedule if trial.descent else trial.record.settings["schedule"]}


def _mean_metrics(metrics_by_run: Sequence[dict[str, float]]) -> dict[str, float]:
    """The mean of each metric that every run has."""
    names = next(iter(metrics_by_run), {})
    shared = [name for name in names if all(name in metrics for metrics in metrics_by_run)]
    return {name: statistics.mean(metrics[name] for metrics in metrics_by_run) for name in shared}


def check_best_file_is_ours(folder: Path) -> None:
    """Raise if the winner's ini file would overwrite a file that no study wrote."""
    check_safe_to_overwrite(folder / BEST_INI, rb"\A" + HEADER.encode())


def write_best_file(study: Study, trials_by_point: Sequence[list[Trial]]) -> None:
    """Write the settings that repeat the winning trial, for `-c`. They name no host."""
    if best := study.best:
        check_best_file_is_ours(study.folder)
        header = first_line(f"{study.metric} {display.number(best['score'])}", best["run_dir"])
        trial = next(trial for trials in trials_by_point for trial in trials if trial.folder == best["run_dir"])
        text = ini.remove_settings(_config_that_repeats(trial), ("work_dir", "host", "port"))
        with explain_write_errors(study.folder):
            replace_file(study.folder / BEST_INI, (header + text).encode())
    elif best_trial(study.folder):  # the file is stale: it names the winner among other trials
        with explain_write_errors(study.folder):
            (study.folder / BEST_INI).unlink(missing_ok=True)


def _config_that_repeats(trial: Trial) -> str:
    """A trial's config.ini. A descendant's has the whole schedule, and is made to start as its first ancestor did."""
    text = (trial.folder / CONFIG).read_text("utf-8")
    if not trial.descent:
        return text
    start = {key: trial.descent.founder.record.settings[key] for key in ("fork_from", "fork_at")}
    return ini.remove_settings(text, start).replace("[args]\n", ini.write({"args": start}), 1)
