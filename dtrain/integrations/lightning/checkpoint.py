"""Writing a module as a file that Lightning's `load_from_checkpoint` reads."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.config.paths import local_path
from dtrain.errors import ConfigError
from dtrain.integrations.lightning.classes import find_base, import_beside
from dtrain.storage.module_state import unwrapped_state_dict
from dtrain.utils import nests, private
from dtrain.utils.files import atomic_write, explain_write_errors


def to_lightning(module: nn.Module, output: str | PathLike[str]) -> Path:
    """Write a LightningModule's weights and hyperparameters to a file for `load_from_checkpoint`, and return its path.

    Give it `result.model` or `result.best_model`. It calls the module's `on_save_checkpoint`, and replaces any file.
    """
    if not find_base(module, "LightningModule"):
        raise ConfigError(f"to_lightning takes a LightningModule, such as result.model, not {type(module).__name__}.")
    path = local_path(output, "output").expanduser()
    checkpoint = _checkpoint_of(module)
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            torch.save(checkpoint, draft)
    return path


def _checkpoint_of(module: Any) -> dict[str, Any]:
    checkpoint = {
        "pytorch-lightning_version": import_beside(module).__version__,
        "epoch": module.current_epoch,
        "global_step": module.global_step,
        "state_dict": nests.map_tensors(Tensor.cpu, unwrapped_state_dict(module)),
    }
    if module.hparams:
        checkpoint[module.CHECKPOINT_HYPER_PARAMS_KEY] = dict(module.hparams)
        checkpoint[module.CHECKPOINT_HYPER_PARAMS_NAME] = private.hparams_argument(module)
    module.on_save_checkpoint(checkpoint)
    return checkpoint
