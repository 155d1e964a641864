"""Two things that must hold of the weights: they are finite, and every rank has the same."""

import torch
from torch import nn

from dtrain.cluster import shards
from dtrain.cluster.local import Cluster
from dtrain.errors import Error, some_of
from dtrain.estimator import Estimator


def _trained(estimator: Estimator) -> dict[str, nn.Parameter]:
    params = estimator.named_parameters()
    return {name: param for name, param in params.items() if param.requires_grad or param.grad is not None} or params


@torch.no_grad()
def non_finite(estimator: Estimator) -> str:
    """The names of the parameters that are not finite, and of the buffers that are NaN; a mask may be infinite."""
    params = {name: shards.local(param) for name, param in _trained(estimator).items()}
    sums = [p.sum(dtype=torch.promote_types(p.dtype, torch.float32)).isfinite() for p in params.values()]
    names = [name for name, fine in zip(params, torch.stack(sums).tolist(), strict=True) if not fine]
    for module in estimator.modules().values():
        names += [
            name for name, buffer in module.named_buffers() if buffer.is_floating_point() and buffer.isnan().any()
        ]
    return some_of(names)


@torch.no_grad()
def check_replicas(estimator: Estimator, cluster: Cluster) -> None:
    """Raise unless the ranks' parameters agree, allowing for the last bits of different processors."""
    if cluster.size == 1:
        return
    params = {name: param for name, param in _trained(estimator).items() if not shards.is_sharded(param)}
    if not params:
        return
    wide = (p.to(torch.promote_types(p.dtype, torch.float32)) for p in params.values())
    chiefs, *others = cluster.exchange(
        torch.stack([torch.stack([p.norm(), p.sum().abs()]).double() for p in wide]).cpu()
    )
    for rank, theirs in enumerate(others, 1):
        apart = ((theirs - chiefs).abs() > 1e-4 * chiefs.sum(1, keepdim=True)).any(1).tolist()
        if any(apart):
            raise Error(
                f"Ranks 0 and {rank} hold different values of {list(params)[apart.index(True)]} at step"
                f" {estimator.progress.step}. Look for code that changes weights or commands on some ranks only."
            )
