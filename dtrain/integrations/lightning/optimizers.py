"""Reading what `configure_optimizers` returns, and the optimizers as a module gets them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dtrain.errors import ConfigError, join_names
from dtrain.integrations.lightning.classes import import_beside

_FORMS = (
    "an optimizer, a list of them, a list of optimizers and a list of schedulers, a dict with an optimizer and an"
    " lr_scheduler, a list of such dicts, or None"
)


def configure(module: Any) -> tuple[list[Optimizer], list[Any]]:
    """Call `configure_optimizers`. Returns the optimizers, and Lightning's LRSchedulerConfig for each scheduler."""
    where = f"{type(module).__name__}.configure_optimizers"
    configured = module.configure_optimizers()
    optimizers, schedulers = _separate(configured, where)
    if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise ConfigError(f"{where} must return {_FORMS}; not {configured!r:.80}.")
    if len(optimizers) > 1 and module.automatic_optimization:
        raise ConfigError(f"{where} gives {len(optimizers)} optimizers. That needs automatic_optimization = False.")
    configs = [_scheduler_config(module, options, where) for options in schedulers]
    if any(config.scheduler.optimizer not in optimizers for config in configs):
        raise ConfigError(f"{where} gives a scheduler without its optimizer. Return that too.")
    return optimizers, configs


def _separate(configured: Any, where: str) -> tuple[list[Any], list[dict[str, Any]]]:
    """The optimizers, and a dict of options for each scheduler."""
    if configured is None:
        return [], []
    entries = list(configured) if isinstance(configured, list | tuple) else [configured]
    if len(entries) == 2 and isinstance(entries[0], list):
        optimizers, schedulers = entries
        return optimizers, list(map(_as_options, schedulers if isinstance(schedulers, list) else [schedulers]))
    if not all(isinstance(entry, Mapping) for entry in entries):
        return entries, []
    schedulers = []
    for entry in entries:
        _refuse_unknown_keys(entry, {"optimizer", "lr_scheduler", "monitor"}, where)
        if "lr_scheduler" in entry:
            schedulers.append({"monitor": entry.get("monitor")} | _as_options(entry["lr_scheduler"]))
    return [entry.get("optimizer") for entry in entries], schedulers


def _as_options(scheduler: Any) -> dict[str, Any]:
    return dict(scheduler) if isinstance(scheduler, Mapping) else {"scheduler": scheduler}


def _refuse_unknown_keys(entry: Mapping[str, Any], known: set[str], where: str) -> None:
    if unknown := sorted(entry.keys() - known):
        raise ConfigError(
            f"{where} gives a dict with {join_names(unknown)}, which Lightning ignores there. Move or drop that:"
            f" this dict may have {', '.join(sorted(known))}."
        )


def _scheduler_config(module: Any, options: dict[str, Any], where: str) -> Any:
    config_class = import_beside(module, "utilities.types").LRSchedulerConfig
    _refuse_unknown_keys(options, {field.name for field in fields(config_class)}, where)
    scheduler = options.get("scheduler")
    if not all(hasattr(scheduler, name) for name in ("optimizer", "state_dict", "load_state_dict")):
        raise ConfigError(f"{where} must give a scheduler that has a state_dict, not {scheduler!r:.60}.")
    config = config_class(**{"reduce_on_plateau": isinstance(scheduler, ReduceLROnPlateau)} | options)
    if config.interval not in ("step", "epoch"):
        raise ConfigError(f'{where} gives the interval {config.interval!r}. Choose "step" or "epoch".')
    if config.reduce_on_plateau and not config.monitor and module.automatic_optimization:
        raise ConfigError(f'{where} must name a metric for {type(scheduler).__name__}, as in "monitor": "val_loss".')
    return config


def fuse(optimizer: Optimizer) -> None:
    """Have torch's own Adam, AdamW or SGD take its fused kernel, unless the module has chosen how it computes.

    That is the same update to rounding, and takes a fraction of the time.
    """
    if type(optimizer) not in (Adam, AdamW, SGD):
        return
    for group in optimizer.param_groups:
        has_chosen = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        is_plain = all(type(param) is nn.Parameter and param.dtype == torch.float32 for param in group["params"])
        if is_plain and not has_chosen:
            group["fused"] = True


def wrap(module: Any, optimizer: Optimizer, step: Callable[..., Any]) -> Any:
    """A LightningOptimizer that is stepped by `step(optimizer, closure)`."""
    base: Any = import_beside(module, "core.optimizer").LightningOptimizer

    class Wrapper(base):
        def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            return step(optimizer, closure, **options)

        @contextmanager
        def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
            module.toggle_optimizer(self)
            try:
                yield
            finally:
                module.untoggle_optimizer(self)

    return Wrapper(optimizer)
