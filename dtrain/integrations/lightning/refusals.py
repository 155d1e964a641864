"""Refusing by name the hooks and callbacks of Lightning that dtrain does not run."""

import inspect
from collections.abc import Iterable
from typing import Any

from dtrain.errors import ConfigError, join_names
from dtrain.integrations.lightning.classes import base_of, find_base, overrides

_EVENTS = ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
_RUN = {
    *(f"on_{stage}_{event}" for stage in ("train", "validation", "test", "predict") for event in _EVENTS),
    "on_fit_start", "on_fit_end", "on_validation_model_eval", "on_test_model_eval", "on_predict_model_eval",
    "on_validation_model_zero_grad", "on_before_batch_transfer", "on_after_batch_transfer", "on_before_zero_grad",
    "on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_save_checkpoint", "on_load_checkpoint",
}  # fmt: skip
_AFTER_PREDICTING = ("on_predict_epoch_end", "on_predict_end")
_MODES_ARE_RESTORED = "After scoring, each layer gets back the mode that it had"
_WAYS_OUT = {
    "backward": "It makes the backward pass itself. For one of your own, use manual optimization",
    "optimizer_zero_grad": "It sets the gradients to None before each step",
    "configure_sharded_model": "Build the layers in configure_model",
    "on_validation_model_train": _MODES_ARE_RESTORED,
    "on_test_model_train": _MODES_ARE_RESTORED,
    "on_exception": "Catch the exception around dt.fit",
    # Lightning 2 has dropped these.
    "training_epoch_end": "Use on_train_epoch_end",
    "validation_epoch_end": "Use on_validation_epoch_end",
    "test_epoch_end": "Use on_test_epoch_end",
    "training_step_end": "Move its code into training_step",
    "validation_step_end": "Move its code into validation_step",
    "test_step_end": "Move its code into test_step",
    "on_epoch_start": "Use on_train_epoch_start",
    "on_epoch_end": "Use on_train_epoch_end",
}
_IN_PLACE_OF_CALLBACK = {
    "ModelCheckpoint": "dtrain always saves: see the settings best_metric and keep",
    "EarlyStopping": "give the settings patience and best_metric",
    "LearningRateMonitor": "dtrain always records the rate",
    "ProgressBar": "dtrain shows its own",
    "ModelSummary": "use the command summary",
    "Timer": "give the setting time_limit",
    "StochasticWeightAveraging": "give the setting average = swa",
    "WeightAveraging": "give the setting average = ema",
}


def check_module(module: Any) -> None:
    """Raise ConfigError unless this is a LightningModule that says how it is trained."""
    if not find_base(module, "LightningModule"):
        raise ConfigError(f"from_lightning needs a LightningModule, and got {type(module).__name__}.")
    for name in ("training_step", "configure_optimizers"):
        if not overrides(module, name):
            raise ConfigError(
                f"{type(module).__name__} has no {name}. Add it, or give dt.fit the nn.Module inside, with loss= and"
                " optimizer=."
            )
    _refuse_step_arguments(module)


def refuse_hooks(owner: Any) -> None:
    """Raise ConfigError if a module or a data module defines a hook that would not be called."""
    known_to_lightning = {name for name in dir(base_of(owner)) if name.startswith("on_") and name != "on_gpu"}
    names = [name for name in sorted({*known_to_lightning, *_WAYS_OUT} - _RUN) if overrides(owner, name)]
    if names:
        sentences = (
            f"dtrain does not run {type(owner).__name__}.{name}. {_WAYS_OUT.get(name, 'Use another hook')}."
            for name in names
        )
        raise ConfigError(" ".join(sentences))


def refuse_hooks_after_predicting(module: Any) -> None:
    if names := [name for name in _AFTER_PREDICTING if overrides(module, name)]:
        raise ConfigError(
            f"dtrain does not run {type(module).__name__}.{join_names(names)}. Work on what predict returns instead."
        )


def _refuse_step_arguments(module: Any) -> None:
    """Raise ConfigError for a step that asks for more than a batch and its place."""
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        parameters = inspect.signature(getattr(module, step)).parameters
        where = f"{type(module).__name__}.{step}"
        if "dataloader_iter" in parameters:
            raise ConfigError(f"{where} takes dataloader_iter, and dtrain reads the data itself. Let it take a batch.")
        if "optimizer_idx" in parameters:
            raise ConfigError(f"{where} takes optimizer_idx, which Lightning 2 has dropped. Use manual optimization.")


def refuse_callbacks(candidates: Iterable[Any]) -> None:
    """Raise ConfigError if any of these is a Lightning callback, and say what takes its place."""
    sentences = []
    for callback in candidates:
        if find_base(callback, "Callback"):
            ways = (way for name, way in _IN_PLACE_OF_CALLBACK.items() if find_base(callback, name))
            way = next(ways, "write it as a dt.Hook, and give that in hooks=")
            sentences.append(f"dtrain does not run the callback {type(callback).__name__}: {way}.")
    if sentences:
        raise ConfigError(" ".join(sentences))
