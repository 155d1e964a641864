"""events.jsonl: every message of a run, appended in order."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dtrain.link.messages import Message, decode

JOURNAL = "events.jsonl"


class Journal:
    """The writing end. One thread of one process appends; any number of readers follow the file."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL
        self._file = self.path.open("ab")
        # A killed writer may have left half a line. Ending it keeps every reader's offset valid.
        if self._file.tell():
            with self.path.open("rb") as old:
                old.seek(-1, os.SEEK_END)
                if old.read() != b"\n":
                    self.append(b"\n")

    def append(self, lines: bytes, sync: bool = False) -> None:
        """With `sync`, the lines are on the disk when this returns."""
        self._file.write(lines)
        self._file.flush()
        if sync:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # `append` has reported it
            self._file.close()


def read(folder: Path, kind: str = "") -> Iterator[Message]:
    """The whole messages in a run's journal, of one kind if given. Torn lines are passed over."""
    prefix = f'{{"t":"{kind}"'.encode() if kind else b""
    with suppress(FileNotFoundError), (folder / JOURNAL).open("rb") as file:
        for line in file:
            if line.startswith(prefix):
                with suppress(ValueError):
                    yield decode(line)
