"""Keeping a second trainer out of a run folder. `link.status.is_live` is the reading side."""

import fcntl
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from dtrain.errors import ConfigError
from dtrain.link.status import BEAT_SECONDS, LOCK, held_without_flock, holder_line

_PATIENCE = 1.0  # seconds: long enough to outlast a reader that is only looking


class Lock:
    """Holds a flock, which the system drops however the process ends.

    Some network file systems have none, or one for each host. So the file also names its holder, and is touched
    every few seconds.
    """

    def __init__(self, folder: Path) -> None:
        self._file = (folder / LOCK).open("a+b", buffering=0)
        os.register_at_fork(after_in_child=self._file.close)  # or a loader worker would keep the lock
        try:
            self._wait_for_others(folder)
            self._say(holder_line(self._file, holding=True))
        except BaseException:
            self._file.close()
            raise
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="dtrain-lock", daemon=True)
        self._heart.start()

    def _wait_for_others(self, folder: Path) -> None:
        """A holder on another host is waited for until it either shows life or has been silent for too long."""
        busy = ConfigError(f"Another process is training in {folder}. Stop it, or choose another model_dir.")
        deadline, flocked = time.monotonic() + _PATIENCE, False
        with suppress(OSError):  # the file system has no flock
            while not (flocked := self._flock()) and time.monotonic() < deadline:
                time.sleep(0.02)
            if not flocked:
                raise busy
        touched = (folder / LOCK).stat().st_mtime
        while held_without_flock(folder, flocked):
            if (folder / LOCK).stat().st_mtime != touched:
                raise busy
            time.sleep(0.1)

    def _flock(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _say(self, line: bytes) -> None:
        self._file.truncate(0)
        self._file.write(line)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._file.fileno())

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with suppress(OSError), self._file:
            self._say(holder_line(self._file, holding=False))
