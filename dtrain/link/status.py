"""A run's state as other processes see it: status.json, and the lock that its trainer holds."""

import fcntl
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from dtrain.files import replace_file

STATUS = "status.json"
LOCK = ".lock"


def write_status(folder: Path, status: dict[str, Any]) -> None:
    replace_file(folder / STATUS, to_json(status, inf_nan_mode="strings"))


def is_live(folder: Path) -> bool:
    """Whether a trainer holds the run. The system drops the lock however the process ends."""
    try:
        with (folder / LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_status(folder: Path) -> dict[str, Any]:
    """status.json, with the state `dead` for a run whose trainer vanished without a last word."""
    live = is_live(folder)  # first, because a trainer writes its last status before it lets go
    status: dict[str, Any] = from_json((folder / STATUS).read_bytes())
    if status["state"] in ("running", "paused") and not live and not is_live(folder):
        status["state"] = "dead"
    return status
