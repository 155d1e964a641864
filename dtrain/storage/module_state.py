"""A module's state under its plain names, whether it is compiled, wrapped or sharded."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dtrain.storage.references import sharded_like
from dtrain.utils import private


def uncompiled(name: str) -> str:
    """A parameter's name without the level that torch.compile adds."""
    return name.replace(private.COMPILED_PREFIX, "")


def _plain_names(module: nn.Module, keys: Any) -> dict[str, str]:
    """Each key, less the levels that torch.compile and the parallel wrappers add."""
    wrappers = nn.DataParallel | nn.parallel.DistributedDataParallel | torch.optim.swa_utils.AveragedModel
    levels = {
        f"{name}.{inner}".lstrip(".")
        for name, child in module.named_modules(remove_duplicate=False)
        for inner, _ in child.named_children()
        if inner == "module" and isinstance(child, wrappers)
    }
    names = {}
    for key in keys:
        parts = key.split(".")
        names[key] = uncompiled(".".join(part for i, part in enumerate(parts, 1) if ".".join(parts[:i]) not in levels))
    return names


def plain_state(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True)
    return {plain: state[key] for key, plain in _plain_names(module, state).items()}


def load_plain_state(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    own = module.state_dict()
    wrapped = {plain: key for key, plain in _plain_names(module, own).items()}
    named = ((wrapped.get(key, key), value) for key, value in state.items())
    renamed = OrderedDict((key, sharded_like(value, own.get(key))) for key, value in named)
    vars(renamed).update(vars(own))  # the modules' version numbers
    module.load_state_dict(renamed, strict=strict)
