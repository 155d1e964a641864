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
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        dist.all_reduce(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
