"""Sending a working copy to the store, in the background.

A *round* takes the files as they are at one moment. It sends what the store lacks, then commits the manifest, and last
deletes what that no longer names. Only one round is under way at a time, and the next takes the files as they are by
then. So what is replaced or pruned meanwhile is never sent, and no queue can grow.
"""

import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dtrain import log
from dtrain.errors import Error, WriteError
from dtrain.link.status import note_lease
from dtrain.remote.lease import Lease
from dtrain.remote.manifest import INLINE_BYTES, Entry, Manifest, stored_parts
from dtrain.remote.parcels import Parcels
from dtrain.remote.uploads import Abandoned, HeldFile, Uploader
from dtrain.remote.working_copy import PRIVATE, Ledger, WorkingCopy, is_unchanged
from dtrain.utils.files import explain_write_errors

ROUND_SECONDS = 5.0  # between two rounds, unless something is urgent
PATIENCE_SECONDS = 600.0  # for which `flush` waits out an outage
PAUSE_SECONDS = 1.0  # between two rounds, at least
_POLL_SECONDS = 0.05


@dataclass
class Plan:
    """A folder's owner's instructions for one round."""

    checkpoint: str = ""  # the name of the latest one
    unfetched: Collection[str] = ()  # the manifest's files that still belong to the folder, although they are not here
    optional: list[list[str]] = field(default_factory=list)  # groups of files that can wait, the most useful first


Planner = Callable[[Collection[str], Manifest], Plan]  # given the names of the files here, and the last manifest


@dataclass
class _Round:
    """The folder at one moment."""

    entries: dict[str, Entry] = field(default_factory=dict)  # of the files that this process need not send
    held: dict[str, HeldFile] = field(default_factory=dict)  # the others
    awaited: dict[str, str] = field(default_factory=dict)  # the parcel of each file that another process is to send
    checkpoint: str = ""
    postponed_bytes: int = 0  # of the optional files that are left for later rounds
    taken_at: float = field(default_factory=time.monotonic)

    def unsent_bytes(self, names: Collection[str]) -> int:
        held = [self.held[name].size for name in names if name in self.held]
        awaited = [self.entries[name].size for name in names if name in self.awaited]
        return sum(size for size in held if size > INLINE_BYTES) + sum(awaited)

    def postpone(self, names: Collection[str]) -> None:
        self.postponed_bytes += self.unsent_bytes(names)
        for name in names:
            for files in (self.entries, self.held, self.awaited):
                files.pop(name, None)


class Mirror:
    """Holds a remote folder's lease, and keeps it like the working copy. The caller holds that copy's lock.

    On construction the copy becomes what the store has, unless it is ahead of that. One thread calls the methods, at
    moments when the files fit together.
    """

    def __init__(self, copy: WorkingCopy, planner: Planner = lambda names, manifest: Plan()) -> None:
        self.copy = copy
        self.parcels = Parcels()
        self._is_self_contained = True  # false if some parcels have files on other disks
        self._planner = planner
        self._staging = copy.folder / PRIVATE / "sending"
        self._abandon = threading.Event()
        self._thread = threading.Thread()
        self._round = self._sent_round = _Round()  # the latest, and the latest that was committed
        self._ended_at = -ROUND_SECONDS  # of the latest round
        self._error: Exception | None = None  # of the latest round
        self._has_given_up = False
        self._lease = Lease(copy.store, self._has_ended_here, self._first_manifest)
        try:
            self._check_out()
            keys = self._lease.own_and_earlier_keys()  # with what killed writers have left, for a round to delete
        except BaseException:
            self._lease.release()
            raise
        self._uploader = Uploader(copy.store, self.term, self._lease.manifest.files, self._abandon)
        self._uploader.keys |= keys

    @property
    def term(self) -> str:
        return self._lease.term

    @property
    def checkpoint(self) -> str:
        """The name of the latest checkpoint that is whole in the store."""
        return self._lease.manifest.checkpoint

    def _has_ended_here(self, manifest: Manifest) -> bool:
        return manifest.holder == socket.gethostname() and self.copy.was_source_of(manifest)

    def _first_manifest(self) -> Manifest:
        return self.copy.layout.without_manifest(self.copy.store) or Manifest()

    def _check_out(self) -> None:
        """Make the copy the source of the remote folder."""
        copy = self.copy
        manifest = self._lease.manifest

        def is_needed(name: str) -> bool:
            return not copy.layout.is_lazy(name)

        with copy.updating():
            try:
                if copy.is_ahead_of(manifest):
                    copy.download(manifest, copy.missing(manifest, is_needed))
                else:
                    copy.match(manifest, is_needed)
                    self._lease.commit(source=secrets.token_hex(8), revision=0)
            except FileNotFoundError as error:
                raise Error(f"{copy.url} has lost an object ({error}). Restore it from a copy.") from None
            with explain_write_errors(copy.folder):
                note_lease(copy.folder, 0)
            self._write_ledger()

    def _write_ledger(self, is_all_sent: bool = False) -> None:
        ledger = Ledger(
            manifest=self._lease.manifest,
            is_source=True,
            is_self_contained=self._is_self_contained,
            is_all_sent=is_all_sent,
        )
        with explain_write_errors(self.copy.folder):
            self.copy.write_ledger(ledger)

    def spans_disks(self) -> None:
        """Note that parcels have files on other disks. What is unsent here is then of no use to a later writer."""
        self._is_self_contained = False
        self._write_ledger()

    def find_parcels(self) -> dict[Path, str]:
        """The parcel of each folder that is one. The others are forgotten."""
        return self.parcels.find(self.copy.layout.parcel_folders(self.copy.folder)) if self.parcels.entries else {}

    def check_lease(self) -> None:
        """Raise if another writer has been seen to have taken the folder."""
        if self._lease.lost:
            raise self._lease.lost

    # Rounds.

    def offer(self, urgent: bool = False) -> None:
        """Start a round, if none is under way and one is due."""
        self.check_lease()
        if self._thread.is_alive():
            return
        is_pressing = urgent or self._error or self._round.postponed_bytes
        if time.monotonic() - self._ended_at >= (PAUSE_SECONDS if is_pressing else ROUND_SECONDS):
            self._start_round()

    def _start_round(self) -> None:
        if not self.copy.exists:
            raise WriteError(f"{self.copy.folder} has been deleted. Start again to resume from {self.copy.url}.")
        with explain_write_errors(self.copy.folder):
            self._round = self._take_round()
        self._thread = threading.Thread(target=self._run_round, args=(self._round,), name="dtrain-mirror", daemon=True)
        self._thread.start()

    def _take_round(self) -> _Round:
        """Hold the files that have changed. Of the optional groups one is taken, if no checkpoint is to be sent."""
        manifest = self._lease.manifest
        taken = _Round()
        for folder, parcel in self.find_parcels().items():
            for file, entry in self.parcels.entries[parcel].items():
                name = (folder / file).relative_to(self.copy.folder).as_posix()
                taken.entries[name] = entry
                if parcel not in self.parcels.arrived:
                    taken.awaited[name] = parcel
        self._hold_files(taken, manifest)

        plan = self._planner({*taken.entries, *taken.held}, manifest)
        taken.checkpoint = plan.checkpoint
        taken.entries |= {name: manifest.files[name] for name in plan.unfetched}
        unsent_groups = [group for group in plan.optional if taken.unsent_bytes(group)]
        if plan.checkpoint == manifest.checkpoint:
            del unsent_groups[:1]
        for group in unsent_groups:
            taken.postpone(group)
        return taken

    def _hold_files(self, taken: _Round, manifest: Manifest) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        for number, (name, item) in enumerate(self.copy.scan()):
            if name in taken.entries:
                continue
            with suppress(FileNotFoundError):  # a logger or a hook has just removed it
                if name in manifest.files and is_unchanged(item, manifest.files[name]):
                    taken.entries[name] = manifest.files[name]
                elif item.is_symlink():
                    taken.entries[name] = Entry(link=os.readlink(item))  # noqa: PTH115
                else:
                    path = self._staging / str(number)
                    os.link(item, path)
                    stat = path.stat()
                    taken.held[name] = HeldFile(path, stat.st_size, stat.st_mtime_ns)

    def _run_round(self, taken: _Round) -> None:
        try:
            self._send(taken)
            self._error = None
        except Abandoned:
            self._error = None
        except Exception as error:
            self._error = error
            if not self._lease.lost:
                self.copy.store.warn(str(error))
        finally:
            self.parcels.wanted = frozenset()
            shutil.rmtree(self._staging, ignore_errors=True)
            self._ended_at = time.monotonic()

    def _send(self, taken: _Round) -> None:
        before = self._lease.manifest
        self._uploader.keys |= {part.key for part in stored_parts(taken.entries)}
        self.parcels.wanted = frozenset(taken.awaited.values())
        files = taken.entries | self._uploader.send(taken.held, before.files)
        self.parcels.wait_for_wanted(self._abandon)
        if files != before.files or self._error:  # after an error, it is not known which manifest the store has
            self._lease.commit(files=files, checkpoint=taken.checkpoint, revision=before.revision + 1)
            self._write_ledger()
        self._sent_round = taken
        self._uploader.delete_all_but({part.key for part in stored_parts(files)} | self.parcels.keys())

    def lag(self) -> dict[str, Any]:
        """How far the store is behind the working copy."""
        latest = self._round
        on_its_way = 0 if latest is self._sent_round else latest.unsent_bytes([*latest.held, *latest.awaited])
        return {
            "url": self.copy.url,
            "checkpoint": self.checkpoint or None,
            "seconds_behind": round(time.monotonic() - self._sent_round.taken_at, 1),
            "unsent_bytes": latest.postponed_bytes + on_its_way,
            "error": str(self._error or self.copy.store.trouble) or None,
        }

    # The end.

    def flushing(self) -> Iterator[None]:
        """Send all that is here, the latest checkpoint first, and yield now and then while that takes.

        Raises WriteError if the store stays out of reach.
        """
        self._has_given_up = True  # unless this comes to its end
        try:
            yield from self._run_last_rounds()
        except KeyboardInterrupt:
            log.std.warning("Not all was sent to %s. %s", self.copy.url, self._describe_unsent())
            raise
        self._has_given_up = False

    def _run_last_rounds(self) -> Iterator[None]:
        self._abandon.set()
        yield from self._wait_for_round()
        self._abandon.clear()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            self._start_round()
            yield from self._wait_for_round()
            self.check_lease()
            if not self._error and not self._round.postponed_bytes:
                return
            if not self._error:
                deadline = time.monotonic() + PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                raise WriteError(f"{self._error} {self._describe_unsent()}")
            else:
                time.sleep(PAUSE_SECONDS)

    def _wait_for_round(self) -> Iterator[None]:
        announce_at = time.monotonic() + ROUND_SECONDS
        while self._thread.is_alive():
            yield
            self._thread.join(_POLL_SECONDS)
            if time.monotonic() > announce_at and (size := self.lag()["unsent_bytes"]):
                log.std.info("Sending the last %.1f MB to %s.", size / 1e6, self.copy.url)
                announce_at += PATIENCE_SECONDS

    def _describe_unsent(self) -> str:
        return (
            f"Its latest checkpoint is {self.checkpoint or 'none'}, and the rest is only in"
            f" {self.copy.folder}. Start again on this machine to send it."
        )

    def flush(self) -> None:
        for _ in self.flushing():
            pass

    def send_rest(self) -> None:
        """Flush for the last time, unless that has failed before, or needs other processes that may be gone."""
        if not (self._has_given_up or self._lease.lost or self.parcels.orders().open):
            self.flush()
            self._write_ledger(is_all_sent=True)

    def release(self) -> None:
        """Stop sending, and give the lease back."""
        self._abandon.set()
        self._lease.release(tell_store=not self._has_given_up)
