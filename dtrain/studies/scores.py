"""Reading and writing a trial's scores and final state in its folder."""

import json
import math
import shutil
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.errors import ConfigError
from dtrain.link.folders import status_of
from dtrain.link.status import write_status
from dtrain.storage.checkpoints import CHECKPOINTS
from dtrain.storage.run_dir import RunDir
from dtrain.storage.top_level_files import TOP_LEVEL
from dtrain.storage.tree import FROZEN
from dtrain.summaries.run import AUTOMATIC_SENDERS, SummarizedRun
from dtrain.utils.files import explain_write_errors, replace_file

RUNG_SCORES_FILE = "rungs.json"
EARLY_STOPPING = "early stopping"  # the reason in the status of a trial that has finished by stopping itself


class Score(NamedTuple):
    """The validation that a trial is judged by at some step. Without a validation, `metrics` is empty."""

    metrics: dict[str, float]
    metric: str = ""  # the one that trials are ranked by
    mode: str = "min"

    @classmethod
    def from_status(cls, status: dict[str, Any]) -> "Score":
        metrics = {name: float(value) for name, value in status.get("best", {}).items()}
        return cls(metrics, status.get("best_metric", ""), status.get("best_mode") or "min")

    @property
    def value(self) -> float | None:
        """The value of `metric`, or None if that is missing or not finite."""
        value = self.metrics.get(self.metric, math.nan)
        return value if math.isfinite(value) else None

    @property
    def cost(self) -> float:
        """The value with its sign chosen so that lower is better. Having no value is worst."""
        if self.value is None:
            return math.inf
        return -self.value if self.mode == "max" else self.value


def read_score(folder: Path, rung: float) -> Score | None:
    """Read a trial's score at a rung, or its final one if it finished earlier. None if it has not come so far."""
    if recorded := _read_rung_scores(folder).get(str(rung)):
        return Score(**recorded)
    status = status_of(folder)
    return Score.from_status(status) if status["state"] == "finished" else None


def write_score(folder: Path, rung: float, score: Score) -> None:
    with explain_write_errors(folder):
        rung_scores = _read_rung_scores(folder) | {str(rung): score._asdict()}
        replace_file(folder / RUNG_SCORES_FILE, json.dumps(rung_scores).encode())


def _read_rung_scores(folder: Path) -> dict[str, Any]:
    path = folder / RUNG_SCORES_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def has_stopped_itself(folder: Path, step: int) -> bool:
    """Whether a trial's own hook or schedule has stopped it at `step`, rather than a user or the study."""
    acks = SummarizedRun.from_folder(folder).summary.acks
    return any(ack["ok"] and (ack["a"], ack["s"]) == ("stop", step) and ack["by"] in AUTOMATIC_SENDERS for ack in acks)


def write_final_state(folder: Path, state: str, reason: str, score: Score | None = None) -> None:
    """Record how a trial has ended, in its journal and its status. Raises ConfigError if the trial is live."""
    with explain_write_errors(folder):
        folder.mkdir(exist_ok=True)
        with closing(RunDir(folder, keep=1)) as run_dir:
            status = status_of(folder) | {"state": state, "reason": reason, "ts": round(time.time(), 3)}
            message = {"t": "state", "s": status.get("step", 0), "state": state, "reason": reason}
            if score:
                status |= {"best": score.metrics, "best_metric": score.metric, "best_mode": score.mode}
                message["score"] = score.value
            run_dir.append([message])
            write_status(folder, status)


def discard_checkpoints(folder: Path) -> bool:
    """Delete a trial's checkpoints, and keep its settings and its history. Returns False if the trial is live."""
    checkpoints = folder / CHECKPOINTS
    heavy = [*checkpoints.glob("step-*"), *checkpoints.glob(FROZEN)]
    if not heavy:
        return True
    with suppress(ConfigError), closing(RunDir(folder, keep=1)) as run_dir, explain_write_errors(folder):
        run_dir.append([{"t": "save", "s": status_of(folder).get("step", 0), "checkpoints": [], "kept": []}])
        for name in TOP_LEVEL:
            (folder / name).unlink(missing_ok=True)
        for path in heavy:
            shutil.rmtree(path, ignore_errors=True)
        return True
    return False
