"""A run's state as other processes see it: status.json, and the lock that its trainer holds."""

import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json, to_json

from dtrain.utils.files import replace_file

_LOCK_PREFIX = b'{"dtrain":'  # how the content of dtrain's lock files begins

STATUS = "status.json"
LOCK = ".lock"
_LEASE = ".remote-lease"  # in a working copy. Its time says until when another machine holds the run
LIVE = ("running", "paused")  # the states in which a trainer holds the run
HEARTBEAT_SECONDS = 2.0  # between two touches of the lock by its holder
HEARTBEAT_TIMEOUT_SECONDS = 15.0  # without a touch, after which a holder counts as gone where flock cannot tell


def encode_status(status: dict[str, Any]) -> bytes:
    return to_json(status, inf_nan_mode="strings")


def write_status(folder: Path, status: dict[str, Any]) -> None:
    replace_file(folder / STATUS, encode_status(status))


def read_status(folder: Path) -> dict[str, Any]:
    """Read status.json. A run whose trainer vanished without writing a final status has the state `dead`.

    That of a trainer that has been suspended, as by Ctrl-Z, gains the field `suspended`.
    """
    live = is_live(folder)  # first, because a trainer writes its last status before it releases the lock
    status: dict[str, Any] = from_json((folder / STATUS).read_bytes())
    if status["state"] in LIVE and not live and not is_live(folder):
        status["state"] = "dead"
    elif status["state"] in LIVE and _is_holder_suspended(folder):
        status["suspended"] = True
    return status


def shown_state(status: dict[str, Any]) -> str:
    """The word for a run's state."""
    return "suspended" if status.get("suspended") else str(status["state"])


def _is_holder_suspended(folder: Path) -> bool:
    """Whether the lock's holder is a stopped process on this machine. Only one that has missed a heartbeat can be."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if time.time() - (folder / LOCK).stat().st_mtime > 1.5 * HEARTBEAT_SECONDS:
            host, pid, _ = from_json((folder / LOCK).read_bytes())["dtrain"]
            return host == socket.gethostname() and _is_stopped(pid)
    return False


def _is_stopped(pid: int) -> bool:
    import psutil  # only now, so that the `dtrain` program starts quickly

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def is_live(folder: Path) -> bool:
    """Whether a trainer holds the run, here or, for a run in object storage, on another machine."""
    with suppress(OSError):
        if (folder / _LEASE).stat().st_mtime > time.time():
            return True
    return is_locked(folder)


def note_lease(folder: Path, seconds: float) -> None:
    """Have a working copy count as live for so long, since its run is being trained elsewhere."""
    until = time.time() + seconds if seconds else 0
    (folder / _LEASE).touch()
    os.utime(folder / _LEASE, (until, until))


def is_locked(folder: Path) -> bool:
    """Whether a process holds the folder's lock."""
    try:
        with (folder / LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError) or held_without_flock(folder, flock_works=False)
    return held_without_flock(folder, flock_works=True)


def lock_file_content(lock: BinaryIO, holding: bool) -> bytes:
    """The lock file's content. With its inode in it, a copy of a live run is not taken for live."""
    holder = [socket.gethostname(), os.getpid(), os.fstat(lock.fileno()).st_ino] if holding else None
    return to_json({"dtrain": holder})


def is_our_lock(folder: Path) -> bool:
    """Whether the folder has a lock file that dtrain wrote, as opposed to another program's."""
    with suppress(OSError), (folder / LOCK).open("rb") as lock:
        return lock.read(len(_LOCK_PREFIX)) == _LOCK_PREFIX
    return False


def held_without_flock(folder: Path, flock_works: bool) -> bool:
    """Whether the holder that the lock names is alive, where a flock cannot tell."""
    try:
        with (folder / LOCK).open("rb") as lock:
            host, pid, inode = from_json(lock.read(1000))["dtrain"]
            stat = os.fstat(lock.fileno())
        if host == socket.gethostname():
            if flock_works:
                return False
            with suppress(PermissionError):  # it is another user's
                os.kill(pid, 0)  # raises if the process is gone
    except (OSError, ValueError, LookupError, TypeError):
        return False
    return inode == stat.st_ino and time.time() - stat.st_mtime < HEARTBEAT_TIMEOUT_SECONDS
