"""The lock that keeps a second trainer out of a run folder. `link.status.is_live` is the reading side."""

import fcntl
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from dtrain.config.paths import address_of
from dtrain.errors import ConfigError
from dtrain.link.status import HEARTBEAT_SECONDS, LOCK, held_without_flock, lock_file_content

_FLOCK_TIMEOUT_SECONDS = 1.0  # long enough to outlast a reader that only tests the lock
_FLOCK_POLL_SECONDS = 0.02
_HEARTBEAT_POLL_SECONDS = 0.1


class Lock:
    """An exclusive lock on a folder, taken on construction. Raises ConfigError if another process holds it.

    It is a flock, which the system drops however the process ends. Some network file systems have none, or one for
    each host. So the file also names its holder, and a heartbeat touches it every few seconds.
    """

    def __init__(self, folder: Path) -> None:
        self._file = (folder / LOCK).open("a+b", buffering=0)
        os.register_at_fork(after_in_child=self._file.close)  # or a loader worker would keep the lock
        try:
            self._acquire(folder)
            self._write_holder(lock_file_content(self._file, holding=True))
        except BaseException:
            self._file.close()
            raise
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat, name="dtrain-lock", daemon=True)
        self._heartbeat_thread.start()

    def _acquire(self, folder: Path) -> None:
        """Take the flock. Then wait for any holder on another host, until it shows a heartbeat or times out."""
        busy = ConfigError(
            f"Another process is training in {address_of(folder)}. Stop it, or choose another model_dir."
        )
        deadline = time.monotonic() + _FLOCK_TIMEOUT_SECONDS
        flocked = False
        with suppress(OSError):  # the file system has no flock
            flocked = self._try_flock()
            while not flocked and time.monotonic() < deadline:
                time.sleep(_FLOCK_POLL_SECONDS)
                flocked = self._try_flock()
            if not flocked:
                raise busy
        last_heartbeat = (folder / LOCK).stat().st_mtime
        while held_without_flock(folder, flocked):
            if (folder / LOCK).stat().st_mtime != last_heartbeat:
                raise busy
            time.sleep(_HEARTBEAT_POLL_SECONDS)

    def _try_flock(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _write_holder(self, line: bytes) -> None:
        self._file.truncate(0)
        self._file.write(line)

    def _run_heartbeat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._file.fileno())

    def release(self) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        with suppress(OSError), self._file:
            self._write_holder(lock_file_content(self._file, holding=False))
