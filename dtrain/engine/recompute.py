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
    first = {
        (layer, name): buffer.clone()
        for layer in block.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if buffer.numel() <= SMALL
    }
    contexts: Any = {"context_fn": lambda: (nullcontext(), _StandIns(first))} if first else {}
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **contexts)


class _StandIns:
    """The second run starts from the buffers that the first did, and its changes to them do not count."""

    def __init__(self, buffers: dict[tuple[nn.Module, str], Tensor]) -> None:
        self._first = buffers

    def __enter__(self) -> None:
        self._live = {(layer, name): layer._buffers[name] for layer, name in self._first}
        for (layer, name), buffer in self._first.items():
            layer._buffers[name] = buffer.clone()

    def __exit__(self, *_: Any) -> None:
        for (layer, name), buffer in self._live.items():
            layer._buffers[name] = buffer
