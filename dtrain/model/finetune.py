"""Starting from trained weights, and keeping some of them as they are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dtrain import extras, log, optim
from dtrain.config.paths import address_of
from dtrain.errors import ConfigError, join_names
from dtrain.storage import checkpoints, references, remote_runs
from dtrain.storage.checkpoints import CHECKPOINTS
from dtrain.storage.module_state import load_unwrapped_state_dict, strip_compile_prefix, unwrapped_state_dict


def read_weights(source: Path, lazy: bool = False) -> dict[str, dict[str, Any]]:
    """Read a state dict for each module, by its name. Only dtrain's own files have any but "model".

    `source` is a run (its best), a checkpoint, a file of torch.save, or a safetensors file or a folder of those.
    """
    remote_runs.refresh_weights(source)
    path = checkpoints.choose(source, "best") if (source / CHECKPOINTS).is_dir() else source
    if files := _safetensors_files(path):
        load = extras.require("safetensors.torch", "init_from").load_file
        return {"model": {key: value for file in files for key, value in load(file).items()}}
    path = (path / "model.pt" if path.is_dir() else path).resolve()
    try:
        content = references.Reader(path.parent, lazy).read(path.name)
    except ValueError as error:
        raise ConfigError(f"init_from = {address_of(source)}: {error}.") from None
    is_dtrain_file = isinstance(content, Mapping) and "model_params" in content
    other_modules = content.get("modules", {}) if is_dtrain_file else {}
    for wrapper in ("model_state_dict", "state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise ConfigError(f"init_from = {address_of(source)}: it holds a {type(content).__name__}, not a state dict.")
    return other_modules | {"model": {str(key): value for key, value in content.items() if hasattr(value, "shape")}}


def _safetensors_files(path: Path) -> list[Path]:
    """The safetensors files in a folder, or the path itself if it is such a file."""
    if files := sorted(path.glob("*.safetensors")):
        return files
    return [path] if path.suffix == ".safetensors" and path.exists() else []


def _with_model_keys(weights: Mapping[str, Any], model_state: Mapping[str, Any]) -> dict[str, Any]:
    """The weights under the names that the model has for them, where a wrapper on either side has changed those."""
    weights = {strip_compile_prefix(key): value for key, value in weights.items()}
    # peft puts a model, and each layer that it adapts, one level down.
    peft_keys = {key.removeprefix("base_model.model.").replace(".base_layer.", "."): key for key in model_state}
    known_keys = model_state.keys() | peft_keys.keys()
    for prefix in ("module.", "model."):  # as DistributedDataParallel and most LightningModules save them
        if known_keys.isdisjoint(weights):
            weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    return {key if key in model_state else peft_keys.get(key, key): value for key, value in weights.items()}


def matching_weights(weights: Mapping[str, Any], model_state: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors among `weights` whose name and shape are in a model's state dict, under the model's names."""
    shapes = {key: value.shape for key, value in model_state.items() if hasattr(value, "shape")}
    renamed = _with_model_keys(weights, model_state)
    return {key: value for key, value in renamed.items() if key in shapes and shapes[key] == value.shape}


def load_what_fits(model: nn.Module, weights: Mapping[str, Any], source: Path | str = "the weights") -> None:
    """Load each tensor whose name and shape match, and report the rest, such as a new head."""
    state = unwrapped_state_dict(model)
    matching = matching_weights(weights, state)
    if not matching:
        raise ConfigError(
            f"{source}: none of its tensors ({join_names(weights)}) fits the model ({join_names(state)})."
        )
    load_unwrapped_state_dict(model, matching, strict=False)
    loaded = {id(state[key]) for key in matching}  # a tied weight may be stored under one of its names
    missing = [key for key, value in state.items() if id(value) not in loaded]
    log.model.info("Loaded %d of the model's %d tensors from %s.", len(state) - len(missing), len(state), source)
    if missing:
        log.model.warning("Not loaded, as the source lacks them or has another shape: %s.", join_names(missing))
    if unexpected := [key for key in _with_model_keys(weights, state) if key not in state]:
        log.model.warning("In the source but not in the model: %s.", join_names(unexpected))


def load_modules(modules: Mapping[str, nn.Module], weights: Mapping[str, Mapping[str, Any]], source: Path) -> None:
    """Load the model, and each other module for which the source has matching weights."""
    load_what_fits(modules["model"], weights["model"], source)
    others = {name: module for name, module in modules.items() if name != "model" and list(module.parameters())}
    loadable = [
        name for name, module in others.items() if matching_weights(weights.get(name, {}), unwrapped_state_dict(module))
    ]
    for name in loadable:
        load_what_fits(others[name], weights[name], f"{source}, for self.{name}")
    if missing := [f"self.{name}" for name in others if name not in loadable]:
        log.model.info("init_from has no weights for %s.", join_names(missing))


def freeze(parameters: Mapping[str, nn.Parameter], prefixes: Sequence[str]) -> None:
    """Stop training the parameters whose names lie under these prefixes."""
    optim.check_prefixes("freeze", prefixes, parameters)
    for name, param in parameters.items():
        if any(optim.has_prefix(name, prefix) for prefix in prefixes):
            param.requires_grad_(False)
