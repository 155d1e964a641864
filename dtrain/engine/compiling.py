"""torch.compile, in place, so that the model keeps its keys and its type."""

from contextlib import ExitStack

from torch import nn


def compile_model(model: nn.Module, mode: str, undo: ExitStack) -> None:
    for module in model.values() if isinstance(model, nn.ModuleDict) else [model]:
        _compile(module, mode, undo)


def _compile(module: nn.Module, mode: str, undo: ExitStack) -> None:
    before = dict(vars(module))
    module.compile(mode=mode)
    for name, value in vars(module).items():
        if name not in before:
            undo.callback(vars(module).pop, name)
        elif value is not before[name]:
            undo.callback(vars(module).update, {name: before[name]})
