"""The update of a model whose matrices are sharded, and whose other parameters are replicated."""

from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrain import optim
from dtrain.cluster.local import Cluster
from dtrain.cluster.reducer import Reducer
from dtrain.cluster.shards import is_sharded
from dtrain.errors import ConfigError


class ReplicatedOnly(Reducer):
    """FSDP sums the sharded gradients in each backward pass. This sums the others, and the count."""

    def __init__(self, cluster: Cluster, params: Sequence[Tensor], half: bool) -> None:
        spare = torch.zeros(1, device=params[0].device, requires_grad=True)  # in case there are no others
        spare.grad = torch.zeros_like(spare)
        super().__init__(cluster, [*filterfalse(is_sharded, params), spare], half)

    def arm(self) -> None:
        """They must not leave between the collectives of a pass."""


def prepare(optimizer: Optimizer) -> None:
    """Raises ConfigError for one that is known not to work on shards."""
    if optim.needs_closure(optimizer) or isinstance(optimizer, torch.optim.Adafactor):
        raise _unfit(optimizer)
    for group in optimizer.param_groups:
        if group.get("fused") and not isinstance(optimizer, torch.optim.Adam):
            group["fused"] = False  # torch has only Adam's fused kernel for shards


def repoint(optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(param, param) for param in group["params"]]
    for old in optimizer.state.keys() & replacements.keys():
        optimizer.state[replacements[old]] = optimizer.state.pop(old)


def mixed_step(optimizer: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.tensor.experimental import implicit_replication

    try:
        with implicit_replication():
            return step(*args, **kwargs)
    except (RuntimeError, AssertionError, ConfigError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise _unfit(optimizer, "" if isinstance(error, ConfigError) else f" ({error!r:.200})") from error


def _unfit(optimizer: Optimizer, why: str = "") -> ConfigError:
    return ConfigError(f"{type(optimizer).__name__} cannot be combined with shard{why}. AdamW and SGD can.")
