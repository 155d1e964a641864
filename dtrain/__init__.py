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
    from dtrain.config.settings import Names, Settings, setting
    from dtrain.errors import ConfigError, Diverged, Error, did_you_mean
    from dtrain.estimator import ClassEstimator, Estimator
    from dtrain.extras import require
    from dtrain.fitting import fit
    from dtrain.hooks import Hook, Monitor, Plateau
    from dtrain.integrations.lightning import from_lightning, to_lightning
    from dtrain.integrations.transformers import from_transformers
    from dtrain.metrics.meter import Step
    from dtrain.model.finetune import load_what_fits
    from dtrain.result import Result
    from dtrain.studies.results import Study
    from dtrain.studies.sweep import sweep
    from dtrain.tools.artifacts import atomic_output, find_checkpoint, read_weights
    from dtrain.trainer import Trainer, train
    from dtrain.utils.regions import region

__version__ = "0.3.0"
__all__ = [
    "ClassEstimator", "ConfigError", "Diverged", "Error", "Estimator", "Hook", "Monitor", "Names", "Opt", "Plateau",
    "Result", "Settings", "Step", "Study", "Trainer", "atomic_output", "ctx", "data", "did_you_mean", "find_checkpoint",
    "fit", "from_lightning", "from_transformers", "gather", "get_ctx", "is_chief", "load_what_fits", "log", "main",
    "optim", "rank", "read_weights", "region", "require", "setting", "size", "sweep", "to_lightning", "train",
    "with_ctx",
]  # fmt: skip

_SUBMODULES = ("data", "log", "optim")
_NAMES_BY_MODULE = {
    "dtrain.cli.app": ["main"],
    "dtrain.cluster.gathering": ["gather"],
    "dtrain.cluster.launch": ["is_chief", "rank", "size"],
    "dtrain.config.context": ["ctx", "get_ctx", "with_ctx"],
    "dtrain.config.opt": ["Opt"],
    "dtrain.config.settings": ["Names", "Settings", "setting"],
    "dtrain.errors": ["ConfigError", "Diverged", "Error", "did_you_mean"],
    "dtrain.estimator": ["ClassEstimator", "Estimator"],
    "dtrain.extras": ["require"],
    "dtrain.fitting": ["fit"],
    "dtrain.hooks": ["Hook", "Monitor", "Plateau"],
    "dtrain.integrations.lightning": ["from_lightning", "to_lightning"],
    "dtrain.integrations.transformers": ["from_transformers"],
    "dtrain.metrics.meter": ["Step"],
    "dtrain.model.finetune": ["load_what_fits"],
    "dtrain.result": ["Result"],
    "dtrain.studies.results": ["Study"],
    "dtrain.studies.sweep": ["sweep"],
    "dtrain.tools.artifacts": ["atomic_output", "find_checkpoint", "read_weights"],
    "dtrain.trainer": ["Trainer", "train"],
    "dtrain.utils.regions": ["region"],
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"dtrain.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            value = getattr(importlib.import_module(module), name)
            globals()[name] = value  # so that the next use does not come here
            return value
    raise AttributeError(f"module 'dtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
