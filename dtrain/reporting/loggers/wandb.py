"""Weights & Biases. Its own variables, such as WANDB_MODE and WANDB_PROJECT, say where the run goes."""

import io
import os

import wandb
from PIL import Image

from dtrain.link.messages import Message
from dtrain.link.status import LIVE
from dtrain.reporting.loggers.base import Logger
from dtrain.reporting.loggers.processes import LOGGERS


class WandbLogger(Logger):
    def open(self, record: str | None, start: Message) -> str:
        # What it would gather by itself describes this process, and not the trainer.
        settings = wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True, disable_code=True)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "dtrain"),
            dir=self.folder / LOGGERS,
            id=record or os.urandom(8).hex(),
            resume="allow",
            name=self.folder.name,
            settings=settings,
        )
        self._run.config.update(start["settings"], allow_val_change=True)
        return str(self._run.id)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def image(self, step: int, name: str, png: bytes) -> None:
        self._run.log({name: wandb.Image(Image.open(io.BytesIO(png)))}, step=step)

    def flush(self) -> None:
        """wandb sends in its own time."""

    def close(self, state: str) -> None:
        if state == "abandoned":
            self._run.tags = (*(self._run.tags or ()), state)
        self._run.finish(exit_code=int(state in ("failed", *LIVE)))


LOGGER = WandbLogger
