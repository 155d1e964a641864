"""First values for a model that was built on the `meta` device, made one block at a time."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.errors import ConfigError, some_of
from dtrain.estimator import Estimator
from dtrain.model import blocks, finetune
from dtrain.storage.module_state import plain_state
from dtrain.utils import private, seeding

_ODD = 0xA5  # a byte


def filler(estimator: Estimator, weights: Mapping[str, Any]) -> Callable[[nn.Module], None]:
    """What replaces the tensors on `meta` in any part of the estimator's modules. The model will load `weights`."""
    modules = [module for module in estimator.modules().values() if any(t.is_meta for _, t in _tensors(module))]
    own = plain_state(estimator.model) if modules else {}
    loaded, made = {own[key] for key in finetune.what_fits(weights, own)}, dict[Tensor, Tensor]()
    initializers = [_Initializer(module, estimator.ctx.random_seed + n, loaded) for n, module in enumerate(modules)]

    def fill(part: nn.Module) -> None:
        for layer, key, tensor in _slots(part) if modules else ():
            if tensor.is_meta:
                if tensor not in made:
                    made[tensor] = _like(tensor, next(i for i in initializers if tensor in i.names).value(tensor))
                setattr(layer, key, made[tensor])

    return fill


class _Initializer:
    """Owns a copy of a module on `meta`, in which one block at a time is given memory and initialised.

    Each layer's `reset_parameters` runs, and then those of the modules around it, and any `_init_weights(layer)` that
    they have. The values depend on the seed and the model alone. Those that are `loaded` later are zeros.
    """

    def __init__(self, module: nn.Module, seed: int, loaded: Collection[Tensor]) -> None:
        self._seed, self._loaded = seed, loaded
        self.names = {tensor: name for name, tensor in _tensors(module) if tensor.is_meta}
        self._copy = deepcopy(module)
        self._block: str | None = None
        self._values: dict[str, Tensor] = {}  # of that block, by name
        self._blocks = list(blocks.find({"model": module}))

    def value(self, tensor: Tensor) -> Tensor:
        if tensor in self._loaded:
            return torch.zeros_like(tensor, device="cpu")
        if (block := self._block_of(name := self.names[tensor])) != self._block:
            self._block, self._values = block, {}
            self._values = self._initialised(block)
        return self._values.pop(name)

    def _block_of(self, name: str) -> str:
        return next((block for block in self._blocks if name.startswith(f"{block}.")), "")

    def _initialised(self, block: str) -> dict[str, Tensor]:
        wanted = {name for own, name in self.names.items() if own not in self._loaded and self._block_of(name) == block}
        blank = {tensor: _blank(tensor) for name, tensor in _tensors(self._copy) if name in wanted}
        slots = [slot for slot in _slots(self._copy) if slot[2] in blank]
        for layer, key, tensor in slots:
            setattr(layer, key, blank[tensor])
        with seeding.undisturbed(), torch.no_grad():
            seeding.seed(seeding.derive(self._seed, "meta", block))
            for layer in _reset(self._copy, {layer for layer, _, _ in slots}):
                for adapter in layer.lora_A if hasattr(layer, "reset_lora_parameters") else ():  # peft's start at 0
                    layer.reset_lora_parameters(adapter, True)
        values = {name: tensor.detach() for name, tensor in _tensors(self._copy) if name in wanted}
        for layer, key, tensor in slots:
            setattr(layer, key, tensor)
        if unset := [name for name, value in values.items() if _is_blank(value)]:
            raise ConfigError(
                f"The model is built on the meta device, and nothing gives {some_of(unset)} a value. Set that in a"
                " reset_parameters method of its module, or load it by init_from."
            )
        return values


def _reset(module: nn.Module, owners: Collection[nn.Module]) -> list[Any]:
    """Initialise those of these layers that are in the module, and the modules around them. Returns all of those."""
    inside = [layer for child in module.children() for layer in _reset(child, owners)]
    inside += [module] * bool(inside or module in owners)
    if inside and (reset := private.reset_method(module)):
        reset()
    if (each := private.layer_initializer(module)) and inspect.signature(each).parameters:
        for layer in inside:
            each(layer)
    return inside


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _slots(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    return [
        (layer, key, tensor)
        for layer in module.modules()
        for key, tensor in (private.parameter_table(layer) | private.buffer_table(layer)).items()
        if tensor is not None
    ]


def _like(tensor: Tensor, value: Tensor) -> Tensor:
    return nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value


def _blank(tensor: Tensor) -> Tensor:
    """Filled with what no initialiser would choose."""
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    blank.fill_(math.nan) if blank.is_floating_point() else blank.view(-1).view(torch.uint8).fill_(_ODD)
    return _like(tensor, blank)


def _is_blank(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return bool(tensor.numel()) and bool((tensor.view(-1).view(torch.uint8) == _ODD).all())
