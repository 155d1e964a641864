"""FSDP's two collectives for CPUs, in place. Gloo's own allocate a block's size once more, and copy it over."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        parts = output_tensor.chunk(group.size())
        parts[group.rank()].copy_(input_tensor)
        sends: Any = [dist.broadcast(part, rank, group, async_op=True) for rank, part in enumerate(parts)]
        for send in sends:
            send.wait()


class ReduceScatter(_Collective):
    """Sums, whatever `op` is. Gloo's own sends every rank all of the sum."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        rank, size, arrived = group.rank(), group.size(), torch.empty_like(output_tensor)
        parts = input_tensor.chunk(size)
        output_tensor.copy_(parts[rank])
        for shift in range(1, size):
            send: Any = dist.isend(parts[(rank + shift) % size], (rank + shift) % size, group)
            dist.recv(arrived, (rank - shift) % size, group)
            output_tensor += arrived
            send.wait()
