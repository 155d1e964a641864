"""BatchNorm whose statistics are those of all ranks' samples, on any back end and device."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.cluster.local import Cluster


class _Sum(torch.autograd.Function):
    """The sum over ranks. Every rank's loss depends on it, so its gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cluster: Cluster) -> Tensor:
        ctx.cluster = cluster
        cluster.start_sum(total := tensor.clone(memory_format=torch.contiguous_format))()
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.cluster), None


@contextmanager
def synchronised(layers: Iterable[nn.Module], cluster: Cluster) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in layers:
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) and "forward" not in vars(layer):
                vars(layer)["forward"] = partial(_forward, layer, cluster)
                undo.callback(vars(layer).pop, "forward")
        yield


def _forward(layer: Any, cluster: Cluster, x: Tensor) -> Tensor:
    if not layer.training:
        return type(layer).forward(layer, x)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    var, mean = (moment.double() for moment in torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0))
    own = torch.stack([torch.ones_like(mean), mean, var + mean**2]) * (x.numel() // x.shape[1])
    count, first, second = _Sum.apply(own, cluster)
    mean = first / count
    var = (second / count - mean**2).clamp(min=0)
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            weight = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
            layer.running_mean += weight * (mean - layer.running_mean)
            layer.running_var += weight * (var * count / (count - 1) - layer.running_var)
    scale = (var + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
    shape = (-1, *[1] * (x.ndim - 2))
    y = (wide - mean.to(wide.dtype).view(shape)) * scale.to(wide.dtype).view(shape)
    return (y if layer.bias is None else y + layer.bias.view(shape)).to(x.dtype)
