"""Tensors whose rows are divided among the ranks, as FSDP2's DTensors are."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dtrain.errors import ConfigError
from dtrain.utils import private


def is_sharded(tensor: Any) -> bool:
    """By its attributes, since the class takes half a second to import."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's rows, not copied."""
    return private.local_tensor(tensor) if is_sharded(tensor) else tensor


def own_rows(whole: Tensor, like: Any) -> Tensor:
    """The rows of `whole` that this rank holds of the sharded tensor `like`."""
    each = -(-len(whole) // like.device_mesh.size())
    return whole[like.device_mesh.get_local_rank() * each :][:each]


def norm(tensors: Iterable[Tensor]) -> Tensor:
    """Of all their numbers together. If any is sharded, every rank must call this."""
    tensors = list(tensors)
    if not (sharded := list(filter(is_sharded, tensors))):
        return torch.nn.utils.get_total_norm(tensors)
    squares = torch.nn.utils.get_total_norm([local(tensor).detach() for tensor in sharded]).square()
    torch.distributed.all_reduce(squares)
    return (squares + torch.nn.utils.get_total_norm([t for t in tensors if not is_sharded(t)]).square()).sqrt()


def refuse_as_state(tensor: Tensor, place: str) -> None:
    if is_sharded(tensor):
        raise ConfigError(
            f"With shard, {place} cannot keep sharded tensors, such as copies of the weights. The setting average keeps"
            " a moving average, and the best weights are saved anyway."
        )
