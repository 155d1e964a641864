"""Arrays that share the memory of another, which they must go on sharing after a restore."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtrain.state import arrays
from dtrain.state.arrays import Array, ArraySpec


class View(NamedTuple):
    """The position of an array within the memory of its base."""

    base: Array
    offset: int  # in bytes, as the strides are
    strides: tuple[int, ...]


class BaseIndex:
    """An index of arrays by the addresses that they cover, for finding the base of a view."""

    def __init__(self, candidates: Iterable[Array]) -> None:
        spans = [(arrays.address(array), -array.nbytes, array) for array in candidates]
        spans.sort(key=itemgetter(0, 1))  # by address, and at one address the largest first
        self._starts: list[int] = []
        self._bases: list[Array] = []
        self.has_overlaps = False
        end = 0
        for start, minus_size, array in spans:
            if start < end:
                self.has_overlaps = True
            elif minus_size and _is_dense(array):
                self._starts.append(start)
                self._bases.append(array)
                end = start - minus_size

    def view_of(self, array: Array) -> View | None:
        """Return the array's position within another array of the index, or None if it lies in none."""
        start = arrays.address(array)
        index = bisect_right(self._starts, start) - 1
        if index < 0:
            return None
        base = self._bases[index]
        if base is array or start >= self._starts[index] + base.nbytes:
            return None
        offset = start - arrays.address(base)  # the base may have moved since it was indexed
        strides = arrays.strides_of(array)
        extents = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
        lowest = offset + sum(min(0, extent) for extent in extents)
        highest = offset + sum(max(0, extent) for extent in extents)
        is_inside = array.nbytes and lowest >= 0 and highest + array.itemsize <= base.nbytes
        return View(base, offset, strides) if is_inside and str(_device(base)) == str(_device(array)) else None


def may_be_views(candidates: Sequence[Array]) -> list[Array]:
    """Return the arrays that may be views. That includes all tensors, which do not tell if they own their memory."""
    return [array for array in candidates if isinstance(array, Tensor) or array.base is not None]


def _device(array: Array) -> torch.device:
    return array.device if isinstance(array, Tensor) else torch.device("cpu")


def _is_dense(array: Array) -> bool:
    """Whether the array fills its memory without gaps, in any order of its dimensions."""
    is_contiguous = array.is_contiguous() if isinstance(array, Tensor) else array.flags.c_contiguous
    if is_contiguous:
        return True
    size = array.itemsize
    for stride, length in sorted(zip(arrays.strides_of(array), array.shape, strict=True)):
        if length > 1 and stride != size:
            return False
        size *= length
    return True


def make_view(view: View, spec: ArraySpec) -> Array:
    """Create the array that a View describes. Raises ValueError or RuntimeError if the base is too small."""
    base, offset, strides = view
    if isinstance(base, np.ndarray):
        flat = arrays.bytes_of(base, arrays.spec_of(base))
        memory = flat if spec.device == "numpy" else torch.from_numpy(flat)
    else:
        memory = base.detach().as_strided([base.numel()], [1]).view(torch.uint8)
    if spec.device == "numpy":
        return np.ndarray(spec.shape, spec.dtype, np.asarray(memory), offset, strides)
    size = spec.dtype.itemsize
    start = memory.storage_offset() + offset
    numbers = memory.new_empty(0, dtype=spec.dtype).set_(memory.untyped_storage())
    return numbers.as_strided(spec.shape, [stride // size for stride in strides], start // size).detach()
