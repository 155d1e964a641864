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
SIGNATURE_BYTES = 256  # a reader compares so many bytes before its offset, to tell whether the file is still the same


class Journal:
    """Appends to a run's journal. One thread of one process writes; any number of readers follow the file."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.absolute() / JOURNAL
        self._file: BinaryIO | None = None  # opened by the first line, so that looking at a run changes nothing

    def append(self, lines: bytes, sync: bool = False) -> None:
        """Append encoded messages. With `sync`, they are on the disk when this returns."""
        if self._file is None:
            self._file = self.path.open("a+b")
            # A killed writer may have left half a line. Ending it keeps every reader's offset valid.
            if self._file.tell():
                self._file.seek(-1, os.SEEK_END)
                if self._file.read() != b"\n":
                    lines = b"\n" + lines
        self._file.write(lines)
        self._file.flush()
        if sync:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # `append` has reported it
                self._file.close()


class Reader:
    """Tails a run's journal, which may be missing, grow, or be replaced by another run's.

    It begins with the line that holds `offset`, or with None after the last whole line. It keeps no file open.
    """

    def __init__(self, folder: Path, offset: int | None = 0) -> None:
        self.offset = 0  # of the next line
        self.unread_bytes = 0  # as of the last read
        self.unfinished = b""  # the file's last line, while it has no end
        self.restarted = False  # whether the last read found the file replaced or shortened, and began at its start
        self._path = folder / JOURNAL
        self._signature = b""  # the bytes before the offset, by which the file is recognised
        self._stamp_at_end: tuple[int, ...] | None = None  # the file's stamp when it was last read to its end
        if offset != 0:
            with suppress(FileNotFoundError), self._path.open("rb") as file:
                self._move_to(file, _line_start(file, offset))

    def lines(self, size: int = CHUNK_BYTES) -> list[bytes]:
        """The next lines, about `size` bytes of them. One without its end is left for a later call."""
        self.restarted = False
        current_stamp = stamp(self._path)
        if current_stamp == self._stamp_at_end:
            return []
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            self.unread_bytes = 0
            return []
        with file:
            file.seek(self.offset - len(self._signature))
            if file.read(len(self._signature)) != self._signature:
                self.restarted = True
                file.seek(0)
            lines = file.readlines(size)
            end = file.tell()
            self.unfinished = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
            self._move_to(file, end - len(self.unfinished))
            self.unread_bytes = max(file.seek(0, os.SEEK_END) - end, 0)
        self._stamp_at_end = None if self.unread_bytes else current_stamp
        return lines

    def messages(self, kinds: tuple[str, ...] = ()) -> Iterator[Message]:
        """Yield the unread messages, only of some `kinds` if any are given. Torn lines are skipped."""
        while lines := self.lines():
            yield from _decode_kinds(lines, kinds)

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
        self.offset = offset
        length = min(offset, SIGNATURE_BYTES)
        file.seek(offset - length)
        self._signature = file.read(length)


def read(folder: Path, kind: str | tuple[str, ...] = ()) -> Iterator[Message]:
    """The whole messages in a run's journal, of some kinds if given. Torn lines are passed over."""
    reader = Reader(folder)
    kinds = (kind,) if isinstance(kind, str) else kind
    if not kind:
        kinds = ()
    yield from reader.messages(kinds)
    # If the last line lacks only its newline, the next writer will add that, so it counts already.
    yield from _decode_kinds([reader.unfinished], kinds)


def stamp(path: Path) -> tuple[int, ...]:
    """A value that changes whenever a file is appended to or replaced. It is empty if the file cannot be seen."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _decode_kinds(lines: list[bytes], kinds: tuple[str, ...]) -> list[Message]:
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
