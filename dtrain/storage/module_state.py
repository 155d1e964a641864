"""A module's state dict under the keys of the bare module, whether it is compiled, wrapped or sharded."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from dtrain.storage.references import sharded_like
from dtrain.utils import private


def strip_compile_prefix(name: str) -> str:
    """A parameter's name without the level that torch.compile adds."""
    return name.replace(private.COMPILED_PREFIX, "")


def _unwrapped_keys(module: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Map each key of a state dict to itself without the levels that torch.compile and the parallel wrappers add."""
    wrappers = nn.DataParallel | nn.parallel.DistributedDataParallel | torch.optim.swa_utils.AveragedModel
    wrapper_levels = {
        f"{name}.{child_name}".lstrip(".")
        for name, submodule in module.named_modules(remove_duplicate=False)
        for child_name, _ in submodule.named_children()
        if child_name == "module" and isinstance(submodule, wrappers)
    }
    unwrapped = {}
    for key in keys:
        parts = key.split(".")
        kept = (part for depth, part in enumerate(parts, 1) if ".".join(parts[:depth]) not in wrapper_levels)
        unwrapped[key] = strip_compile_prefix(".".join(kept))
    return unwrapped


def unwrapped_state_dict(module: nn.Module) -> dict[str, Any]:
    """The module's state dict without wrappers' levels in its keys. The values are the live tensors, not copies."""
    state = module.state_dict(keep_vars=True)
    return {unwrapped: state[key] for key, unwrapped in _unwrapped_keys(module, state).items()}


def load_unwrapped_state_dict(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    """Load a state dict with unwrapped keys into a module that may be compiled, wrapped or sharded."""
    live_state = module.state_dict()
    live_keys = {unwrapped: key for key, unwrapped in _unwrapped_keys(module, live_state).items()}
    renamed = OrderedDict[str, Any]()
    for key, value in state.items():
        live_key = live_keys.get(key, key)
        renamed[live_key] = sharded_like(value, live_state.get(live_key))
    vars(renamed).update(vars(live_state))  # the modules' version numbers
    module.load_state_dict(renamed, strict=strict)
