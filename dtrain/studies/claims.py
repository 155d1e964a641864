"""Who does what, among the processes that share a study's folder."""

import secrets
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from dtrain.link.status import LOCK, SILENT_SECONDS, is_live
from dtrain.storage.lock import Lock

CLAIMS = ".claims"


class Claims:
    """Owns this process's claims. One holds while its process lives, and then the task can be claimed again.

    A process shows that it lives as a trainer does, by a lock. A claim is a file that only one can create.
    """

    def __init__(self, study: Path) -> None:
        self._root = study.absolute() / CLAIMS
        self._own = self._root / f"process-{secrets.token_hex(8)}"
        self._own.mkdir(parents=True)
        self._lock = Lock(self._own)
        self._began = (self._own / LOCK).stat().st_mtime  # by the file system's clock, which all hosts share

    def take(self, task: str) -> bool:
        """Whether the task is this process's from now on. It is not if a live one has claimed it, even this one."""
        for attempt in count():
            path = self._root / f"{task}.{attempt}"
            with suppress(FileExistsError), path.open("x") as claim:
                claim.write(self._own.name)
                return True
            if self._holds(path):
                return False
        raise AssertionError

    def held(self, task: str) -> bool:
        return any(map(self._holds, self._root.glob(f"{task}.[0-9]*")))

    def _holds(self, claim: Path) -> bool:
        """One that is still empty is being written, unless it has been so for too long."""
        owner = claim.read_text()
        return is_live(self._root / owner) if owner else time.time() - claim.stat().st_mtime < SILENT_SECONDS

    def give_up(self, task: str) -> None:
        """No process that lives now is to try the task again. A later one will."""
        (self._root / f"{task}.failed").write_text(self._own.name)

    def given_up(self, task: str) -> bool:
        try:
            owner = self._root / (self._root / f"{task}.failed").read_text()
            return is_live(owner) or (owner / LOCK).stat().st_mtime > self._began
        except FileNotFoundError:
            return False

    def close(self) -> None:
        self._lock.release()
