"""Finding run folders."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dtrain.link.status import STATUS, read_status

MAX_DEPTH = 3


def find_runs(root: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """`root` if it is a run, or else the runs at most `depth` folders below it, in order of name."""
    try:
        if (root / STATUS).is_file():
            yield root
        elif depth:
            with os.scandir(root) as entries:
                names = sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
            for name in names:
                yield from find_runs(root / name, depth - 1)
    except OSError:  # not ours to read, or deleted just now
        return


def status_of(folder: Path) -> dict[str, Any]:
    """Read a run's status. A damaged or vanished run has the state `unreadable`, where `read_status` raises."""
    try:
        return read_status(folder)
    except (OSError, ValueError, LookupError, TypeError):
        return {"state": "unreadable"}


def default_root() -> Path:
    """Where to look when the user names no folder: the default `work_dir` if it is here, or else here."""
    return Path("runs") if Path("runs").is_dir() else Path()
