"""The lease that lets one writer at a time add manifests to a remote folder.

A manifest's name is its writer's *term* and a number, and a later term sorts after an earlier one. A new writer claims
a term with an empty manifest, and only then reads the files. A writer lists the manifests after each one that it adds,
and deletes nothing unless its own is the last. So one that wakes up after its lease has passed to another can only add
what no one reads. This needs no clock and no conditional write, only listings that show what has been written.
"""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dtrain import log
from dtrain.errors import ConfigError, Error, WriteError
from dtrain.remote.manifest import MANIFESTS, OBJECTS, Manifest, read_newest
from dtrain.remote.store import Store, StoreError

RENEW_SECONDS = 10.0  # between two manifests, at most
WATCH_SECONDS = 1.0  # between two looks at another writer's lease


class LeaseLost(WriteError):
    """Another writer has taken the folder over, or it has been deleted."""


class Lease:
    """The right to write a remote folder, taken on construction. Raises ConfigError if another writer is alive.

    `is_gone` may know from a manifest that its holder has ended. `first` gives the manifest of a folder that has none.
    """

    def __init__(self, store: Store, is_gone: Callable[[Manifest], bool], first: Callable[[], Manifest]) -> None:
        self._store = store
        self._lock = threading.RLock()
        self._released = threading.Event()
        self.lost: LeaseLost | None = None
        self._wait_for_holder(is_gone)

        numbers = [int(number) for name in store.names(MANIFESTS) if (number := name.partition("-")[0]).isdecimal()]
        self.term = f"{max(numbers, default=0) + 1:06d}-{secrets.token_hex(4)}"
        self._written = 0
        self._last_name = self._name(0)  # of the last manifest that is known to have arrived
        store.write(f"{MANIFESTS}/{self._last_name}", b"")
        self.manifest = read_newest(store) or first()
        self._renewed_at = time.monotonic()
        try:
            self.commit(holder=socket.gethostname())
        except LeaseLost:
            raise self._busy("has just started") from None
        threading.Thread(target=self._keep_renewing, name="dtrain-lease", daemon=True).start()

    def _wait_for_holder(self, is_gone: Callable[[Manifest], bool]) -> None:
        """Watch a holder until it renews its lease, gives it back or lets it run out."""
        seen = read_newest(self._store)
        if not seen or not seen.lease_left or is_gone(seen):
            return
        deadline = time.monotonic() + seen.lease_left
        message = "%s was last written by %s. Waiting up to %.0f s to see whether that has ended."
        log.std.info(message, self._store.url, seen.holder, seen.lease_left)
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, WATCH_SECONDS))
            now = read_newest(self._store)
            if not now or not now.holder:
                return
            if now.written_at != seen.written_at:
                raise self._busy(f"on {now.holder} is training")

    def _busy(self, doing: str) -> ConfigError:
        return ConfigError(f"Another process {doing} in {self._store.url}. Stop it, or choose another model_dir.")

    def _name(self, number: int) -> str:
        return f"{self.term}-{number:09d}.json"

    def commit(self, **changes: Any) -> None:
        """Add a manifest with these changes. Once this returns, every later writer starts from it or a newer one."""
        with self._lock:
            if self.lost:
                raise self.lost
            if self._released.is_set() and "files" in changes:
                raise LeaseLost(f"{self._store.url} has been closed.")
            manifest = self.manifest.model_copy(update={**changes, "written_at": time.time()})
            self._written += 1
            name = self._name(self._written)
            self._store.write(f"{MANIFESTS}/{name}", manifest.model_dump_json(exclude_defaults=True).encode())
            names = [other for other in self._store.names(MANIFESTS) if other[0].isdecimal()]
            if self._last_name not in names or names[-1] != name:
                raise self._give_up(name)
            self.manifest = manifest
            self._last_name = name
            self._renewed_at = time.monotonic()
            with suppress(StoreError):  # the next commit tries again
                self._store.delete(f"{MANIFESTS}/{older}" for older in names[:-1])

    def _give_up(self, last_written: str) -> LeaseLost:
        self.lost = LeaseLost(
            f"Another process has taken over {self._store.url}, or it has been deleted. This one stops, and sends"
            " nothing more."
        )
        with suppress(StoreError):
            self._store.delete([f"{MANIFESTS}/{last_written}"])
        return self.lost

    def own_and_earlier_keys(self) -> set[str]:
        """List the objects of this and earlier terms. Only these are ever this writer's to delete."""
        return {f"{OBJECTS}/{name}" for name in self._store.names(OBJECTS) if name[: len(self.term)] <= self.term}

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS / 4) and not self.lost:
            with self._lock, suppress(Error):  # whoever sends the files reports it
                if time.monotonic() - self._renewed_at > RENEW_SECONDS and not self._released.is_set():
                    self.commit()

    def release(self, tell_store: bool = True) -> None:
        """Stop renewing. Unless the store is told, the next writer has to wait until the lease runs out."""
        self._released.set()
        if tell_store:
            with suppress(Error):
                self.commit(holder="")


def new_key(term: str) -> str:
    """A key for an object. No key is used twice, so a delete that arrives late cannot hit a newer object."""
    return f"{OBJECTS}/{term}-{secrets.token_hex(8)}"
