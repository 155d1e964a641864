"""BatchNorm whose statistics are those of all ranks' samples, on any back end and device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtrain.cluster.gathering import Sum
from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError

KINDS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
COMPARE_CALLS = 32  # after so many calls of layers, the ranks compare which layers those were


class SharedStatistics(TorchFunctionMode):
    """Stands in for `F.batch_norm` inside a layer's own `forward`, which a subclass may have added an activation to."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.cluster = cluster
        self.enabled = False  # only in a training step in which every rank has its passes
        self._called: list[int] = []  # the layers' numbers, since the last comparison
        self._note_uncompiled = torch.compiler.disable(self._note_call)  # or each length of that list is compiled

    @contextmanager
    def on(self, layers: Iterable[nn.Module]) -> Iterator["SharedStatistics"]:
        with ExitStack() as undo:
            for number, layer in enumerate(layers):
                if isinstance(layer, KINDS) and "forward" not in vars(layer):
                    vars(layer)["forward"] = partial(self._forward, layer, number)
                    undo.callback(vars(layer).pop, "forward")
            yield self

    def _forward(self, layer: nn.Module, number: int, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.enabled and layer.training):
            return type(layer).forward(layer, *args, **kwargs)
        self._note_uncompiled(number)
        with self:
            return type(layer).forward(layer, *args, **kwargs)

    def _note_call(self, number: int) -> None:
        """Raises ConfigError if the ranks call different layers, whose sums would be mixed if their widths agree."""
        self._called.append(number)
        if len(self._called) < COMPARE_CALLS:
            return
        called, self._called = self._called, []
        if any(theirs != called for theirs in self.cluster.exchange(called)):
            raise ConfigError(
                "The ranks have called different BatchNorm layers, whose statistics they share. Call each layer on"
                " every rank, with no rows if need be, or set sync_bn = false."
            )

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if function is F.batch_norm else function)(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> "SharedStatistics":
        """A copy of the model, such as a hook's average, is not in step with the other ranks."""
        return SharedStatistics(Cluster())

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
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        count, first, second = Sum.apply(_moments(wide), self.cluster)
        mean = first / count.clamp(min=1)
        var = (second / count.clamp(min=1) - mean**2).clamp(min=0)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                rate = momentum * count.clamp(max=1)  # 0 if no rank had a row
                running_mean += rate * (mean - running_mean)
                running_var += rate * (var * count / (count - 1) - running_var)
        scale = (var + eps).rsqrt() * (1 if weight is None else weight)
        shape = (-1, *[1] * (x.ndim - 2))
        y = (wide - mean.to(wide.dtype).view(shape)) * scale.to(wide.dtype).view(shape)
        return (y if bias is None else y + bias.view(shape)).to(x.dtype)


def _moments(x: Tensor) -> Tensor:
    """For each channel: the number of values, their sum, and the sum of their squares."""
    others = [0, *range(2, x.ndim)]
    if not x.numel():
        return x.sum(others).double().expand(3, -1)  # zeros, through which the backward pass still goes
    var, mean = (moment.double() for moment in torch.var_mean(x, others, correction=0))
    return torch.stack([torch.ones_like(mean), mean, var + mean**2]) * (x.numel() // x.shape[1])
