"""Initial values for a model that was built on the `meta` device, made one block at a time."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrain.errors import ConfigError, join_names
from dtrain.estimator import Estimator
from dtrain.model import blocks, finetune
from dtrain.storage.module_state import unwrapped_state_dict
from dtrain.utils import private, seeding

_SENTINEL_BYTE = 0xA5  # marks a tensor that cannot hold NaN as uninitialised


class _Slot(NamedTuple):
    """A parameter or buffer, and the attribute that holds it. A tied tensor has several slots."""

    layer: nn.Module
    key: str
    tensor: Tensor


def make_materializer(estimator: Estimator, weights: Mapping[str, Any]) -> Callable[[nn.Module], None]:
    """A function that replaces the tensors on `meta` in any part of the estimator's modules with real ones.

    `weights` are those that the model will load afterwards, and that so need no initial values.
    """
    meta_modules = [module for module in estimator.modules().values() if _has_meta_tensor(module)]
    state = unwrapped_state_dict(estimator.model) if meta_modules else {}
    to_be_loaded = {state[key] for key in finetune.matching_weights(weights, state)}
    initializers = [
        _Initializer(module, estimator.ctx.random_seed + index, to_be_loaded)
        for index, module in enumerate(meta_modules)
    ]
    replacements: dict[Tensor, Tensor] = {}  # so that tied weights stay tied

    def materialize(module: nn.Module) -> None:
        if not meta_modules:
            return
        for layer, key, tensor in _slots(module):
            if not tensor.is_meta:
                continue
            if tensor not in replacements:
                initializer = next(candidate for candidate in initializers if tensor in candidate.names)
                replacements[tensor] = _wrap_like(tensor, initializer.take_value(tensor))
            setattr(layer, key, replacements[tensor])

    return materialize


class _Initializer:
    """Computes the initial values of a module on `meta`, in a copy of it in which one block at a time has memory.

    Each layer's `reset_parameters` runs, and then those of the modules around it, and any `_init_weights(layer)` that
    they have. The values depend on the seed and the model alone. Tensors that are `to_be_loaded` get zeros.
    """

    def __init__(self, module: nn.Module, seed: int, to_be_loaded: Collection[Tensor]) -> None:
        self._seed = seed
        self._to_be_loaded = to_be_loaded
        self.names = {tensor: name for name, tensor in _named_tensors(module) if tensor.is_meta}
        self._copy = deepcopy(module)
        self._current_block: str | None = None
        self._values: dict[str, Tensor] = {}  # of the current block, by name
        self._block_names = list(blocks.find({"model": module}))

    def take_value(self, tensor: Tensor) -> Tensor:
        """The initial value of one of the module's tensors, on the CPU. Ask once for each."""
        if tensor in self._to_be_loaded:
            return torch.zeros_like(tensor, device="cpu")
        name = self.names[tensor]
        block = self._block_of(name)
        if block != self._current_block:
            self._current_block = block
            self._values = {}  # free the last block's before making the next one's
            self._values = self._initialize_block(block)
        return self._values.pop(name)

    def _block_of(self, name: str) -> str:
        """The name of the block that holds a tensor, or "" if it lies in none."""
        return next((block for block in self._block_names if name.startswith(f"{block}.")), "")

    def _initialize_block(self, block: str) -> dict[str, Tensor]:
        """The initial values of a block's tensors, by name. Raises ConfigError if nothing sets one of them."""
        names = {
            name
            for tensor, name in self.names.items()
            if tensor not in self._to_be_loaded and self._block_of(name) == block
        }
        allocated = {
            tensor: _uninitialized_like(tensor) for name, tensor in _named_tensors(self._copy) if name in names
        }
        slots = [slot for slot in _slots(self._copy) if slot.tensor in allocated]
        for layer, key, tensor in slots:
            setattr(layer, key, allocated[tensor])
        with seeding.fork_rng(), torch.no_grad():
            seeding.seed(seeding.derive_seed(self._seed, "meta", block))
            for layer in _reset_parameters(self._copy, {slot.layer for slot in slots}):
                _reset_lora_adapters(layer)
        values = {name: tensor.detach() for name, tensor in _named_tensors(self._copy) if name in names}
        for layer, key, tensor in slots:  # back to `meta`
            setattr(layer, key, tensor)
        if unset := [name for name, value in values.items() if _is_uninitialized(value)]:
            raise ConfigError(
                f"The model is built on the meta device, and nothing gives {join_names(unset)} a value. Set that in a"
                " reset_parameters method of its module, or load it by init_from."
            )
        return values


def _reset_parameters(module: nn.Module, layers: Collection[nn.Module]) -> list[nn.Module]:
    """Initialise those of these layers that are in the module, and the modules around them. Returns all of those."""
    affected = [layer for child in module.children() for layer in _reset_parameters(child, layers)]
    if affected or module in layers:
        affected.append(module)
        if reset := private.reset_method(module):
            reset()
    init_weights = private.layer_initializer(module)
    if init_weights and inspect.signature(init_weights).parameters:
        for layer in affected:
            init_weights(layer)
    return affected


def _reset_lora_adapters(layer: Any) -> None:
    """Initialise a peft layer's adapters in peft's way, so that they add nothing at first."""
    if hasattr(layer, "reset_lora_parameters"):
        for adapter in layer.lora_A:
            layer.reset_lora_parameters(adapter, True)


def _named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _has_meta_tensor(module: nn.Module) -> bool:
    return any(tensor.is_meta for _, tensor in _named_tensors(module))


def _slots(module: nn.Module) -> list[_Slot]:
    return [
        _Slot(layer, key, tensor)
        for layer in module.modules()
        for key, tensor in (private.parameter_table(layer) | private.buffer_table(layer)).items()
        if tensor is not None
    ]


def _wrap_like(tensor: Tensor, value: Tensor) -> Tensor:
    """`value`, as a Parameter if `tensor` is one."""
    return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value


def _uninitialized_like(tensor: Tensor) -> Tensor:
    """A CPU tensor of this shape and dtype, filled with what no initialiser would choose."""
    value = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if value.is_floating_point():
        value.fill_(math.nan)
    else:
        value.view(-1).view(torch.uint8).fill_(_SENTINEL_BYTE)
    return _wrap_like(tensor, value)


def _is_uninitialized(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return bool(tensor.numel()) and bool((tensor.view(-1).view(torch.uint8) == _SENTINEL_BYTE).all())
