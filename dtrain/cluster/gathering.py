"""`dt.gather`, for losses that compare the samples of a batch with each other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.cluster.local import Cluster


class AllReduce(torch.autograd.Function):
    """A differentiable sum over the ranks. Every rank's loss depends on it, so its gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cluster: Cluster) -> Tensor:
        ctx.cluster = cluster
        cluster.forward_all_reduces += 1
        return _sum_over_ranks(tensor, cluster)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.cluster.backward_all_reduces += 1
        if torch.is_grad_enabled():  # the gradient will be differentiated too, as for a gradient penalty
            return AllReduce.apply(grad, ctx.cluster), None
        return _sum_over_ranks(grad, ctx.cluster), None


def _sum_over_ranks(tensor: Tensor, cluster: Cluster) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    wait = cluster.start_all_reduce(total)
    wait()
    return total


@dataclass
class _Scope:
    """The cluster that `gather` takes rows from, and whether it has been called."""

    cluster: Cluster
    used: bool = False
    interceptor: Callable[[Tensor], Tensor] | None = None  # what answers in place of the ranks


_scopes = [_Scope(Cluster())]


@contextmanager
def using_cluster(cluster: Cluster, interceptor: Callable[[Tensor], Tensor] | None = None) -> Iterator[_Scope]:
    """Make `gather` take its rows from this cluster's ranks, or from an `interceptor`. Scopes can be nested."""
    _scopes.append(_Scope(cluster, interceptor=interceptor))
    try:
        yield _scopes[-1]
    finally:
        _scopes.pop()


def is_intercepted() -> bool:
    """Whether something answers `gather` in place of the ranks, as it does while gradients are cached."""
    return _scopes[-1].interceptor is not None


def gather(tensor: Tensor) -> Tensor:
    """The rows of every rank and pass, in the order of the batch, with gradients. All must make the same calls."""
    scope = _scopes[-1]
    scope.used = True
    if scope.interceptor:
        return scope.interceptor(tensor)
    cluster = scope.cluster
    if cluster.size == 1:
        return tensor
    if not tensor.requires_grad:
        parts = cluster.all_gather(tensor.to("cpu", copy=True))
        return torch.cat([part for part in parts if part is not None]).to(tensor.device)
    # Each rank puts zeros in the place of the others' rows, so the sum is the concatenation.
    row_counts = cluster.all_gather(len(tensor))
    rows_before = sum(row_counts[: cluster.rank])
    rows_after = sum(row_counts[cluster.rank + 1 :])
    padding = [0, 0] * (tensor.ndim - 1) + [rows_before, rows_after]
    upcast = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return AllReduce.apply(F.pad(upcast, padding), cluster).to(tensor.dtype)


def shadow_remaining_gathers(cluster: Cluster) -> None:
    """Take part, with no rows, in the gathers that other ranks have left.

    Call this after a validation's last batch, of which a rank may have had no part.
    """
    while any(part is not None for part in cluster.all_gather(None)):
        pass
