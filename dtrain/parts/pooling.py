"""Max-pooling before the ReLU that comes before it: the same bits both ways, and a quarter of the ReLU's work."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _has_any_global_hook

_PATTERNS = {(first, nn.ReLU, nn.MaxPool2d) for first in (nn.Conv2d, nn.BatchNorm2d)}


@contextmanager
def pooled_first(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, each plain `nn.Sequential` runs such layers in that order. Its own list of them is not changed."""
    calls = {
        module: partial(_call, module)
        for module in modules
        if isinstance(module, nn.Sequential)
        and type(module).forward is nn.Sequential.forward
        and module._compiled_call_impl is None
        and _reordered(module) != list(module)
    }
    for module, call in calls.items():
        module._compiled_call_impl = call  # where `Module.compile` puts its own, which copies and scripts leave out
    try:
        yield
    finally:
        for module, call in calls.items():
            if module._compiled_call_impl is call:
                del module._compiled_call_impl


def _call(module: nn.Sequential, input: Any) -> Any:
    """Decided at each call, since hooks come and go. A compiler or an exporter sees the model as it was written."""
    if torch.compiler.is_compiling() or _has_any_global_hook() or additions(module):
        return module._call_impl(input)
    for layer in _reordered(module):
        input = layer(input)
    return input


def _reordered(module: nn.Sequential) -> list[nn.Module]:
    layers = list(module)
    kinds = tuple(map(type, layers))
    for at in range(len(layers) - 2):
        if kinds[at : at + 3] in _PATTERNS:
            _, relu, pool = three = layers[at : at + 3]
            if not (pool.return_indices or any(map(additions, three))):
                layers[at + 1 : at + 3] = pool, relu
    return layers


def additions(layer: nn.Module) -> list[Any]:
    """The hooks on a layer's passes, and any `forward` of its own."""
    tables = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    own = [vars(layer)["forward"]] if "forward" in vars(layer) else []
    return [hook for table in tables for hook in table.values()] + own
