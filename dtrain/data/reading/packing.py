"""Sending batches from a loader worker in one piece of shared memory.

Each tensor would otherwise travel as a file descriptor of its own, which takes longer than a small batch's training.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from dtrain.utils import nests

MAX_PACKED_BYTES = 1 << 20  # a larger tensor is not worth a copy
_ALIGNMENT = 64  # as torch allocates, since a kernel's last bit may depend on it


def is_dense_cpu_tensor(value: Any) -> bool:
    """Whether a value is a tensor on the CPU that its shape, dtype and bytes describe in full."""
    is_strided = type(value) is Tensor and value.layout is torch.strided
    return is_strided and value.is_cpu and not (value.is_nested or value.is_quantized)


@dataclass
class _Region:
    """The bytes of the buffer that hold one tensor."""

    start: int
    end: int
    dtype: torch.dtype
    shape: torch.Size

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.end].view(self.dtype).view(self.shape)


class Packed:
    """A nest whose small tensors are copied into one buffer. Unpickling gives the nest, with views of the buffer."""

    def __init__(self, nest: Any) -> None:
        packed: list[tuple[_Region, Tensor]] = []
        size = 0

        def reserve_region(tensor: Tensor) -> Any:
            nonlocal size
            can_be_packed = is_dense_cpu_tensor(tensor) and not tensor.requires_grad and tensor.is_contiguous()
            if not can_be_packed or tensor.nbytes > MAX_PACKED_BYTES:
                return tensor
            region = _Region(size, size + tensor.nbytes, tensor.dtype, tensor.shape)
            packed.append((region, tensor))
            size += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
            return region

        self._regions = nests.map_tensors(reserve_region, nest)
        self._buffer = torch.empty(size, dtype=torch.uint8)
        for region, tensor in packed:
            region.view(self._buffer).copy_(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._buffer, self._regions)


def _unpack(buffer: Tensor, regions: Any) -> Any:
    return nests.map_instances(_Region, lambda region: region.view(buffer), regions)


@dataclass(frozen=True)
class PackingCollate:
    """Wraps a DataLoader's `collate_fn`, so that a worker sends each batch packed."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        batch = self.collate(samples)
        return Packed(batch) if get_worker_info() else batch
