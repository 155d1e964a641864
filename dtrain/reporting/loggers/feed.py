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

from dtrain.config.settings import OPERATIONAL_SETTINGS
from dtrain.link.journal import Reader, read
from dtrain.link.messages import RESERVED, Message, is_change
from dtrain.reporting.loggers.base import Logger
from dtrain.reporting.loggers.processes import LOGGERS
from dtrain.storage import history
from dtrain.storage.changes import RESTART, USER
from dtrain.utils.files import replace_file

POLL_SECONDS = 2.0
NICENESS = 5

_LOGGED_KINDS = ("tb", "tm", "sys", "mon", "image")


class Cursor(BaseModel):
    """How much of the journal a logger has been given. It is kept in a file from start to start."""

    record: str | None = None  # the id that the logger's `open` returned
    offset: int = 0  # in the journal
    steps: dict[str, int] = {}  # the last step that was sent of each series


class Feed:
    """Sends a journal's new messages to a logger, so that its record holds the steps that led to where the run is.

    Steps that a resume takes again come out the same, so they are skipped. When the run goes back and continues
    differently, the record is abandoned, and a new one gets the history that is left.
    """

    def __init__(self, logger: Logger, cursor_path: Path) -> None:
        self._logger = logger
        self._cursor_path = cursor_path
        self._cursor = Cursor.model_validate_json(cursor_path.read_bytes()) if cursor_path.exists() else Cursor()
        self._latest_start: Message = {}
        self._run_state = "running"
        self._is_open = False
        if self._cursor.offset:  # an earlier process has passed the run's start
            for message in read(logger.folder, ("start", "state")):
                self._note(message)

    def catch_up(self) -> None:
        """Send all that the journal has beyond the cursor, and save the cursor."""
        cursor = self._cursor
        logger = self._logger
        messages, end_offset = self._read(cursor.offset)
        if not messages or not self._latest_start:
            return
        if not self._is_open:
            cursor.record = logger.open(cursor.record, self._latest_start)
            self._is_open = True
            self._save_cursor()  # or each attempt that fails would begin another record
        last_sent_step = max(cursor.steps.values(), default=0)
        if any(_alters_history(message) and message["s"] < last_sent_step for message in messages):
            logger.close("abandoned")
            cursor.record = logger.open(None, self._latest_start)
            cursor.steps = {}
            cursor.offset = 0
            self._save_cursor()
            messages, end_offset = self._read(0)
        self._send(history.filter_surviving(messages, _LOGGED_KINDS))
        logger.flush()
        cursor.offset = end_offset
        self._save_cursor()

    def _save_cursor(self) -> None:
        replace_file(self._cursor_path, self._cursor.model_dump_json().encode())

    def _read(self, offset: int) -> tuple[list[Message], int]:
        """The messages from an offset on, and where they end. Notes the run's latest start and state."""
        reader = Reader(self._logger.folder, offset)
        messages = list(reader.messages())
        for message in messages:
            self._note(message)
        return messages, reader.offset

    def _note(self, message: Message) -> None:
        if message["t"] == "start":
            self._latest_start = message
        elif message["t"] == "state":
            self._run_state = message["state"]

    def _send(self, messages: Iterable[Message]) -> None:
        """Log each value whose step is beyond the last that was sent of its series."""
        last_steps = self._cursor.steps
        for message in messages:
            step: int = message["s"]
            if message["t"] == "image":
                series = f"image/{message['name']}"
                if step > last_steps.get(series, -1):
                    self._logger.image(step, message["name"], base64.b64decode(message["png"]))
                    last_steps[series] = step
                continue
            values = {
                name: float(value) for name, value in _scalars(message).items() if step > last_steps.get(name, -1)
            }
            if values:
                self._logger.scalars(step, values)
                last_steps |= dict.fromkeys(values, step)

    def close(self) -> None:
        if self._is_open:
            self._logger.close(self._run_state)


def _alters_history(message: Message) -> bool:
    """Whether the steps after a message may differ from what they were the first time."""
    if message["t"] == "ack" and message["ok"]:
        return message["a"] == "rollback" or (message["by"] in (USER, RESTART) and is_change(message))
    if message["t"] == "start":
        return any(key not in OPERATIONAL_SETTINGS for key in message["changed"])
    return message["t"] == "rewind"


def _scalars(message: Message) -> dict[str, float]:
    """The numbers in a message, by the names of their series."""
    kind = message["t"]
    if kind in ("tb", "tm"):
        phase = "train" if kind == "tb" else "valid"
        named = {f"{phase}/{name}": value for name, value in message.items() if name not in RESERVED - {"lr"}}
        return {"epoch": message["ep"]} | named
    if kind == "sys":
        return {f"system/{name}": message[name] for name in ("speed", "cpu", "memory", "gpu") if name in message}
    return dict(message["values"]) if kind == "mon" else {}


def main(name: str, folder: Path) -> None:
    """Feed a logger until the trainer writes to this process's stdin, or closes it by dying."""
    os.nice(NICENESS)
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler sends them to all, and the trainer has more to say
        signal.signal(number, lambda *_: None)
    logger = importlib.import_module(f"dtrain.reporting.loggers.{name}").LOGGER(folder)
    with FileLock(folder / LOGGERS / f"{name}.lock"):  # the process of a killed start may still be catching up
        feed = Feed(logger, folder / LOGGERS / f"{name}.json")
        ending = False
        while not ending:
            ending = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
            feed.catch_up()
        feed.close()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
