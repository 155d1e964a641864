"""Making an estimator class for a LightningModule and its data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from functools import partial
from typing import Any

from pydantic import create_model
from torch import nn

from dtrain.config.settings import FOLD_SETTINGS, Settings, setting
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.hooks import Hook, as_hook_list
from dtrain.integrations.lightning.classes import find_base, overrides
from dtrain.integrations.lightning.estimator import LightningEstimator
from dtrain.integrations.lightning.refusals import refuse_callbacks

_SETTING_TYPES = (bool, int, float, str)
# An argument with another of dtrain's names may mean something else.
_SHARED_SETTINGS = ("batch_size", "num_workers", *FOLD_SETTINGS)


def from_lightning(
    module: Any, data: Any = None, valid: Any = None, *, test: Any = None, hooks: Sequence[Hook] = ()
) -> type[Estimator]:
    """Return an estimator class that trains a LightningModule as it is, for `dt.main`, `dt.Trainer` and `dt.sweep`.

    Args:
        module: A module, of which each run trains a copy. Or its class, or a function that makes one: then each run
            makes its own from `random_seed`, and the arguments whose defaults are numbers, text or bools are settings.
        data: A LightningDataModule, or its class or a function likewise. Or training data as `dt.fit` takes it. By
            default the module's own loaders are used.
        valid: The validation loader or loaders, if `data` is only the training data.
        test: Likewise, for `test` and `predict`.
        hooks: `dt.Hook` objects, which are called after the module's own.
    """
    if not callable(module) or (isinstance(module, nn.Module) and not find_base(module, "LightningModule")):
        raise ConfigError(f"from_lightning takes a LightningModule or its class, not {type(module).__name__}.")
    refuse_callbacks(as_hook_list(hooks))
    makers = [each for each in (module, data) if _is_maker(each)]

    def make_parts(estimator: Estimator) -> tuple[Any, Any, Any, Any]:
        own_module = _make(module, estimator.ctx) if _is_maker(module) else deepcopy(module)
        if _is_maker(data):
            own_data = _make(data, estimator.ctx)
        else:
            own_data = copy(data) if find_base(data, "LightningDataModule") else data  # `setup` gives it attributes
        return own_module, own_data, valid, test

    estimator = _estimator_class(_name_of(module), make_parts, hooks, _settings_for(makers))
    estimator.made_from = module, data if _is_maker(data) else type(data), list(map(type, as_hook_list(hooks)))
    return estimator


def estimator_for_fit(
    model: nn.Module, train_set: Any, valid_set: Any, *, loss: Any, collate: Any, has_optimizer: bool
) -> type[Estimator] | None:
    """The estimator with which `dt.fit` trains a module in place, or None if it says nothing of training."""
    if not (overrides(model, "training_step") or overrides(model, "configure_optimizers")):
        return None
    name = type(model).__name__
    if loss is not None or has_optimizer:
        raise ConfigError(
            f"{name} is a LightningModule, and has its own loss, optimizer and scheduler. Give dt.fit none, or give it"
            " the nn.Module inside."
        )
    if collate is not None:
        raise ConfigError(f"{name} is a LightningModule, and takes DataLoaders. Give collate to those, as collate_fn.")
    return _estimator_class(name, lambda _: (model, train_set, valid_set, None), (), Settings)


def _estimator_class(
    name: str, make_parts: Callable[[Any], Any], hooks: Sequence[Hook], settings: type[Settings]
) -> type[Estimator]:
    def build_hooks(estimator: LightningEstimator) -> list[Hook]:
        return [*LightningEstimator.build_hooks(estimator), *as_hook_list(hooks)]

    members = {"make_parts": make_parts, "build_hooks": build_hooks, "Settings": settings, "__module__": __name__}
    return type(name, (LightningEstimator,), members)


# The arguments of a class or a function as settings.


def _is_maker(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module)


def _name_of(value: Any) -> str:
    if isinstance(value, partial):
        return _name_of(value.func)
    name = getattr(value, "__name__", type(value).__name__)
    return name if name.isidentifier() else "LightningModule"


def _arguments(maker: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The arguments that are settings. Raises ConfigError for one that has no default."""
    found = {}
    for name, parameter in inspect.signature(maker).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.default is parameter.empty:
            raise ConfigError(
                f"{_name_of(maker)} needs the argument {name}. Give it a default, as in"
                f" functools.partial({_name_of(maker)}, {name}=...)."
            )
        is_taken = name.startswith("_") or name in Settings.model_fields or hasattr(Settings, name)
        if type(parameter.default) in _SETTING_TYPES and (name in _SHARED_SETTINGS or not is_taken):
            found[name] = parameter
    return found


def _settings_for(makers: Sequence[Callable[..., Any]]) -> type[Settings]:
    fields: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for maker in makers:
        for name, parameter in _arguments(maker).items():
            if defaults.setdefault(name, parameter.default) != parameter.default:
                raise ConfigError(
                    f"The module and its data both take {name}, with the defaults {defaults[name]!r} and"
                    f" {parameter.default!r}, and it is one setting. Give them the same, with functools.partial."
                )
            kind = float if parameter.annotation in (float, "float") else type(parameter.default)
            fields[name] = kind, setting(parameter.default, f"The argument of {_name_of(maker)}.")
    return create_model("Settings", __base__=Settings, **fields) if fields else Settings


def _make(maker: Callable[..., Any], ctx: Mapping[str, Any]) -> Any:
    return maker(**{name: ctx[name] for name in _arguments(maker)})
