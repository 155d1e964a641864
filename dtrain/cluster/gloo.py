"""In-place versions of FSDP's two collectives, for CPUs. Gloo's allocate a block's size once more, and copy it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Collective:
    """The allocator that FSDP expects of a custom collective."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class AllGather(_Collective):
    """An all-gather in which each rank broadcasts its part of the output."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        parts = output_tensor.chunk(group.size())
        parts[group.rank()].copy_(input_tensor)
        broadcasts: Any = [dist.broadcast(part, rank, group, async_op=True) for rank, part in enumerate(parts)]
        for broadcast in broadcasts:
            broadcast.wait()


class ReduceScatter(_Collective):
    """A point-to-point reduce-scatter, which sums whatever `op` is. Gloo's sends every rank the full sum."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        rank = group.rank()
        size = group.size()
        received = torch.empty_like(output_tensor)
        parts = input_tensor.chunk(size)
        output_tensor.copy_(parts[rank])
        for shift in range(1, size):
            destination = (rank + shift) % size
            source = (rank - shift) % size
            send: Any = dist.isend(parts[destination], destination, group)
            dist.recv(received, source, group)
            output_tensor += received
            send.wait()
