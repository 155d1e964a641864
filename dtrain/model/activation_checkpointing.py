"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dtrain.model.patching import wrap
from dtrain.model.preserving import SMALL_BUFFER, refill
from dtrain.state import walker
from dtrain.state.kinds import is_framework_code
from dtrain.utils import nests, private, seeding


def checkpoint_activations(
    blocks: Collection[nn.Module], layers: Iterable[nn.Module], device: torch.device, undo: ExitStack
) -> None:
    generators = _generators(blocks)
    for block in blocks:
        wrap(block, "forward", _Checkpointed(block, device, generators), undo)
    for config in (getattr(layer, "config", None) for layer in layers):
        if config is not None and getattr(config, "use_cache", False):  # each token would enter the cache twice
            config.use_cache = False
            undo.callback(setattr, config, "use_cache", True)


def _generators(blocks: Collection[nn.Module]) -> list[Any]:
    """Those among the blocks' attributes, and those that their layers' classes hold or name as globals."""
    classes = {type(layer) for block in blocks for layer in block.modules()}
    members = [list(vars(base).values()) for cls in classes for base in cls.__mro__ if not is_framework_code(base)]
    rules = walker.Rules(stop=lambda cls: issubclass(cls, type), code=True)
    return list(walker.Graph({"blocks": list(blocks), "code": members}, rules).instances(seeding.GENERATORS))


class _Checkpointed:
    """Stands around a block's `forward`. `generators` are those that the blocks' code and attributes lead to."""

    def __init__(self, block: nn.Module, device: torch.device, generators: list[Any]) -> None:
        self._block, self._device, self._generators = block, device, generators
        attributes = (value for layer in block.modules() for value in vars(layer).values())
        self._has_state = bool(generators) or any(isinstance(own, Tensor) for own in (*block.buffers(), *attributes))
        self._eagerly = torch.compiler.disable(self._with_replay)

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling() and not self._has_state:  # a compiled graph repeats its own draws
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        return self._eagerly(forward, args, kwargs)

    def _with_replay(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        replay = _Replay(self._block, self._device, [*self._generators, *nests.leaves([args, kwargs])])
        return checkpoint(
            partial(forward, **kwargs),
            *args,
            use_reentrant=False,
            preserve_rng_state=False,  # torch would look for the device among the positional tensors
            context_fn=lambda: (nullcontext(), replay),
        )


class _Replay:
    """Inside, a block has the attributes, small buffers and random streams of the time when this was made.

    What it changes of them does not count. `others` may include generators that are not the block's own attributes.
    """

    def __init__(self, block: nn.Module, device: torch.device, others: list[Any]) -> None:
        self._device, self._random = device, seeding.get_state(device)
        self._attributes = [(vars(layer), dict(vars(layer))) for layer in block.modules()]
        self._buffers = [(table, _copied(table)) for table in map(private.buffer_table, block.modules())]
        held = [*others, *(value for table, _ in self._attributes for value in table.values())]
        self._generators = [(own, seeding.state_of(own)) for own in held if isinstance(own, seeding.GENERATORS)]

    def __enter__(self) -> None:
        self._undo = undo = ExitStack()
        for table, first in [*self._attributes, *((table, _copied(first)) for table, first in self._buffers)]:
            undo.callback(refill, table, dict(table.items()))
            refill(table, first)
        for generator, state in self._generators:
            undo.callback(seeding.restore, generator, seeding.state_of(generator))
            seeding.restore(generator, state)
        undo.enter_context(seeding.undisturbed(self._device))
        seeding.set_state(self._random, self._device)

    def __exit__(self, *_: Any) -> None:
        self._undo.close()


def _copied(buffers: dict[str, Any]) -> dict[str, Any]:
    return {name: buffer.clone() if _is_small(buffer) else buffer for name, buffer in buffers.items()}


def _is_small(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.numel() <= SMALL_BUFFER and not buffer.requires_grad
