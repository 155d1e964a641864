"""Sending files as parts, without those that the store has already."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dtrain.remote.lease import new_key
from dtrain.remote.manifest import INLINE_BYTES, PART_BYTES, Entry, Part, digest_of, stored_parts
from dtrain.remote.store import Store, in_parallel


class Abandoned(Exception):
    """The sending has been given up, in favour of newer files."""


class HeldFile(NamedTuple):
    """A hard link to a file, which outlasts its deletion, and the file's size and time when that was made."""

    path: Path
    size: int
    mtime_ns: int

    def read(self, offset: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def part_ranges(start: int, end: int) -> list[tuple[int, int]]:
    """The offset and the size of each part between two offsets."""
    return [(offset, min(PART_BYTES, end - offset)) for offset in range(start, end, PART_BYTES)]


class Uploader:
    """Turns files into entries, by sending their parts. It knows which objects its term has added or let go of."""

    def __init__(self, store: Store, term: str, files: Mapping[str, Entry], abandon: threading.Event) -> None:
        self._store = store
        self._term = term
        self._abandon = abandon
        self._by_digest = {part.digest: part for part in stored_parts(files)}
        self.keys = {part.key for part in stored_parts(files)}  # of all objects that may be in the store

    def send(self, files: Mapping[str, HeldFile], earlier: Mapping[str, Entry]) -> dict[str, Entry]:
        """Send files, of which the store may have `earlier` versions. After a failure, what has arrived is kept."""
        parts = {name: _parts_to_keep(file, earlier.get(name, Entry())) for name, file in files.items()}
        pieces = [
            (name, offset, size)
            for name, file in files.items()
            for offset, size in part_ranges(sum(part.size for part in parts[name]), file.size)
        ]
        sent = in_parallel(lambda piece: self._send_part(files[piece[0]], *piece[1:]), pieces)
        for (name, *_), part in zip(pieces, sent, strict=True):
            parts[name].append(part)
        return {name: Entry(parts=parts[name], mtime_ns=file.mtime_ns) for name, file in files.items()}

    def _send_part(self, file: HeldFile, offset: int, size: int) -> Part:
        if self._abandon.is_set():
            raise Abandoned
        content = file.read(offset, size)
        digest = digest_of(content)
        if len(content) <= INLINE_BYTES:
            return Part(size=len(content), digest=digest, content=content)
        if digest not in self._by_digest:
            part = Part(size=len(content), digest=digest, key=new_key(self._term))
            self.keys.add(part.key)
            self._store.write(part.key, content)
            self._by_digest[digest] = part
        return self._by_digest[digest]

    def delete_all_but(self, needed: set[str]) -> None:
        self._by_digest = {digest: part for digest, part in self._by_digest.items() if part.key in needed}
        self._store.delete(self.keys - needed)
        self.keys &= needed


def _parts_to_keep(file: HeldFile, earlier: Entry) -> list[Part]:
    """The parts that a file still begins with, so that of a journal only the end is sent.

    A last part that is no larger than what follows it is sent again with that. So a file that grows has few parts.
    """
    kept = []
    for offset, part in earlier.placed_parts():
        if offset + part.size > file.size or digest_of(file.read(offset, part.size)) != part.digest:
            break
        kept.append(part)
    rest = file.size - sum(part.size for part in kept)
    while kept and kept[-1].size <= rest and kept[-1].size < PART_BYTES / 2:
        rest += kept.pop().size
    return kept
