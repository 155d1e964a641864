"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dtrain.engine.patching import wrap
from dtrain.engine.rescue import SMALL

Slot = tuple[dict[str, Any], str, Any]  # where a layer keeps a tensor, and the tensor


def checkpoint_activations(blocks: Iterable[nn.Module], layers: Iterable[nn.Module], undo: ExitStack) -> None:
    for block in blocks:
        wrap(block, "forward", partial(_checkpointed, block), undo)
    for config in (getattr(layer, "config", None) for layer in layers):
        if config is not None and getattr(config, "use_cache", False):  # each token would enter the cache twice
            config.use_cache = False
            undo.callback(setattr, config, "use_cache", True)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    first: list[Slot] = []
    for layer in block.modules():
        buffers = layer.named_buffers(recurse=False)
        first += [(layer._buffers, name, buffer.clone()) for name, buffer in buffers if buffer.numel() <= SMALL]
        first += [(vars(layer), name, value) for name, value in vars(layer).items() if isinstance(value, Tensor)]
    contexts: Any = {"context_fn": lambda: (nullcontext(), _StandIns(first))} if first else {}
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **contexts)


class _StandIns:
    """The second run starts from the buffers and attributes that the first did, and its changes do not count."""

    def __init__(self, first: list[Slot]) -> None:
        self._first = first

    def __enter__(self) -> None:
        self._live = [(table, name, table.get(name)) for table, name, _ in self._first]
        for table, name, tensor in self._first:
            table[name] = tensor if tensor.requires_grad else tensor.clone()

    def __exit__(self, *_: Any) -> None:
        for table, name, tensor in self._live:
            table[name] = tensor
