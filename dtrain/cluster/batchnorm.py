"""BatchNorm whose statistics are those of all ranks' samples, on any back end and device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtrain.cluster.gathering import AllReduce
from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError

LAYER_TYPES = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
CALLS_PER_COMPARISON = 32  # after so many calls of layers, the ranks compare which layers those were


def has_training_layer(layers: Iterable[nn.Module]) -> bool:
    """Whether any of the layers is a BatchNorm in training mode."""
    return any(isinstance(layer, LAYER_TYPES) and layer.training for layer in layers)


class SyncBatchNormMode(TorchFunctionMode):
    """Replaces `F.batch_norm` with a version that all-reduces the batch statistics.

    A layer's `forward` still runs, since a subclass may have added an activation to it.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.cluster = cluster
        self.enabled = False  # true only in a training step in which every rank has its passes
        self._called_layers: list[int] = []  # their indices, since the last comparison
        # If it were compiled, each length of that list would be compiled separately.
        self._record_call_eagerly = torch.compiler.disable(self._record_call)

    @contextmanager
    def patching(self, layers: Iterable[nn.Module]) -> Iterator["SyncBatchNormMode"]:
        """Patch the `forward` of each BatchNorm among `layers`, unless something else has patched it."""
        with ExitStack() as undo:
            for index, layer in enumerate(layers):
                if isinstance(layer, LAYER_TYPES) and "forward" not in vars(layer):
                    vars(layer)["forward"] = partial(self._forward, layer, index)
                    undo.callback(vars(layer).pop, "forward")
            yield self

    def _forward(self, layer: nn.Module, index: int, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.enabled and layer.training):
            return type(layer).forward(layer, *args, **kwargs)
        self._record_call_eagerly(index)
        with self:
            return type(layer).forward(layer, *args, **kwargs)

    def _record_call(self, index: int) -> None:
        """Raise ConfigError if the ranks call different layers, whose sums would be mixed if their widths agree."""
        self._called_layers.append(index)
        if len(self._called_layers) < CALLS_PER_COMPARISON:
            return
        called = self._called_layers
        self._called_layers = []
        if any(other != called for other in self.cluster.all_gather(called)):
            raise ConfigError(
                "The ranks have called different BatchNorm layers, whose statistics they share. Call each layer on"
                " every rank, with no rows if need be, or set sync_bn = false."
            )

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.batch_norm:
            function = self._batch_norm
        return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> "SyncBatchNormMode":
        """Give a copy of the model, such as a hook's average, local statistics: it is not in step with other ranks."""
        return SyncBatchNormMode(Cluster())

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """`F.batch_norm` in training mode, with the mean and variance of all ranks' samples."""
        count, total, total_of_squares = AllReduce.apply(_ChannelSums.apply(x), self.cluster)
        mean = total / count.clamp(min=1)
        var = (total_of_squares / count.clamp(min=1) - mean**2).clamp(min=0)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                rate = momentum * count.clamp(max=1)  # 0 if no rank had a row
                running_mean += rate * (mean - running_mean)
                running_var += rate * (var * count / (count - 1) - running_var)
        scale = (var + eps).rsqrt() * (1 if weight is None else weight)
        dtype = _upcast_dtype(x)
        shift = torch.zeros_like(mean) if bias is None else bias
        return _Normalize.apply(x, mean.to(dtype), scale.to(dtype), shift.to(dtype))


# These two keep only the layer's input for the backward pass, as torch's BatchNorm does. Autograd would keep several
# tensors of its size, in 32 bits. Their gradients can be differentiated again.


class _ChannelSums(torch.autograd.Function):
    """For each channel: the number of values, their sum, and the sum of their squares."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if x.numel():
            var, mean = (moment.double() for moment in torch.var_mean(x.to(_upcast_dtype(x)), _dims(x), correction=0))
        else:
            var = mean = x.new_zeros(x.shape[1], dtype=torch.float64)
        ctx.save_for_backward(x, mean.to(_upcast_dtype(x)))
        values_per_channel = x.numel() // x.shape[1]
        return torch.stack([torch.ones_like(mean), mean, var + mean**2]) * values_per_channel

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        slope = 2 * grad[2]
        at_mean = grad[1] + slope * mean  # around the mean, so that no large terms cancel in fewer bits
        slope, at_mean = (_per_channel(term.to(mean.dtype), x) for term in (slope, at_mean))
        return (x - _per_channel(mean, x)).mul_(slope).add_(at_mean).to(x.dtype)


class _Normalize(torch.autograd.Function):
    """(x - mean) * scale + shift, with one of each for every channel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        ctx.save_for_backward(x, mean, scale)
        return (x - _per_channel(mean, x)).mul_(_per_channel(scale, x)).add_(_per_channel(shift, x)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x, mean, scale = ctx.saved_tensors
        of_shift = grad.sum(_dims(x), dtype=scale.dtype)
        of_scale = (x - _per_channel(mean, x)).mul_(grad).sum(_dims(x))
        return (grad * _per_channel(scale, x)).to(x.dtype), -of_shift * scale, of_scale, of_shift


def _upcast_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _dims(x: Tensor) -> list[int]:
    """All dimensions but the channels'."""
    return [0, *range(2, x.ndim)]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))
