"""How a trial has done, as its folder tells."""

import json
import math
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config.settings import INCIDENTAL
from dtrain.link.folders import status_of
from dtrain.link.messages import Message
from dtrain.link.status import write_status
from dtrain.storage.changes import RESTART
from dtrain.storage.run_dir import RunDir
from dtrain.summaries.run import UNATTENDED, SummarizedRun
from dtrain.utils.files import replace_file, writing

RUNG_SCORES = "rungs.json"
EARLY_STOPPING = "early stopping"  # the reason of a trial that has finished by a stop of its own


class Score(NamedTuple):
    """A trial's best validation up to some step. Without one, `metrics` is empty."""

    metrics: dict[str, float]
    metric: str = ""
    mode: str = "min"

    @classmethod
    def of(cls, status: dict[str, Any]) -> "Score":
        metrics = {name: float(value) for name, value in status.get("best", {}).items()}
        return cls(metrics, status.get("best_metric", ""), status.get("best_mode") or "min")

    @property
    def value(self) -> float | None:
        value = self.metrics.get(self.metric, math.nan)
        return value if math.isfinite(value) else None

    @property
    def cost(self) -> float:
        """Lower is better, and having no score is worst."""
        return math.inf if self.value is None else -self.value if self.mode == "max" else self.value


def _at_rungs(folder: Path) -> dict[str, Any]:
    return json.loads((folder / RUNG_SCORES).read_bytes()) if (folder / RUNG_SCORES).exists() else {}


def read(folder: Path, rung: float) -> Score | None:
    """The score after that share of the trial's steps, or at an earlier finish. None if it has not come so far."""
    if recorded := _at_rungs(folder).get(str(rung)):
        return Score(**recorded)
    return Score.of(status) if (status := status_of(folder))["state"] == "finished" else None


def is_steered(folder: Path) -> bool:
    """Whether it has finished with changes by hand, so that its score is not that of its settings."""
    if status_of(folder)["state"] != "finished":
        return False
    run = SummarizedRun.of_folder(folder)
    parent = run.summary.start.parent

    def began_with(change: Message) -> bool:
        """A fork has its parent's changes, and its own settings are recorded as changes too."""
        return bool(parent and (change["s"] < parent.step or (change["s"], change["by"]) == (parent.step, RESTART)))

    return any(change.get("key") not in INCIDENTAL and not began_with(change) for change in run.steering)


def stopped_itself(folder: Path, step: int) -> bool:
    """Whether its own hook or schedule has stopped it at this step, rather than a user or the study."""
    acks = SummarizedRun.of_folder(folder).summary.acks
    return any(ack["ok"] and (ack["a"], ack["s"]) == ("stop", step) and ack["by"] in UNATTENDED for ack in acks)


def record(folder: Path, rung: float, score: Score) -> None:
    with writing(folder):
        replace_file(folder / RUNG_SCORES, json.dumps(_at_rungs(folder) | {str(rung): score._asdict()}).encode())


def mark(folder: Path, state: str, reason: str, score: Score | None = None) -> None:
    """Give a trial that is not live its last word. Raises ConfigError if it is live."""
    with writing(folder):
        folder.mkdir(exist_ok=True)
        with closing(RunDir(folder, keep=1)) as run_dir:
            status = status_of(folder) | {"state": state, "reason": reason, "ts": round(time.time(), 3)}
            message = {"t": "state", "s": status.get("step", 0), "state": state, "reason": reason}
            if score:
                status |= {"best": score.metrics, "best_metric": score.metric, "best_mode": score.mode}
                message["score"] = score.value
            run_dir.append([message])
            write_status(folder, status)
