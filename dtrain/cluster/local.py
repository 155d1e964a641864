"""The cluster interface, which is also its simplest back end: one process."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from dtrain.cluster.keepalive import on_each

T = TypeVar("T")


class Cluster:
    """The ranks that train together. Every method is a collective: all ranks call it, in the same order."""

    name = "local"
    rank = 0
    size = 1
    local_rank = 0  # among the ranks of this host
    local_size = 1
    threads: int | None = None  # this rank's share of its host's cores
    collectives = 0  # a count that grows with each one that this rank takes part in
    # The all-reduces in a step's graph, such as BatchNorm's. `gathering.AllReduce` counts them for the reducer.
    forward_all_reduces = 0
    backward_all_reduces = 0

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def check_device(self, device: torch.device) -> None:
        """Raise ConfigError if the back end cannot send tensors on this device. This method alone is no collective."""

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks. It may be anything that can be pickled."""
        return [value]

    def gather_on_chief(self, value: T) -> list[T]:
        """On the chief, what `all_gather` returns. The other ranks are sent nothing, and get an empty list."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The chief's value. Its tensors take no memory on their way but their own."""
        return value

    def copy_from_chief(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with the chief's."""

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], Any]:
        """Begin to sum a contiguous tensor over all ranks, in place. The function returned waits for the end."""
        return lambda: None

    def announce_failure(self) -> None:
        """Take part in the other ranks' next `all_gather`, and have it raise PeerFailed."""

    def try_barrier(self, name: str) -> bool | None:
        """Wait at a barrier for a few seconds. Returns whether all ranks came, or None if the back end cannot tell.

        It is safe to call while other ranks are in another collective.
        """
        return True

    def from_chief(self, function: Callable[[], T]) -> T:
        """Call a function on the chief alone. Every rank gets its result, or the error that it raised on purpose.

        The others wait for as long as it takes, whatever `cluster_timeout` is. It may use no collective.
        """
        return self.broadcast(self.on_chief(function))  # type: ignore[return-value]

    def on_chief(self, function: Callable[[], T]) -> T | None:
        """Call a function as `from_chief` does, but return None on the other ranks."""
        return on_each(self, function if self.is_chief else lambda: None)
