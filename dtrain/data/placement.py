"""Placement: the device, memory format and ranks that a split's batches are made for."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.utils import nests, seeding


@dataclass(frozen=True)
class Placement:
    """The run's settings that decide how a split's batches are made, and where they go."""

    seed: int = 0
    accumulate: int = 1  # passes of each rank in a training step
    workers: int = 0  # loader processes of each rank
    device: torch.device = seeding.CPU
    channels_last: bool = False
    cluster: Cluster = field(default_factory=Cluster)
    batch_scale: int = 1  # by which batch_scaling has multiplied the batch size

    def to_device(self, batch: Any) -> Any:
        """Return the batch on the device."""
        return batch if self.device.type == "cpu" else nests.to_device(batch, self.device)

    def to_memory_format(self, batch: Any) -> Any:
        """Return the batch with its tensors contiguous, and its images channels-last if that is asked for."""
        return nests.map_tensors(self._format_tensor, batch)

    def _format_tensor(self, tensor: Tensor) -> Tensor:
        if self.channels_last and tensor.ndim == 4 and tensor.is_floating_point():
            return tensor.to(memory_format=torch.channels_last)
        return tensor.contiguous() if tensor.layout is torch.strided else tensor


def prefetch_to_cuda(steps: Iterator[Any], device: torch.device) -> Generator[Any, None, None]:
    """Copy each step's tensors on a side stream, while the compute of the step before is still queued.

    For a device other than CUDA the steps come through unchanged.
    """
    if device.type != "cuda":
        yield from steps
        return
    copy_stream = torch.cuda.Stream(device)
    compute_stream = torch.cuda.current_stream(device)
    for passes in steps:
        with torch.cuda.stream(copy_stream):
            passes = nests.map_tensors(lambda tensor: tensor.to(device, non_blocking=True), passes)
        compute_stream.wait_stream(copy_stream)
        for tensor in nests.tensors(passes):
            tensor.record_stream(compute_stream)
        yield passes
