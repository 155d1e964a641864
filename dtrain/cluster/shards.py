"""Tensors whose rows are divided among the ranks, as FSDP2's DTensors are."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dtrain.errors import ConfigError
from dtrain.utils import private


def is_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor. An attribute tells, since the class takes half a second to import."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's rows of a sharded tensor, not copied. Any other tensor is returned as it is."""
    return private.local_tensor(tensor) if is_sharded(tensor) else tensor


def local_rows(full: Tensor, like: Any) -> Tensor:
    """The rows of `full` that this rank holds of the sharded tensor `like`."""
    rows_per_rank = -(-len(full) // like.device_mesh.size())  # rounded up
    start = like.device_mesh.get_local_rank() * rows_per_rank
    return full[start : start + rows_per_rank]


def norm(tensors: Iterable[Tensor]) -> Tensor:
    """The L2 norm of all the tensors' elements together. If any is sharded, every rank must call this."""
    tensors = list(tensors)
    sharded = list(filter(is_sharded, tensors))
    if not sharded:
        return torch.nn.utils.get_total_norm(tensors)
    squares = torch.nn.utils.get_total_norm([local(tensor).detach() for tensor in sharded]).square()
    torch.distributed.all_reduce(squares)
    replicated = [tensor for tensor in tensors if not is_sharded(tensor)]
    return (squares + torch.nn.utils.get_total_norm(replicated).square()).sqrt()


def refuse_as_state(tensor: Tensor, place: str) -> None:
    """Raise ConfigError if a tensor that the user's state holds at `place` is sharded."""
    if is_sharded(tensor):
        raise ConfigError(
            f"With shard, {place} cannot keep sharded tensors, such as copies of the weights. The setting average keeps"
            " a moving average, and the best weights are saved anyway."
        )
