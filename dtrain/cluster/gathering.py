"""`dt.gather`, for losses that compare the samples of a batch with each other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.cluster.local import Cluster


class Sum(torch.autograd.Function):
    """The sum over ranks. Every rank's loss depends on it, so its gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cluster: Cluster) -> Tensor:
        ctx.cluster = cluster
        cluster.forward_sums += 1
        return _summed(tensor, cluster)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.cluster.backward_sums += 1
        differentiable = torch.is_grad_enabled()  # as for a gradient penalty
        return Sum.apply(grad, ctx.cluster) if differentiable else _summed(grad, ctx.cluster), None


def _summed(tensor: Tensor, cluster: Cluster) -> Tensor:
    cluster.start_sum(total := tensor.clone(memory_format=torch.contiguous_format))()
    return total


@dataclass
class _Scope:
    cluster: Cluster
    used: bool = False


_scopes = [_Scope(Cluster())]


@contextmanager
def over(cluster: Cluster) -> Iterator[_Scope]:
    """Inside, `gather` takes from this cluster's ranks."""
    _scopes.append(_Scope(cluster))
    try:
        yield _scopes[-1]
    finally:
        _scopes.pop()


def gather(tensor: Tensor) -> Tensor:
    """Every rank's rows, in the order of the batch, with gradients. All ranks must call it alike."""
    scope = _scopes[-1]
    cluster, scope.used = scope.cluster, True
    if cluster.size == 1:
        return tensor
    if not tensor.requires_grad:
        parts = cluster.exchange(tensor.to("cpu", copy=True))
        return torch.cat([part for part in parts if part is not None]).to(tensor.device)
    rows = cluster.exchange(len(tensor))
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    padding = [0, 0] * (tensor.ndim - 1) + [sum(rows[: cluster.rank]), sum(rows[cluster.rank + 1 :])]
    return Sum.apply(F.pad(wide, padding), cluster).to(tensor.dtype)


def stand_by(cluster: Cluster) -> None:
    """After a validation's last batch, of which a rank may have had no part: add no rows to the others' gathers."""
    while any(part is not None for part in cluster.exchange(None)):
        pass
