"""MLflow. Its own variables, such as MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME, say where the run goes."""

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

MAX_VALUE = 6000  # characters of a parameter


class MlflowLogger(Logger):
    def open(self, record: str | None, start: Message) -> str:
        self._client = client = mlflow.MlflowClient()
        self._metrics: list[Metric] = []
        if record is None:
            experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "dtrain"))
            record = client.create_run(experiment.experiment_id, run_name=self.folder.name).info.run_id
        self._id = str(record)
        client.update_run(self._id, "RUNNING")
        settings = {_key(key): display.spell(value)[:MAX_VALUE] for key, value in start["settings"].items()}
        first = client.get_run(self._id).data.params  # a parameter cannot be changed, so a new value is a tag
        params = [Param(key, value) for key, value in settings.items() if key not in first]
        tags = [RunTag(f"changed.{key}", value) for key, value in settings.items() if first.get(key, value) != value]
        client.log_batch(self._id, params=params, tags=tags)
        return self._id

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._metrics += [Metric(_key(name), value, int(time.time() * 1000), step) for name, value in values.items()]

    def image(self, step: int, name: str, png: bytes) -> None:
        self._client.log_image(self._id, Image.open(io.BytesIO(png)), f"{_key(name)}/step-{step}.png")

    def flush(self) -> None:
        self._client.log_batch(self._id, self._metrics)
        self._metrics = []

    def close(self, state: str) -> None:
        if state == "abandoned":
            self._client.set_tag(self._id, state, "true")
        self._client.set_terminated(self._id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))


def _key(name: str) -> str:
    """In the characters that MLflow allows."""
    return "/".join(part.strip(".") or "_" for part in re.sub(r"[^\w. /-]", "_", name).split("/"))[:250]


LOGGER = MlflowLogger
