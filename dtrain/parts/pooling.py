"""Max-pooling before the ReLU that comes before it: the same bits both ways, and a quarter of the ReLU's work."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.module import _has_any_global_hook

_PATTERNS = {(first, nn.ReLU, nn.MaxPool2d) for first in (nn.Conv2d, nn.BatchNorm2d)}


@contextmanager
def pooled_first(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, each plain `nn.Sequential` runs such layers in that order. Its own list of them is not changed."""
    changed = [
        module
        for module in dict.fromkeys(modules)
        if isinstance(module, nn.Sequential)
        and getattr(module.forward, "__func__", None) is nn.Sequential.forward
        and _reordered(module) != list(module)
    ]
    for module in changed:
        vars(module)["forward"] = partial(_forward, module)
    try:
        yield
    finally:
        for module in changed:
            vars(module).pop("forward", None)


def _forward(module: nn.Sequential, input: Any) -> Any:
    for layer in _reordered(module):  # each time, since hooks come and go
        input = layer(input)
    return input


def _reordered(module: nn.Sequential) -> list[nn.Module]:
    layers = list(module)
    kinds = tuple(map(type, layers))
    for at in range(len(layers) - 2):
        if kinds[at : at + 3] in _PATTERNS:
            _, relu, pool = three = layers[at : at + 3]
            if not (pool.return_indices or _has_any_global_hook() or any(map(_is_watched, three))):
                layers[at + 1 : at + 3] = pool, relu
    return layers


def _is_watched(layer: nn.Module) -> bool:
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return any(hooks) or "forward" in vars(layer)
