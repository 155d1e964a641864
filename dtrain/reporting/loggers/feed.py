"""The process that feeds one logger from a run's journal. Arguments: the logger's name, and the run's folder."""

import base64
import importlib
import os
import select
import signal
import sys
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from dtrain.config.settings import INCIDENTAL
from dtrain.link.journal import Reader
from dtrain.link.messages import RESERVED, Message, is_change
from dtrain.reporting.loggers.base import Logger
from dtrain.reporting.loggers.processes import LOGGERS
from dtrain.storage import history
from dtrain.storage.changes import RESTART, USER
from dtrain.utils.files import replace_file

POLL_SECONDS = 2.0
NICENESS = 5

_KINDS = ("tb", "tm", "sys", "mon", "image")


class Sent(BaseModel):
    """What a logger has been given, kept from start to start."""

    record: str | None = None
    offset: int = 0  # in the journal
    steps: dict[str, int] = {}  # the last of each series


class Feed:
    """Owns a logger's place in the journal. The logger's record always holds the steps that led to where the run is.

    Steps that a resume takes again come out the same, so they are passed over. When the run goes back and takes
    another way, the record is abandoned, and a new one gets the history that is left.
    """

    def __init__(self, logger: Logger, path: Path) -> None:
        self._logger, self._path = logger, path
        self._sent = Sent.model_validate_json(path.read_bytes()) if path.exists() else Sent()
        self._start: Message = {}
        self._state, self._open = "running", False

    def catch_up(self) -> None:
        sent, logger = self._sent, self._logger
        new, end = self._read(sent.offset)
        if not new or not self._start:
            return
        if not self._open:
            sent.record, self._open = logger.open(sent.record, self._start), True
        latest = max(sent.steps.values(), default=0)
        if any(_takes_another_way(message) and message["s"] < latest for message in new):
            logger.close("abandoned")
            sent.record, sent.steps = logger.open(None, self._start), {}
            new, end = self._read(0)
        self._send(history.surviving_among(new, _KINDS))
        logger.flush()
        sent.offset = end
        replace_file(self._path, sent.model_dump_json().encode())

    def _read(self, offset: int) -> tuple[list[Message], int]:
        """The messages from an offset on, and where they end. Notes the run's latest start and state."""
        reader = Reader(self._logger.folder, offset)
        messages = list(reader.messages())
        for message in messages:
            self._start = message if message["t"] == "start" else self._start
            self._state = message["state"] if message["t"] == "state" else self._state
        return messages, reader.offset

    def _send(self, messages: Iterable[Message]) -> None:
        steps = self._sent.steps
        for message in messages:
            step: int = message["s"]
            if message["t"] == "image" and step > steps.get(series := f"image/{message['name']}", -1):
                self._logger.image(step, message["name"], base64.b64decode(message["png"]))
                steps[series] = step
            elif values := {name: float(v) for name, v in _scalars(message).items() if step > steps.get(name, -1)}:
                self._logger.scalars(step, values)
                steps |= dict.fromkeys(values, step)

    def close(self) -> None:
        if self._open:
            self._logger.close(self._state)


def _takes_another_way(message: Message) -> bool:
    if message["t"] == "ack" and message["ok"]:
        return message["a"] == "rollback" or (message["by"] in (USER, RESTART) and is_change(message))
    return message["t"] == "rewind" or (message["t"] == "start" and bool(message["changed"].keys() - {*INCIDENTAL}))


def _scalars(message: Message) -> dict[str, float]:
    kind = message["t"]
    if kind in ("tb", "tm"):
        phase = "train" if kind == "tb" else "valid"
        named = {f"{phase}/{name}": value for name, value in message.items() if name not in RESERVED - {"lr"}}
        return {"epoch": message["ep"]} | named
    if kind == "sys":
        return {f"system/{name}": message[name] for name in ("speed", "cpu", "memory", "gpu") if name in message}
    return dict(message["values"]) if kind == "mon" else {}


def main(name: str, folder: Path) -> None:
    os.nice(NICENESS)
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler sends them to all, and the trainer has more to say
        signal.signal(number, lambda *_: None)
    logger = importlib.import_module(f"dtrain.reporting.loggers.{name}").LOGGER(folder)
    with FileLock(folder / LOGGERS / f"{name}.lock"):  # that of a killed start may still be catching up
        feed, ending = Feed(logger, folder / LOGGERS / f"{name}.json"), False
        while not ending:
            ending = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
            feed.catch_up()
        feed.close()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
