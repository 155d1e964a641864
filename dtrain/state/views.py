"""Arrays that share the memory of another, which they must go on sharing after a restore."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtrain.state import arrays
from dtrain.state.arrays import Array, Form


class View(NamedTuple):
    base: Array
    offset: int  # in bytes, as the strides are
    strides: tuple[int, ...]


class Bases:
    """Arrays by the addresses that they cover."""

    def __init__(self, candidates: Iterable[Array]) -> None:
        spans = [(arrays.address(array), -array.nbytes, array) for array in candidates]
        spans.sort(key=itemgetter(0, 1))
        self._starts, self._bases, end = list[int](), list[Array](), 0
        self.has_overlaps = False
        for start, minus_size, array in spans:
            if start < end:
                self.has_overlaps = True
            elif minus_size and _is_dense(array):
                self._starts.append(start)
                self._bases.append(array)
                end = start - minus_size

    def view_of(self, array: Array) -> View | None:
        """How the array lies within another of them, if it does."""
        start = arrays.address(array)
        index = bisect_right(self._starts, start) - 1
        if index < 0 or (base := self._bases[index]) is array or start >= self._starts[index] + base.nbytes:
            return None
        offset, strides = start - arrays.address(base), arrays.strides_of(array)  # it may have moved since
        reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
        first, last = offset + sum(min(0, n) for n in reaches), offset + sum(max(0, n) for n in reaches)
        inside = array.nbytes and first >= 0 and last + array.itemsize <= base.nbytes
        return View(base, offset, strides) if inside and str(_device(base)) == str(_device(array)) else None


def may_be_views(candidates: Sequence[Array]) -> list[Array]:
    """A tensor does not tell whether its memory is its own."""
    return [array for array in candidates if isinstance(array, Tensor) or array.base is not None]


def _device(array: Array) -> torch.device:
    return array.device if isinstance(array, Tensor) else torch.device("cpu")


def _is_dense(array: Array) -> bool:
    if array.is_contiguous() if isinstance(array, Tensor) else array.flags.c_contiguous:
        return True
    size = array.itemsize
    for stride, length in sorted(zip(arrays.strides_of(array), array.shape, strict=True)):
        if length > 1 and stride != size:
            return False
        size *= length
    return True


def made(view: View, form: Form) -> Array:
    """Raises ValueError or RuntimeError if the base is too small."""
    base, offset, strides = view
    if isinstance(base, np.ndarray):
        flat = arrays.bytes_of(base, arrays.form_of(base))
        memory = flat if form.device == "numpy" else torch.from_numpy(flat)
    else:
        memory = base.detach().as_strided([base.numel()], [1]).view(torch.uint8)
    if form.device == "numpy":
        return np.ndarray(form.shape, form.dtype, np.asarray(memory), offset, strides)
    size = form.dtype.itemsize
    start = memory.storage_offset() + offset
    numbers = memory.new_empty(0, dtype=form.dtype).set_(memory.untyped_storage())
    return numbers.as_strided(form.shape, [stride // size for stride in strides], start // size).detach()
