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


class SlotFile:
    """Each column has a slot of fixed width for each row. A row's stamp, written last, says what the slots hold.

    Whoever writes a row with a given stamp writes the same bytes, so no lock is needed.
    """

    def __init__(self, descriptor: int, rows: int, widths: Sequence[int]) -> None:
        self._descriptor, self._rows, self._widths = descriptor, rows, [8, *widths]
        weakref.finalize(self, os.close, descriptor)
        sizes = (-(-rows * width // mmap.PAGESIZE) * mmap.PAGESIZE for width in self._widths)
        self._starts = list(accumulate(sizes, initial=0))
        if os.fstat(descriptor).st_size < self._starts[-1]:
            os.ftruncate(descriptor, self._starts[-1])
        self._map = mmap.mmap(descriptor, self._starts[-1])
        self._tensors: dict[int, Tensor] = {}
        self.stamps = np.frombuffer(self._map, np.int64, rows)  # 0 for an empty row

    @classmethod
    def open(cls, path: Path, rows: int, widths: Sequence[int]) -> "SlotFile":
        return cls(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), rows, widths)

    def write(self, row: int, stamp: int, contents: Sequence[Any]) -> bool:
        """Whether these bytes were stored: a content may be too long for its slot, or the disk full."""
        if any(len(content) > width for content, width in zip(contents, self._widths[1:], strict=True)):
            return False
        if self.stamps[row] not in (0, stamp):
            self.stamps[row] = 0
        writes = [*enumerate(contents, 1), (0, stamp.to_bytes(8, sys.byteorder, signed=True))]
        try:  # not through the map, where a full disk would end the process
            return all(os.pwrite(self._descriptor, part, self._at(at, row)) == len(part) for at, part in writes)
        except OSError:
            return False

    def slot(self, column: int, row: int) -> memoryview:
        return memoryview(self._map)[self._at(column + 1, row) : self._at(column + 1, row + 1)]

    def column(self, column: int, like: Tensor) -> Tensor:
        """All of its slots, as rows of the shape and type of `like`'s."""
        if column not in self._tensors:
            count, offset = self._rows * like[0].numel(), self._at(column + 1, 0)
            whole = torch.frombuffer(self._map, dtype=like.dtype, count=count, offset=offset)
            self._tensors[column] = whole.view(self._rows, *like.shape[1:])
        return self._tensors[column]

    def _at(self, column: int, row: int) -> int:
        return self._starts[column] + row * self._widths[column]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self._descriptor), self._rows, self._widths[1:])


def _received(descriptor: Any, rows: int, widths: Sequence[int]) -> SlotFile:
    """In a loader worker that was spawned."""
    return SlotFile(descriptor.detach(), rows, widths)
