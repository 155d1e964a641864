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
    from dtrain.engine.finetune import load_what_fits
    from dtrain.errors import ConfigError, Diverged, Error
    from dtrain.estimator import ClassEstimator, Estimator
    from dtrain.fitting import fit
    from dtrain.hooks import Hook, Monitor, Plateau
    from dtrain.metrics.meter import Step
    from dtrain.regions import region
    from dtrain.result import Result
    from dtrain.studies.results import Study
    from dtrain.studies.sweep import sweep
    from dtrain.trainer import Trainer, train

__version__ = "0.2.0"
__all__ = [
    "ClassEstimator", "ConfigError", "Diverged", "Error", "Estimator", "Hook", "Monitor", "Opt", "Plateau", "Result",
    "Settings", "Step", "Study", "Trainer", "ctx", "data", "fit", "gather", "get_ctx", "is_chief", "load_what_fits",
    "log", "main", "optim", "rank", "region", "setting", "size", "sweep", "train", "with_ctx",
]  # fmt: skip

# Lightest first. A name comes from the first that has it.
_HOMES = (
    "errors", "regions", "cluster.launch", "config.context", "config.settings", "cluster.gathering", "hooks",
    "estimator", "engine.finetune", "trainer", "fitting", "cli.app", "studies.sweep",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("data", "log", "optim"):
        return importlib.import_module(f"dtrain.{name}")
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"dtrain.{home}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'dtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
