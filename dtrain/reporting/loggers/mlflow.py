"""The MLflow logger. Variables such as MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME say where the run goes."""

import io
import os
import re
import time

import mlflow
from mlflow.entities import Metric, Param, RunTag
from PIL import Image

from dtrain.link import display
from dtrain.link.messages import Message
from dtrain.reporting.loggers.base import Logger

# MLflow's limits, in characters.
MAX_PARAM_LENGTH = 6000
MAX_KEY_LENGTH = 250


class MlflowLogger(Logger):
    """Logs to an MLflow run, with the settings as its parameters."""

    def open(self, record: str | None, start: Message) -> str:
        client = mlflow.MlflowClient()
        self._client = client
        self._metrics: list[Metric] = []
        if record is None:
            experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "dtrain"))
            record = client.create_run(experiment.experiment_id, run_name=self.folder.name).info.run_id
        self._run_id = str(record)
        client.update_run(self._run_id, "RUNNING")
        settings = {
            _sanitize_key(key): display.setting_in_full(value)[:MAX_PARAM_LENGTH]
            for key, value in start["settings"].items()
        }
        logged = client.get_run(self._run_id).data.params  # a parameter cannot be changed, so a new value is a tag
        params = [Param(key, value) for key, value in settings.items() if key not in logged]
        tags = [RunTag(f"changed.{key}", value) for key, value in settings.items() if logged.get(key, value) != value]
        client.log_batch(self._run_id, params=params, tags=tags)
        return self._run_id

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._metrics += [
            Metric(_sanitize_key(name), value, int(time.time() * 1000), step) for name, value in values.items()
        ]

    def image(self, step: int, name: str, png: bytes) -> None:
        self._client.log_image(self._run_id, Image.open(io.BytesIO(png)), f"{_sanitize_key(name)}/step-{step}.png")

    def flush(self) -> None:
        self._client.log_batch(self._run_id, self._metrics)
        self._metrics = []

    def close(self, state: str) -> None:
        if state == "abandoned":
            self._client.set_tag(self._run_id, state, "true")
        self._client.set_terminated(self._run_id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))


def _sanitize_key(name: str) -> str:
    """A name in the characters, and of the length, that MLflow allows."""
    parts = re.sub(r"[^\w. /-]", "_", name).split("/")
    return "/".join(part.strip(".") or "_" for part in parts)[:MAX_KEY_LENGTH]


LOGGER = MlflowLogger
