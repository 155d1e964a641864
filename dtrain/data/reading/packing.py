"""Sending batches from a loader worker in one piece of shared memory.

Each tensor would otherwise travel as a file descriptor of its own, which takes longer than a small batch's training.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dtrain.utils import nests

SMALL = 1 << 20  # bytes; a larger tensor is not worth a copy
_ALIGNMENT = 64  # as torch allocates, since a kernel's last bit may depend on it


def is_plain(value: Any) -> bool:
    """Whether it is a tensor on the CPU that its shape, type and bytes describe in full."""
    dense = type(value) is Tensor and value.layout is torch.strided
    return dense and value.is_cpu and not (value.is_nested or value.is_quantized)


@dataclass
class _Place:
    start: int
    end: int
    dtype: torch.dtype
    shape: torch.Size

    def of(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.end].view(self.dtype).view(self.shape)


class Packed:
    """It is unpickled as the nest that it was made of."""

    def __init__(self, nest: Any) -> None:
        parts, size = list[tuple[_Place, Tensor]](), 0

        def place(tensor: Tensor) -> Any:
            nonlocal size
            if not is_plain(tensor) or tensor.requires_grad or not tensor.is_contiguous() or tensor.nbytes > SMALL:
                return tensor
            parts.append((_Place(size, size + tensor.nbytes, tensor.dtype, tensor.shape), tensor))
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
            return parts[-1][0]

        self._places = nests.map_tensors(place, nest)
        self._buffer = torch.empty(size, dtype=torch.uint8)
        for where, tensor in parts:
            where.of(self._buffer).copy_(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self._buffer, self._places)


def _unpacked(buffer: Tensor, places: Any) -> Any:
    return nests.map_instances(_Place, lambda place: place.of(buffer), places)


@dataclass(frozen=True)
class Packing:
    """A loader's `collate_fn` that, in a worker, packs what this one gives."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        batch = self.collate(samples)
        return Packed(batch) if get_worker_info() else batch
