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


class ReplicatedReducer(Reducer):
    """All-reduces the replicated parameters' gradients and the count. FSDP sums the sharded ones in each backward."""

    def __init__(self, cluster: Cluster, params: Sequence[Tensor], half: bool) -> None:
        placeholder = torch.zeros(1, device=params[0].device, requires_grad=True)  # in case all are sharded
        placeholder.grad = torch.zeros_like(placeholder)
        super().__init__(cluster, [*filterfalse(is_sharded, params), placeholder], half)

    def prepare_for_backward(self) -> None:
        """Send no bucket during backward, so that none falls between FSDP's collectives."""


def prepare_optimizer(optimizer: Optimizer) -> None:
    """Switch off fused kernels that cannot take shards. Raises ConfigError for an optimizer that cannot either."""
    if optim.needs_closure(optimizer) or isinstance(optimizer, torch.optim.Adafactor):
        raise _unsupported_error(optimizer)
    for group in optimizer.param_groups:
        if group.get("fused") and not isinstance(optimizer, torch.optim.Adam):
            group["fused"] = False  # torch has only Adam's fused kernel for shards


def replace_parameters(optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
    """Put other tensors in the place of some parameters, in the optimizer's groups and as keys of its state."""
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(param, param) for param in group["params"]]
    for old in optimizer.state.keys() & replacements.keys():
        optimizer.state[replacements[old]] = optimizer.state.pop(old)


def step_with_replication(optimizer: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an optimizer's `step` so that it can mix DTensors with ordinary tensors, which count as replicated."""
    from torch.distributed.tensor.experimental import implicit_replication

    try:
        with implicit_replication():
            return step(*args, **kwargs)
    except (RuntimeError, AssertionError, ConfigError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        detail = "" if isinstance(error, ConfigError) else f" ({error!r:.200})"
        raise _unsupported_error(optimizer, detail) from error


def _unsupported_error(optimizer: Optimizer, detail: str = "") -> ConfigError:
    return ConfigError(f"{type(optimizer).__name__} cannot be combined with shard{detail}. AdamW and SGD can.")
