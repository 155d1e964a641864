"""events.jsonl: every message of a run, appended in order."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from dtrain.link.messages import Message, decode_all, prefixes

JOURNAL = "events.jsonl"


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


def read(folder: Path, kind: str | tuple[str, ...] = "") -> Iterator[Message]:
    """The whole messages in a run's journal, of some kinds if given. Torn lines are passed over."""
    wanted = prefixes(*([kind] if isinstance(kind, str) else kind)) if kind else b""
    with suppress(FileNotFoundError), (folder / JOURNAL).open("rb") as file:
        yield from decode_all(line for line in file if line.startswith(wanted))


def whole_lines(journal: BinaryIO, size: int = 1 << 16) -> list[bytes]:
    """The next lines: about `size` bytes of them, or all with -1. One without its end is left for a later call."""
    lines = journal.readlines(size)
    if lines and not lines[-1].endswith(b"\n"):
        journal.seek(-len(lines.pop()), os.SEEK_CUR)
    return lines
