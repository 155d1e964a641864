"""torch.compile, in place, so that the model keeps its keys and its type."""

from contextlib import ExitStack

import torch
from torch import nn

from dtrain.utils import private


def compile_model(model: nn.Module, mode: str, undo: ExitStack) -> None:
    """Compile the model, or each module of a ModuleDict, until `undo` closes."""
    modules = model.values() if isinstance(model, nn.ModuleDict) else [model]
    for module in modules:
        _compile_module(module, mode, undo)


def _compile_module(module: nn.Module, mode: str, undo: ExitStack) -> None:
    """Compile a module in place, even with a `forward` of torch's such as Sequential's, which torch 2.11 skips."""
    before = dict(vars(module))
    if str(getattr(module.forward, "__module__", "")).startswith("torch."):
        private.compile_whole_call(module, lambda call: torch.compile(call, mode=mode))
    else:
        module.compile(mode=mode)
    for name, value in vars(module).items():
        if name not in before:
            undo.callback(vars(module).pop, name)
        elif value is not before[name]:
            undo.callback(vars(module).update, {name: before[name]})
