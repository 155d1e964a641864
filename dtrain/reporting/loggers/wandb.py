"""The Weights & Biases logger. Variables such as WANDB_MODE and WANDB_PROJECT say where the run goes."""

import io
import os

import wandb
from PIL import Image

from dtrain.link.messages import Message
from dtrain.link.status import LIVE
from dtrain.reporting.loggers.base import Logger
from dtrain.reporting.loggers.processes import LOGGERS


class WandbLogger(Logger):
    """Logs to a wandb run, with the settings as its config."""

    def open(self, record: str | None, start: Message) -> str:
        # What wandb would gather by itself describes this process, and not the trainer.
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
        """Do nothing, since wandb uploads in the background."""

    def close(self, state: str) -> None:
        if state == "abandoned":
            self._run.tags = (*(self._run.tags or ()), state)
        crashed = state in ("failed", *LIVE)  # a run that is still live at its end was killed
        self._run.finish(exit_code=int(crashed))


LOGGER = WandbLogger
