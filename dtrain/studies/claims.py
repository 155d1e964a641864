"""Claims on tasks, so that no two of the processes that share a study's folder do the same thing."""

import secrets
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from dtrain.link.status import HEARTBEAT_TIMEOUT_SECONDS, LOCK, is_live
from dtrain.storage.lock import Lock
from dtrain.summaries.study_index import CLAIMS_FOLDER, PROCESS_PREFIX


class Claims:
    """Acquires claims for this process. A claim holds while its process lives, and then can be acquired again.

    A claim is a file that only one process can create, and that names its owner's folder. The owner shows that it
    lives as a trainer does, by a lock on that folder.
    """

    def __init__(self, study_folder: Path) -> None:
        self._root = study_folder.absolute() / CLAIMS_FOLDER
        self._process_folder = self._root / f"{PROCESS_PREFIX}{secrets.token_hex(8)}"
        self._process_folder.mkdir(parents=True)
        self._lock = Lock(self._process_folder)
        # By the file system's clock, which all hosts share.
        self._start_time = (self._process_folder / LOCK).stat().st_mtime

    def acquire(self, task: str) -> bool:
        """Claim a task, and return whether that worked. It fails if a live process has claimed it, even this one."""
        for attempt in count():
            path = self._root / f"{task}.{attempt}"
            with suppress(FileExistsError), path.open("x") as claim:
                claim.write(self._process_folder.name)
                return True
            if self._is_valid(path):
                return False
        raise AssertionError

    def is_held(self, task: str) -> bool:
        """Whether a live process has claimed the task."""
        return any(map(self._is_valid, self._root.glob(f"{task}.[0-9]*")))

    def mark_failed(self, task: str) -> None:
        """Keep the processes that live now from retrying the task. One that starts later will retry it."""
        (self._root / f"{task}.failed").write_text(self._process_folder.name)

    def has_failed(self, task: str) -> bool:
        """Whether the task was marked as failed by a process whose life overlaps with this one's."""
        try:
            owner = self._root / (self._root / f"{task}.failed").read_text()
            return is_live(owner) or (owner / LOCK).stat().st_mtime > self._start_time
        except FileNotFoundError:
            return False

    def close(self) -> None:
        self._lock.release()

    def _is_valid(self, claim: Path) -> bool:
        if owner := claim.read_text():
            return is_live(self._root / owner)
        # An empty claim is still being written, unless it has been empty for too long.
        return time.time() - claim.stat().st_mtime < HEARTBEAT_TIMEOUT_SECONDS
