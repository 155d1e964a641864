"""Files that other processes send for a folder's writer, as a sharded run's ranks do with their shards.

A *parcel* is one local folder to which several processes have added files, perhaps each on its own disk. They tell the
writer what the entries will be, and send the objects once it asks for them.
"""

import os
import secrets
import shutil
import threading
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from dtrain.errors import Error
from dtrain.remote.lease import new_key
from dtrain.remote.manifest import Entry, Part, digest_of, stored_parts
from dtrain.remote.store import Store, StoreError, in_parallel
from dtrain.remote.uploads import Abandoned, HeldFile, part_ranges
from dtrain.remote.working_copy import PRIVATE

LABEL = f"{PRIVATE}-parcel"  # the file that names a folder's parcel, wherever that folder is moved
_WAIT_SECONDS = 0.02


class Orders(NamedTuple):
    """The writer's requests to the other processes."""

    wanted: frozenset[str]  # the parcels to send now
    open: frozenset[str]  # those that it may still ask for


class Receipt(NamedTuple):
    """Another process's report to the writer."""

    sent: frozenset[str]
    error: str


class Parcels:
    """The writer's list of parcels. Its sending thread calls `wait_for_wanted`, and its own thread the rest."""

    def __init__(self) -> None:
        self.entries: dict[str, dict[str, Entry]] = {}  # by parcel, and by the file's name in it
        self.wanted: frozenset[str] = frozenset()
        self.arrived: frozenset[str] = frozenset()
        self.error = ""  # why the wanted ones do not come

    def add(self, folder: Path, name: str, entries: dict[str, Entry]) -> None:
        (folder / LABEL).write_text(name)
        self.entries = self.entries | {name: entries}

    def find(self, folders: Iterable[Path]) -> dict[Path, str]:
        """The parcel of each folder that is one. Any other parcel has been deleted, and is forgotten."""
        labelled = {folder: (folder / LABEL).read_text() for folder in folders if (folder / LABEL).exists()}
        found = {folder: name for folder, name in labelled.items() if name in self.entries}
        self.entries = {name: self.entries[name] for name in found.values()}
        return found

    def keys(self) -> set[str]:
        return {part.key for entries in self.entries.values() for part in stored_parts(entries)}

    def orders(self) -> Orders:
        return Orders(self.wanted, self.wanted.union(self.entries) - self.arrived)

    def take_receipts(self, receipts: Collection[Receipt]) -> None:
        self.arrived |= frozenset.intersection(*(receipt.sent for receipt in receipts))
        self.error = next((receipt.error for receipt in receipts if receipt.error), "")

    def wait_for_wanted(self, abandon: threading.Event) -> None:
        while self.wanted - self.arrived:
            if self.error:
                raise StoreError(self.error)
            if abandon.wait(_WAIT_SECONDS):
                raise Abandoned


class Outbox:
    """Keeps one process's files of each parcel, and sends them in the background when the writer asks."""

    def __init__(self, folder: Path, url: str, term: str) -> None:
        self._folder = folder
        self._store = Store(url)
        self._term = term
        self._unsent: dict[str, dict[Part, tuple[HeldFile, int]]] = {}  # by parcel: each part's file and offset
        self._orders = Orders(frozenset(), frozenset())
        self._thread = threading.Thread()
        self._error = ""
        shutil.rmtree(folder, ignore_errors=True)

    def add(self, parcel: str, paths: Iterable[Path], move: bool) -> dict[str, Entry]:
        """Keep files for a parcel, and return the entries that they will have, by name. `move` leaves none behind."""
        (self._folder / parcel).mkdir(parents=True)
        entries = {}
        unsent = {}
        for path in paths:
            stat = path.stat()
            file = HeldFile(self._folder / parcel / path.name, stat.st_size, stat.st_mtime_ns)
            os.link(path, file.path)
            if move:
                path.unlink()
            entries[path.name] = entry = Entry(mtime_ns=file.mtime_ns)
            for offset, size in part_ranges(0, file.size):
                entry.parts.append(Part(size=size, digest=digest_of(file.read(offset, size)), key=new_key(self._term)))
                unsent[entry.parts[-1]] = file, offset
        self._unsent[parcel] = unsent
        return entries

    def receipt(self) -> Receipt:
        """Which parcels are sent, and any failure since the last receipt."""
        error = self._error
        self._error = ""
        return Receipt(frozenset(parcel for parcel, parts in self._unsent.items() if not parts), error)

    def follow(self, orders: Orders) -> None:
        """Start to send the wanted parcels, and delete those that will never be."""
        self._orders = orders
        for parcel in self._unsent.keys() - orders.open:
            del self._unsent[parcel]
            shutil.rmtree(self._folder / parcel, ignore_errors=True)
        pieces = [(parcel, part) for parcel in orders.wanted for part in list(self._unsent.get(parcel, ()))]
        if pieces and not self._thread.is_alive():
            self._thread = threading.Thread(target=self._send, args=(pieces,), name="dtrain-outbox", daemon=True)
            self._thread.start()

    def _send(self, pieces: list[tuple[str, Part]]) -> None:
        def send_part(piece: tuple[str, Part]) -> None:
            parcel, part = piece
            unsent = self._unsent.get(parcel, {})
            if parcel in self._orders.wanted and part in unsent:
                file, offset = unsent[part]
                self._store.write(part.key, file.read(offset, part.size))
                del unsent[part]

        try:
            in_parallel(send_part, pieces)
        except (Error, OSError) as error:
            self._error = str(error)


def new_parcel_name() -> str:
    return secrets.token_hex(8)
