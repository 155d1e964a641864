"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dtrain.model.patching import wrap_method
from dtrain.model.preserving import SMALL_BUFFER_NUMEL, replace_contents
from dtrain.state import walker
from dtrain.state.kinds import is_framework_code
from dtrain.utils import nests, private, seeding


def checkpoint_activations(
    blocks: Collection[nn.Module], layers: Iterable[nn.Module], device: torch.device, undo: ExitStack
) -> None:
    """Checkpoint each block, and switch off the key-value cache in the `config` of any layer, until `undo` closes."""
    generators = _find_generators(blocks)
    for block in blocks:
        wrap_method(block, "forward", _CheckpointedForward(block, device, generators), undo)
    for layer in layers:
        config = getattr(layer, "config", None)
        if config is not None and getattr(config, "use_cache", False):  # each token would enter the cache twice
            config.use_cache = False
            undo.callback(setattr, config, "use_cache", True)


def _find_generators(blocks: Collection[nn.Module]) -> list[Any]:
    """The RNGs among the blocks' attributes, and those that their layers' classes hold or name as globals."""
    classes = {type(layer) for block in blocks for layer in block.modules()}
    members = [list(vars(base).values()) for cls in classes for base in cls.__mro__ if not is_framework_code(base)]
    rules = walker.WalkRules(stop=lambda cls: issubclass(cls, type), code=True)
    return list(walker.ObjectGraph({"blocks": list(blocks), "code": members}, rules).instances(seeding.GENERATOR_TYPES))


class _CheckpointedForward:
    """The wrapper of a block's `forward`. `generators` are the RNGs that the blocks' code and attributes lead to."""

    def __init__(self, block: nn.Module, device: torch.device, generators: list[Any]) -> None:
        self._block = block
        self._device = device
        self._generators = generators
        attributes = (value for layer in block.modules() for value in vars(layer).values())
        holds_tensors = any(isinstance(value, Tensor) for value in (*block.buffers(), *attributes))
        self._has_state = bool(generators) or holds_tensors
        self._checkpoint_eagerly = torch.compiler.disable(self._checkpoint_with_state)

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling() and not self._has_state:  # a compiled graph repeats its own draws
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        return self._checkpoint_eagerly(forward, args, kwargs)

    def _checkpoint_with_state(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Checkpoint a call so that its recomputation starts from the state that the block has now."""
        recompute = _RecomputeContext(self._block, self._device, [*self._generators, *nests.leaves([args, kwargs])])
        return checkpoint(
            partial(forward, **kwargs),
            *args,
            use_reentrant=False,
            preserve_rng_state=False,  # torch would look for the device among the positional tensors
            context_fn=lambda: (nullcontext(), recompute),
        )


class _RecomputeContext:
    """A context in which a block has the attributes, small buffers and RNG states of the time when this was made.

    What the block changes of them inside is discarded. `extra_values` may include RNGs that are not its attributes.
    """

    def __init__(self, block: nn.Module, device: torch.device, extra_values: list[Any]) -> None:
        self._device = device
        self._global_rng_state = seeding.get_state(device)
        # Each of these pairs a layer's live dict with a copy of it.
        self._attributes = [(vars(layer), dict(vars(layer))) for layer in block.modules()]
        self._buffers = [(table, _clone_small(table)) for table in map(private.buffer_table, block.modules())]
        values = [*extra_values, *(value for table, _ in self._attributes for value in table.values())]
        self._rng_states = [
            (rng, seeding.generator_state(rng)) for rng in values if isinstance(rng, seeding.GENERATOR_TYPES)
        ]

    def __enter__(self) -> None:
        undo = ExitStack()
        self._undo = undo
        buffers = [(table, _clone_small(saved)) for table, saved in self._buffers]  # it may be entered again
        for table, saved in [*self._attributes, *buffers]:
            undo.callback(replace_contents, table, dict(table.items()))
            replace_contents(table, saved)
        for rng, state in self._rng_states:
            undo.callback(seeding.restore_generator, rng, seeding.generator_state(rng))
            seeding.restore_generator(rng, state)
        undo.enter_context(seeding.fork_rng(self._device))
        seeding.set_state(self._global_rng_state, self._device)

    def __exit__(self, *_: Any) -> None:
        self._undo.close()


def _clone_small(buffers: dict[str, Any]) -> dict[str, Any]:
    """A copy of a table of buffers, with clones of the small ones."""
    return {name: buffer.clone() if _is_small(buffer) else buffer for name, buffer in buffers.items()}


def _is_small(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.numel() <= SMALL_BUFFER_NUMEL and not buffer.requires_grad
