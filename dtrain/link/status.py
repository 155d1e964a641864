"""A run's state as other processes see it: status.json, and the lock that its trainer holds."""

import fcntl
import os
from pathlib import Path
from typing import Any

from pydantic_core import from_json

STATUS = "status.json"
LOCK = ".lock"


def replace_file(path: Path, content: bytes, mode: int = 0o666, sync: bool = False) -> None:
    """Readers see the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.part")
    draft.unlink(missing_ok=True)
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)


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
