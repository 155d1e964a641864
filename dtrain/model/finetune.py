"""Starting from trained weights, and keeping some of them as they are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dtrain import extras, log, optim
from dtrain.errors import ConfigError, some_of
from dtrain.storage import checkpoints, references
from dtrain.storage.checkpoints import CHECKPOINTS
from dtrain.storage.module_state import load_plain_state, plain_state, uncompiled


def read_weights(source: Path, lazy: bool = False) -> dict[str, dict[str, Any]]:
    """From a run (its best), a checkpoint, a file of torch.save, or a safetensors file or a folder of those.

    They are by module. Only dtrain's own files have any but "model".
    """
    path = checkpoints.choose(source, "best") if (source / CHECKPOINTS).is_dir() else source
    if files := sorted(path.glob("*.safetensors")) or [path] * (path.suffix == ".safetensors" and path.exists()):
        load = extras.require("safetensors.torch", "init_from").load_file
        return {"model": {key: value for file in files for key, value in load(file).items()}}
    path = (path / "model.pt" if path.is_dir() else path).resolve()
    try:
        content = references.Reader(path.parent, lazy).read(path.name)
    except ValueError as error:
        raise ConfigError(f"init_from = {source}: {error}.") from None
    others = content.get("modules", {}) if isinstance(content, Mapping) and "model_params" in content else {}
    for wrapper in ("model_state_dict", "state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise ConfigError(f"init_from = {source}: it holds a {type(content).__name__}, not a state dict.")
    return others | {"model": {str(key): value for key, value in content.items() if hasattr(value, "shape")}}


def _renamed(weights: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    weights = {uncompiled(key): value for key, value in weights.items()}
    # peft puts a model, and each layer that it adapts, one level down.
    adapted = {key.removeprefix("base_model.model.").replace(".base_layer.", "."): key for key in own}
    for prefix in ("module.", "model."):  # as DistributedDataParallel and most LightningModules save them
        if not (own.keys() | adapted.keys()) & weights.keys():
            weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    return {key if key in own else adapted.get(key, key): value for key, value in weights.items()}


def what_fits(weights: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors whose name and shape are in a model's `own` state."""
    shapes = {key: value.shape for key, value in own.items() if hasattr(value, "shape")}
    return {key: value for key, value in _renamed(weights, own).items() if key in shapes and shapes[key] == value.shape}


def load_what_fits(model: nn.Module, weights: Mapping[str, Any], source: Path | str = "the weights") -> None:
    """Load each tensor whose name and shape match, and report the rest, such as a new head."""
    own = plain_state(model)
    fitting = what_fits(weights, own)
    if not fitting:
        raise ConfigError(f"{source}: none of its tensors ({some_of(weights)}) fits the model ({some_of(own)}).")
    load_plain_state(model, fitting, strict=False)
    loaded = {id(own[key]) for key in fitting}  # a tied weight may be stored under one of its names
    fresh = [key for key, value in own.items() if id(value) not in loaded]
    log.model.info("Loaded %d of the model's %d tensors from %s.", len(own) - len(fresh), len(own), source)
    if fresh:
        log.model.warning("Not loaded, as the source lacks them or has another shape: %s.", some_of(fresh))
    if unused := [key for key in _renamed(weights, own) if key not in own]:
        log.model.warning("In the source but not in the model: %s.", some_of(unused))


def load_modules(modules: Mapping[str, nn.Module], weights: Mapping[str, Mapping[str, Any]], source: Path) -> None:
    """The model, and each other module of which the source has weights that fit."""
    load_what_fits(modules["model"], weights["model"], source)
    others = {name: module for name, module in modules.items() if name != "model" and [*module.parameters()]}
    for name in [name for name, module in others.items() if what_fits(weights.get(name, {}), plain_state(module))]:
        load_what_fits(others.pop(name), weights[name], f"{source}, for self.{name}")
    if others:
        log.model.info("init_from has no weights for %s.", some_of([f"self.{name}" for name in others]))


def freeze(parameters: Mapping[str, nn.Parameter], prefixes: Sequence[str]) -> None:
    optim.check_prefixes("freeze", prefixes, parameters)
    for name, param in parameters.items():
        if any(optim.under(name, prefix) for prefix in prefixes):
            param.requires_grad_(False)
