"""Exact, steerable and fast training for PyTorch.

Names load on first use, so that the `dtrain` program and the dashboard start without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtrain import data, log, optim
    from dtrain.cli.app import main
    from dtrain.cluster.gathering import gather
    from dtrain.cluster.launch import is_chief, rank, size
    from dtrain.config.context import ctx, get_ctx, with_ctx
    from dtrain.config.opt import Opt
    from dtrain.config.settings import Settings, setting
    from dtrain.errors import ConfigError, Diverged, Error
    from dtrain.estimator import ClassEstimator, Estimator
    from dtrain.fitting import fit
    from dtrain.hooks import Hook, Monitor, Plateau
    from dtrain.metrics.meter import Step
    from dtrain.model.finetune import load_what_fits
    from dtrain.result import Result
    from dtrain.studies.results import Study
    from dtrain.studies.sweep import sweep
    from dtrain.trainer import Trainer, train
    from dtrain.utils.regions import region

__version__ = "0.2.0"
__all__ = [
    "ClassEstimator", "ConfigError", "Diverged", "Error", "Estimator", "Hook", "Monitor", "Opt", "Plateau", "Result",
    "Settings", "Step", "Study", "Trainer", "ctx", "data", "fit", "gather", "get_ctx", "is_chief", "load_what_fits",
    "log", "main", "optim", "rank", "region", "setting", "size", "sweep", "train", "with_ctx",
]  # fmt: skip

_SUBMODULES = ("data", "log", "optim")
_NAMES_BY_MODULE = {
    "cli.app": ["main"],
    "cluster.gathering": ["gather"],
    "cluster.launch": ["is_chief", "rank", "size"],
    "config.context": ["ctx", "get_ctx", "with_ctx"],
    "config.opt": ["Opt"],
    "config.settings": ["Settings", "setting"],
    "errors": ["ConfigError", "Diverged", "Error"],
    "estimator": ["ClassEstimator", "Estimator"],
    "fitting": ["fit"],
    "hooks": ["Hook", "Monitor", "Plateau"],
    "metrics.meter": ["Step"],
    "model.finetune": ["load_what_fits"],
    "result": ["Result"],
    "studies.results": ["Study"],
    "studies.sweep": ["sweep"],
    "trainer": ["Trainer", "train"],
    "utils.regions": ["region"],
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"dtrain.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"dtrain.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'dtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
