"""TensorBoard event files, fed from the run's messages."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from dtrain import extras
from dtrain.link.messages import RESERVED, Message


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        self._make = extras.require("torch.utils.tensorboard", "tensorboard = true", "tensorboard").SummaryWriter
        self._folder = folder
        self._writer: Any = None

    def listen(self, kind: str, message: Message) -> None:
        step = message["s"]
        if kind in ("start", "rewind") or (kind == "ack" and message["a"] == "rollback" and message["ok"]):
            self.close()
            self._writer = self._make(self._folder, purge_step=step + 1, flush_secs=10)  # hides the abandoned steps
        elif kind == "image":
            from PIL import Image

            pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(message["png"]))).convert("RGB"))
            self._writer.add_image(message["name"], pixels, step, dataformats="HWC")
        for tag, value in _scalars(kind, message).items():
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _scalars(kind: str, message: Message) -> dict[str, float]:
    if kind in ("tb", "tm"):
        phase = "train" if kind == "tb" else "valid"
        return {f"{phase}/{name}": value for name, value in message.items() if name not in RESERVED - {"lr"}}
    if kind == "sys":
        return {f"system/{name}": message[name] for name in ("speed", "cpu", "memory", "gpu") if name in message}
    return dict(message["values"]) if kind == "mon" else {}
