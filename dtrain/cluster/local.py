"""The cluster interface, which is also its simplest back end: one process."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from dtrain.errors import Error

T = TypeVar("T")


class Cluster:
    """Every method is a collective: all ranks call it, in the same order."""

    name = "local"
    rank = local_rank = 0
    size = local_size = 1
    threads: int | None = None  # this rank's share of its host's cores
    # The sums inside a step's own graph, such as BatchNorm's. `gathering.Sum` counts them for the reducer.
    forward_sums = backward_sums = 0

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def check_device(self, device: torch.device) -> None:
        """Raises ConfigError if tensors on it cannot be exchanged. This alone is no collective."""

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The chief's value."""
        return value

    def copy_from_chief(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with the chief's."""

    def start_sum(self, tensor: Tensor) -> Callable[[], Any]:
        """Begin to sum a contiguous tensor over all ranks, in place. The function returned waits for the end."""
        return lambda: None

    def announce_failure(self) -> None:
        """Take part in the others' next `exchange`, and have it raise PeerFailed."""

    def meet(self, name: str) -> bool | None:
        """Whether every rank calls this within a few seconds, or None if the back end cannot tell.

        It is safe while others are in another collective.
        """
        return True

    def from_chief(self, function: Callable[[], T]) -> T:
        """Call a function on the chief alone. Every rank gets its result, or the error that it raised on purpose."""
        return self.broadcast(self.on_chief(function))  # type: ignore[return-value]

    def on_chief(self, function: Callable[[], T]) -> T | None:
        """As `from_chief`, but the result stays on the chief."""
        if self.size == 1:
            return function()
        result = error = None
        if self.is_chief:
            try:
                result = function()
            except Error as raised:
                error = raised
        if error := self.broadcast(error):
            raise error
        return result
