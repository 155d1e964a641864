"""Checks that the weights are finite, and that every rank has the same."""

import torch
from torch import nn

from dtrain.cluster import shards
from dtrain.cluster.local import Cluster
from dtrain.errors import Error, join_names
from dtrain.estimator import Estimator

REPLICA_TOLERANCE = 1e-4  # relative to the size of a parameter's checksums


def _trained_parameters(estimator: Estimator) -> dict[str, nn.Parameter]:
    """The parameters that training may have changed, or all of them if there is none."""
    params = estimator.named_parameters()
    trained = {name: param for name, param in params.items() if param.requires_grad or param.grad is not None}
    return trained or params


@torch.no_grad()
def non_finite_names(estimator: Estimator) -> str:
    """The names, for a message, of the parameters that are not finite and the buffers that are NaN, or "" if none is.

    A buffer may be infinite, as a mask is.
    """
    params = {name: shards.local(param) for name, param in _trained_parameters(estimator).items()}
    finite = [param.sum(dtype=torch.promote_types(param.dtype, torch.float32)).isfinite() for param in params.values()]
    names = [name for name, is_finite in zip(params, torch.stack(finite).tolist(), strict=True) if not is_finite]
    for module in estimator.modules().values():
        names += [
            name for name, buffer in module.named_buffers() if buffer.is_floating_point() and buffer.isnan().any()
        ]
    return join_names(names)


@torch.no_grad()
def check_replicas(estimator: Estimator, cluster: Cluster) -> None:
    """Raise unless the ranks' parameters agree, allowing for the last bits of different processors."""
    if cluster.size == 1:
        return
    params = {name: param for name, param in _trained_parameters(estimator).items() if not shards.is_sharded(param)}
    if not params:
        return
    upcast = (param.to(torch.promote_types(param.dtype, torch.float32)) for param in params.values())
    checksums = torch.stack([torch.stack([param.norm(), param.sum().abs()]).double() for param in upcast])
    here = checksums.cpu()
    on_chief = cluster.broadcast(here)
    differs = ((here - on_chief).abs() > REPLICA_TOLERANCE * on_chief.sum(1, keepdim=True)).any(1).tolist()
    first_here = list(params)[differs.index(True)] if any(differs) else ""
    for rank, name in enumerate(cluster.all_gather(first_here)):
        if name:
            raise Error(
                f"Ranks 0 and {rank} hold different values of {name} at step"
                f" {estimator.progress.step}. Look for code that changes weights or commands on some ranks only,"
                " or by random draws, which differ by rank."
            )
