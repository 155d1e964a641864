"""events.jsonl: every message of a run, appended in order."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from dtrain.link.messages import Message, decode_all, prefixes
from dtrain.link.view import View

JOURNAL = "events.jsonl"
CHUNK_BYTES = 1 << 20
SEAM_BYTES = 256


class Journal:
    """The writing end. One thread of one process appends; any number of readers follow the file."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.absolute() / JOURNAL
        self._file: BinaryIO | None = None  # opened by the first line, so that looking at a run changes nothing

    def append(self, lines: bytes, sync: bool = False) -> None:
        """With `sync`, the lines are on the disk when this returns."""
        if self._file is None:
            self._file = self.path.open("a+b")
            # A killed writer may have left half a line. Ending it keeps every reader's offset valid.
            if self._file.tell():
                self._file.seek(-1, os.SEEK_END)
                lines = lines if self._file.read() == b"\n" else b"\n" + lines
        self._file.write(lines)
        self._file.flush()
        if sync:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # `append` has reported it
                self._file.close()


class Reader:
    """The reading end: a position in a journal that may be missing, grow, or be replaced by another run's.

    It begins with the line that holds `offset`, or with None after the last whole line. It keeps no file open.
    """

    def __init__(self, folder: Path, offset: int | None = 0) -> None:
        self.offset = 0  # of the next line
        self.unread_bytes = 0  # as of the last read
        self.unfinished = b""  # the file's last line, while it has no end
        self.restarted = False  # whether the last read found the file replaced or shortened, and began at its start
        self._path = folder / JOURNAL
        self._seam = b""  # the bytes before the offset, by which the file is recognised
        self._exhausted: tuple[int, ...] | None = None  # the file's stamp when it was last read to its end
        if offset != 0:
            with suppress(FileNotFoundError), self._path.open("rb") as file:
                self._move_to(file, _line_start(file, offset))

    def lines(self, size: int = CHUNK_BYTES) -> list[bytes]:
        """The next lines, about `size` bytes of them. One without its end is left for a later call."""
        self.restarted = False
        if (present := stamp(self._path)) == self._exhausted:
            return []
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            self.unread_bytes = 0
            return []
        with file:
            file.seek(self.offset - len(self._seam))
            if file.read(len(self._seam)) != self._seam:
                self.restarted = True
                file.seek(0)
            lines, end = file.readlines(size), file.tell()
            self.unfinished = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
            self._move_to(file, end - len(self.unfinished))
            self.unread_bytes = max(file.seek(0, os.SEEK_END) - end, 0)
        self._exhausted = None if self.unread_bytes else present
        return lines

    def messages(self, kinds: tuple[str, ...] = ()) -> Iterator[Message]:
        """All that are left, of some kinds if given. Torn lines are passed over."""
        while lines := self.lines():
            yield from _decode(lines, kinds)

    def feed(self, view: View) -> bool:
        """Give a view the next chunk, after clearing it if the journal is another. Returns whether there was one."""
        lines = self.lines()
        if self.restarted:
            view.clear()
        if not lines:
            return False
        ignored = prefixes(*view.IGNORED)
        if wanted := [line for line in lines if not line.startswith(ignored)]:
            view.add(decode_all(wanted))
        return True

    def _move_to(self, file: BinaryIO, offset: int) -> None:
        self.offset, length = offset, min(offset, SEAM_BYTES)
        file.seek(offset - length)
        self._seam = file.read(length)


def read(folder: Path, kind: str | tuple[str, ...] = ()) -> Iterator[Message]:
    """The whole messages in a run's journal, of some kinds if given. Torn lines are passed over."""
    reader, kinds = Reader(folder), (kind,) if isinstance(kind, str) else kind
    yield from reader.messages(kinds)
    yield from _decode([reader.unfinished], kinds)  # if it lacks only its end, the next writer will make it count


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever a file is appended to or replaced. Empty if there is none to be seen."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _decode(lines: list[bytes], kinds: tuple[str, ...]) -> list[Message]:
    wanted = prefixes(*kinds)
    return decode_all([line for line in lines if line.startswith(wanted)] if kinds else lines)


def _line_start(file: BinaryIO, offset: int | None) -> int:
    """The start of the line that holds `offset`, or the end of the last whole line. 0 if the file is shorter."""
    size = file.seek(0, os.SEEK_END)
    offset = size if offset is None else offset
    if not 0 < offset <= size:
        return 0
    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as content:
        return content.rfind(b"\n", 0, offset) + 1
