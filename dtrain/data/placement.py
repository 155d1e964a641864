"""Placement: the device, memory format and ranks that a split's batches are made for."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster.devices import has_streams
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
    valid_passes: int = 1  # of each rank over a batch that is scored
    has_spare_memory: bool = False  # whether an accelerator may hold samples beyond the present step's

    @property
    def arrays_device(self) -> torch.device:
        """Where a split's arrays may be moved to."""
        return self.device if self.has_spare_memory else seeding.CPU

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


def prefetch(steps: Iterator[Any], device: torch.device) -> Generator[Any, None, None]:
    """Copy each step's dense tensors on a side stream, while the compute of the step before is still queued.

    For a device without streams the steps come through unchanged.
    """
    if not has_streams(device):
        yield from steps
        return
    copy_stream = torch.Stream(device)
    compute_stream = torch.accelerator.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested:  # which have no `record_stream`
            return tensor
        copied = tensor.to(device, non_blocking=True)
        copied.record_stream(compute_stream)
        return copied

    for passes in steps:
        with copy_stream:
            passes = nests.map_tensors(copy, passes)
        compute_stream.wait_stream(copy_stream)
        yield passes
