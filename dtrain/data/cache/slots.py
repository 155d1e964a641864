"""SlotFile: a sparse file with slots for each sample, which the ranks and loader workers of a host fill together."""

import math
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

# The file is a series of sections, each with an entry for every row: the stamps, the records, and then the columns.
_STAMPS = 0
_RECORDS = 1
_FIRST_COLUMN = 2

_STAMP_BYTES = 8
_RECORD = np.dtype([("length", np.int64), ("checksum", "S32")])  # of a row's last content, and of all its contents


class SlotFile:
    """A memory-mapped table, in which each column has a slot of fixed width for each row.

    A row's stamp, which is written last, says what its slots hold. Whoever writes a row with a given stamp writes the
    same bytes, so no lock is needed. Each row has a checksum, which a process verifies before it first uses the row.
    """

    def __init__(self, descriptor: int, rows: int, widths: Sequence[int]) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._rows = rows
        self._column_widths = list(widths)
        self._section_widths = [_STAMP_BYTES, _RECORD.itemsize, *widths]
        section_sizes = (math.ceil(rows * width / mmap.PAGESIZE) * mmap.PAGESIZE for width in self._section_widths)
        self._section_starts = list(accumulate(section_sizes, initial=0))
        file_size = self._section_starts[-1]
        if os.fstat(descriptor).st_size < file_size:
            os.ftruncate(descriptor, file_size)
        self._map = mmap.mmap(descriptor, file_size)
        self._column_tensors: dict[int, Tensor] = {}
        self.stamps = np.frombuffer(self._map, np.int64, rows)  # 0 for an empty row
        self._records = np.frombuffer(self._map, _RECORD, rows, self._section_starts[_RECORDS])
        self._verified_stamps = np.zeros(rows, np.int64)  # with which this process has found each row intact
        self._warned = False

    @classmethod
    def open(cls, path: Path, rows: int, widths: Sequence[int]) -> "SlotFile":
        return cls(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), rows, widths)

    def write(self, row: int, stamp: int, contents: Sequence[Any]) -> bool:
        """Store bytes for each column. All but the last must fill their slots.

        Returns whether they were stored: the disk may be full, or the last content too long.
        """
        if any(len(content) > width for content, width in zip(contents, self._column_widths, strict=True)):
            return False
        if self.stamps[row] not in (0, stamp):
            self.stamps[row] = 0
        record = np.array((len(contents[-1]), _checksum(row, stamp, contents)), _RECORD).tobytes()
        stamp_bytes = stamp.to_bytes(_STAMP_BYTES, sys.byteorder, signed=True)
        writes = [*enumerate(contents, _FIRST_COLUMN), (_RECORDS, record), (_STAMPS, stamp_bytes)]
        try:  # not through the map, where a full disk would end the process
            stored = all(
                os.pwrite(self._descriptor, content, self._offset(section, row)) == len(content)
                for section, content in writes
            )
        except OSError:
            return False
        self._verified_stamps[row] = stamp if stored else 0
        return stored

    def contains(self, row: int, stamp: int) -> bool:
        """Whether the row is stored with this stamp, and intact."""
        if self.stamps[row] != stamp:
            return False
        if self._verified_stamps[row] != stamp:
            length, checksum = self._records[row]
            slots = [self.slot(column, row) for column in range(len(self._column_widths))]
            if _checksum(row, stamp, [*slots[:-1], slots[-1][:length]]) != checksum:
                if not self._warned:
                    log.data.warning("The cache's file is damaged. The samples concerned are read anew.")
                self._warned = True
                return False
            self._verified_stamps[row] = stamp
        return True

    def missing(self, rows: np.ndarray, stamps: np.ndarray) -> list[int]:
        """Return the positions among these rows for which `contains` is false."""
        unverified = np.flatnonzero((self.stamps[rows] != stamps) | (self._verified_stamps[rows] != stamps))
        return [i for i in unverified.tolist() if not self.contains(int(rows[i]), int(stamps[i]))]

    def slot(self, column: int, row: int) -> memoryview:
        """Return a view of one slot, at its full width."""
        section = _FIRST_COLUMN + column
        return memoryview(self._map)[self._offset(section, row) : self._offset(section, row + 1)]

    def column(self, column: int, like: Tensor) -> Tensor:
        """Return a view of a whole column, as a tensor whose rows have the shape and dtype of `like`'s."""
        if column not in self._column_tensors:
            offset = self._offset(_FIRST_COLUMN + column, 0)
            flat = torch.frombuffer(self._map, dtype=like.dtype, count=self._rows * like[0].numel(), offset=offset)
            self._column_tensors[column] = flat.view(self._rows, *like.shape[1:])
        return self._column_tensors[column]

    def _offset(self, section: int, row: int) -> int:
        return self._section_starts[section] + row * self._section_widths[section]

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_in_spawned_worker, (DupFd(self._descriptor), self._rows, self._column_widths)


def _checksum(row: int, stamp: int, contents: Sequence[Any]) -> bytes:
    return digest.of_bytes(repr([row, stamp, *map(digest.of_bytes, contents)]).encode()).encode()


def _open_in_spawned_worker(descriptor: Any, rows: int, widths: Sequence[int]) -> SlotFile:
    return SlotFile(descriptor.detach(), rows, widths)
