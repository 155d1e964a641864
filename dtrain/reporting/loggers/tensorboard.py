"""TensorBoard's event files, under tensorboard/ in the run's folder."""

import io
import time
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from dtrain.link.messages import Message
from dtrain.reporting.loggers.base import Logger


class TensorBoardLogger(Logger):
    """Writes TensorBoard events. A new record hides the earlier ones, which stay in the same folder."""

    def open(self, record: str | None, start: Message) -> str:
        self._writer = EventFileWriter(str(self.folder / "tensorboard"), max_queue_size=1000)
        if record is None:  # this hides all that earlier files hold
            self._add_event(0, session_log=SessionLog(status=SessionLog.START))
        return "tensorboard"

    def _add_event(self, step: int, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        entries = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._add_event(step, summary=Summary(value=entries))

    def image(self, step: int, name: str, png: bytes) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(width=width, height=height, encoded_image_string=png)
        self._add_event(step, summary=Summary(value=[Summary.Value(tag=name, image=image)]))

    def flush(self) -> None:
        self._writer.flush()

    def close(self, state: str) -> None:
        self._writer.close()


LOGGER = TensorBoardLogger
