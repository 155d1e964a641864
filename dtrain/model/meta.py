"""Initial values for a model that was built on the `meta` device, made one block at a time."""

import inspect
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtrain import log
from dtrain.errors import ConfigError, join_names
from dtrain.estimator import Estimator
from dtrain.model import blocks, finetune
from dtrain.model.build_trace import BuildTrace, is_uninitialized, uninitialized
from dtrain.storage.module_state import unwrapped_state_dict
from dtrain.utils import private, seeding


class _Slot(NamedTuple):
    """A parameter or buffer, and the attribute that holds it. A tied tensor has several slots."""

    layer: nn.Module
    key: str
    tensor: Tensor


def make_materializer(
    estimator: Estimator, weights: Mapping[str, Any], trace: BuildTrace
) -> Callable[[nn.Module], None]:
    """A function that replaces the tensors on `meta` in any part of the estimator's modules with real ones.

    `weights` are those that the model will load afterwards, and that so need no initial values. `trace` has
    watched the modules being built.
    """
    meta_modules = [module for module in estimator.modules().values() if _has_meta_tensor(module)]
    state = unwrapped_state_dict(estimator.model) if meta_modules else {}
    to_be_loaded = {state[key] for key in finetune.matching_weights(weights, state)}
    initializers = [
        _Initializer(module, estimator.ctx.random_seed + index, to_be_loaded, trace)
        for index, module in enumerate(meta_modules)
    ]
    names = {tensor: name for initializer in initializers for tensor, name in initializer.names.items()}
    if unseen := [name for tensor, name in names.items() if tensor not in to_be_loaded and not trace.has(tensor)]:
        log.model.warning(
            "Only reset_parameters initialises %s, and anything that __init__ did is lost. Make the model in"
            " build_model, under torch.device('meta').",
            join_names(unseen),
        )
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
    they have. A tensor that the build has set in another way gets its value from the `trace` instead. The values depend
    on the seed and the model alone. Tensors that are `to_be_loaded` get zeros.
    """

    def __init__(self, module: nn.Module, seed: int, to_be_loaded: Collection[Tensor], trace: BuildTrace) -> None:
        self._seed = seed
        self._to_be_loaded = to_be_loaded
        self._trace = trace
        self._in_torch_layers = {slot.tensor for slot in _slots(module) if _resets_when_built(slot.layer)}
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
        originals = {
            name: tensor
            for tensor, name in self.names.items()
            if tensor not in self._to_be_loaded and self._block_of(name) == block
        }
        allocated = {
            tensor: _wrap_like(tensor, uninitialized(tensor.shape, tensor.dtype))
            for name, tensor in _named_tensors(self._copy)
            if name in originals
        }
        slots = [slot for slot in _slots(self._copy) if slot.tensor in allocated]
        for layer, key, tensor in slots:
            setattr(layer, key, allocated[tensor])
        with seeding.fork_rng(), torch.no_grad():
            seeding.seed(seeding.derive_seed(self._seed, "meta", block))
            for layer in _reset_parameters(self._copy, {slot.layer for slot in slots}):
                _reset_lora_adapters(layer)
        values = {name: tensor.detach() for name, tensor in _named_tensors(self._copy) if name in originals}
        for layer, key, tensor in slots:  # back to `meta`
            setattr(layer, key, tensor)
        for name, tensor in originals.items():
            values[name] = self._choose_value(tensor, values[name])
        if unset := [name for name, value in values.items() if is_uninitialized(value)]:
            raise ConfigError(
                f"The model is built on the meta device, and nothing gives {join_names(unset)} a value. Set that in a"
                " reset_parameters method of its module, or load it by init_from."
            )
        return values

    def _choose_value(self, tensor: Tensor, reset_value: Tensor) -> Tensor:
        """The value that the build would have given a real tensor, if that is more than its reset gives."""
        last = self._trace.last_write(tensor)
        if last is None:
            return reset_value
        # A tensor that a module has only made, perhaps of zeros, is meant to be set by its reset.
        is_overwritten = not last.in_reset and (last.in_place or tensor in self._in_torch_layers)
        if not (is_overwritten or is_uninitialized(reset_value)):
            return reset_value
        traced = self._trace.replay(tensor, self._seed)
        return reset_value if is_uninitialized(traced) else traced.contiguous()


def _resets_when_built(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.") and private.reset_method(layer) is not None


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
