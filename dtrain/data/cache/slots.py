"""A sparse file with slots for each row of a set, which the ranks and loader workers of a host fill together."""

import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from itertools import accumulate
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain import log
from dtrain.state import digest

_RECORD = np.dtype([("length", np.int64), ("checksum", "S32")])  # of a row's last content, and of all


class SlotFile:
    """Each column has a slot of fixed width for each row. A row's stamp, written last, says what the slots hold.

    Whoever writes a row with a given stamp writes the same bytes, so no lock is needed. Each row has a checksum, which
    a process tests before it first trusts the row.
    """

    def __init__(self, descriptor: int, rows: int, widths: Sequence[int]) -> None:
        self._descriptor, self._rows, self._widths = descriptor, rows, [8, _RECORD.itemsize, *widths]
        weakref.finalize(self, os.close, descriptor)
        sizes = (-(-rows * width // mmap.PAGESIZE) * mmap.PAGESIZE for width in self._widths)
        self._starts = list(accumulate(sizes, initial=0))
        if os.fstat(descriptor).st_size < self._starts[-1]:
            os.ftruncate(descriptor, self._starts[-1])
        self._map = mmap.mmap(descriptor, self._starts[-1])
        self._tensors: dict[int, Tensor] = {}
        self.stamps = np.frombuffer(self._map, np.int64, rows)  # 0 for an empty row
        self._records = np.frombuffer(self._map, _RECORD, rows, self._starts[1])
        self._trusted = np.zeros(rows, np.int64)  # the stamps with which this process has found rows whole
        self._warned = False

    @classmethod
    def open(cls, path: Path, rows: int, widths: Sequence[int]) -> "SlotFile":
        return cls(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), rows, widths)

    def write(self, row: int, stamp: int, contents: Sequence[Any]) -> bool:
        """Whether these bytes were stored: the disk may be full, or the last too long. The others fill their slots."""
        if any(len(content) > width for content, width in zip(contents, self._widths[2:], strict=True)):
            return False
        if self.stamps[row] not in (0, stamp):
            self.stamps[row] = 0
        record = np.array((len(contents[-1]), _checksum(row, stamp, contents)), _RECORD).tobytes()
        writes = [*enumerate(contents, 2), (1, record), (0, stamp.to_bytes(8, sys.byteorder, signed=True))]
        try:  # not through the map, where a full disk would end the process
            stored = all(os.pwrite(self._descriptor, part, self._at(at, row)) == len(part) for at, part in writes)
        except OSError:
            return False
        self._trusted[row] = stamp if stored else 0
        return stored

    def holds(self, row: int, stamp: int) -> bool:
        """Whether the row is stored with this stamp, and whole."""
        if self.stamps[row] != stamp:
            return False
        if self._trusted[row] != stamp:
            (length, checksum), slots = self._records[row], [self.slot(i, row) for i in range(len(self._widths) - 2)]
            if _checksum(row, stamp, [*slots[:-1], slots[-1][:length]]) != checksum:
                if not self._warned:
                    log.data.warning("The cache's file is damaged. The samples concerned are read anew.")
                self._warned = True
                return False
            self._trusted[row] = stamp
        return True

    def missing(self, rows: np.ndarray, stamps: np.ndarray) -> list[int]:
        """The places among these rows of which `holds` is false."""
        doubtful = np.flatnonzero((self.stamps[rows] != stamps) | (self._trusted[rows] != stamps))
        return [place for place in doubtful.tolist() if not self.holds(int(rows[place]), int(stamps[place]))]

    def slot(self, column: int, row: int) -> memoryview:
        return memoryview(self._map)[self._at(column + 2, row) : self._at(column + 2, row + 1)]

    def column(self, column: int, like: Tensor) -> Tensor:
        """All of its slots, as rows of the shape and type of `like`'s."""
        if column not in self._tensors:
            count, offset = self._rows * like[0].numel(), self._at(column + 2, 0)
            whole = torch.frombuffer(self._map, dtype=like.dtype, count=count, offset=offset)
            self._tensors[column] = whole.view(self._rows, *like.shape[1:])
        return self._tensors[column]

    def _at(self, column: int, row: int) -> int:
        return self._starts[column] + row * self._widths[column]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self._descriptor), self._rows, self._widths[2:])


def _checksum(row: int, stamp: int, contents: Sequence[Any]) -> bytes:
    return digest.of_bytes(repr([row, stamp, *map(digest.of_bytes, contents)]).encode()).encode()


def _received(descriptor: Any, rows: int, widths: Sequence[int]) -> SlotFile:
    """In a loader worker that was spawned."""
    return SlotFile(descriptor.detach(), rows, widths)
