"""Calling a module's steps, with the hooks that lie around each."""

import inspect
import math
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from torch import Tensor

from dtrain.errors import ConfigError, describe_error
from dtrain.integrations.lightning.classes import overrides
from dtrain.integrations.lightning.events import Events
from dtrain.utils import nests

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Steps:
    """Calls the steps of a module that is set up. It looks at their signatures once, so that a call costs little."""

    def __init__(self, module: Any, events: Events) -> None:
        self._module = module
        self._events = events
        self._logs = events.logs
        self._transfers = []  # the names of those that are defined, each with its owner
        for name in _TRANSFER_HOOKS:
            if owners := [owner for owner in events.owners if overrides(owner, name)]:
                self._transfers.append((name, owners[0]))
        self._has_batch_start = overrides(module, "on_train_batch_start")
        self._has_before_backward = overrides(module, "on_before_backward")
        steps = ("training_step", "validation_step", "test_step", "predict_step")
        self._most_arguments = {name: _most_arguments(getattr(module, name)) for name in steps}
        self._latest: tuple[Any, Any] | None = None  # the outputs and the batch, for `on_train_batch_end`
        self._predicted = 0  # batches

    def train(self, batch: Any) -> Any:
        """Return what `training_step` returns."""
        module = self._module
        batch = self._transfer(batch, 0)
        if self._has_batch_start and module.on_train_batch_start(batch, self._events.batch_idx) == -1:
            raise ConfigError(
                f"{type(module).__name__}.on_train_batch_start returns -1, and dtrain does not cut an epoch short. Give"
                " the setting limit_train, or set self.trainer.should_stop."
            )
        if self._most_arguments["training_step"] > 1:
            outputs = module.training_step(batch, self._events.batch_idx)
        else:
            outputs = module.training_step(batch)
        if self._events.has_batch_end:
            self._latest = _as_batch_outputs(outputs), batch
        return outputs

    def loss(self, batch: Any) -> Tensor | None:
        """Return the loss of automatic optimization, or None to skip the update."""
        outputs = self.train(batch)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if outputs is not None and not isinstance(loss, Tensor):
            raise ConfigError(
                f"{type(self._module).__name__}.training_step must return the loss as a tensor, a dict with that as"
                f' "loss", or None; not {outputs!r:.60}.'
            )
        if self._has_before_backward and loss is not None:
            self._module.on_before_backward(loss)
        return loss

    def take_latest(self) -> tuple[Any, Any] | None:
        latest = self._latest
        self._latest = None
        return latest

    def evaluate(self, stage: str, batch: Any, has_several_sets: bool) -> None:
        """Run the step of the stage "validation" or "test"."""
        events = self._events
        self._run(stage, batch, max(events.valid_batch_idx, 0), events.dataloader_idx if has_several_sets else None)

    def predict(self, batch: Any) -> Any:
        if not self._predicted:
            for event in ("model_eval", "start", "epoch_start"):
                getattr(self._module, f"on_predict_{event}")()
        self._predicted += 1
        try:
            outputs = self._run("predict", batch, self._predicted - 1, None)
        except (TypeError, AttributeError) as error:
            if overrides(self._module, "predict_step") or isinstance(batch, Tensor):
                raise
            raise ConfigError(
                f"{type(self._module).__name__} has no predict_step, so its forward was given a whole batch, and raised"
                f" {describe_error(error)}. Add a predict_step that takes the inputs from the batch."
            ) from error
        self._logs.pending.clear()
        return outputs

    def _run(self, stage: str, batch: Any, batch_idx: int, dataloader_idx: int | None) -> Any:
        module = self._module
        batch = self._transfer(batch, dataloader_idx or 0)
        name = f"{stage}_step"
        step = getattr(module, name)
        loader = () if dataloader_idx is None else (dataloader_idx,)
        arguments = (batch, batch_idx, *loader) if self._most_arguments[name] > 1 else (batch, *loader)
        if loader and len(arguments) > self._most_arguments[name]:
            raise ConfigError(f"With several loaders, {type(module).__name__}.{name} must take dataloader_idx too.")
        getattr(module, f"on_{stage}_batch_start")(batch, batch_idx, *loader)
        outputs = step(*arguments)
        getattr(module, f"on_{stage}_batch_end")(outputs, batch, batch_idx, *loader)
        return outputs

    def _transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Run the hooks around a batch's move to the device, where dtrain has put it already."""
        for name, owner in self._transfers:
            device = (self._module.device,) if name == "transfer_batch_to_device" else ()
            batch = getattr(owner, name)(batch, *device, dataloader_idx)
        self._logs.batch_size = batch_size(batch)
        return batch


def batch_size(batch: Any) -> int:
    """The length of a batch's first tensor, by which Lightning weighs a logged value."""
    first = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if not isinstance(first, Tensor):
        first = next(iter(nests.tensors(batch)), None)
    return first.shape[0] if first is not None and first.ndim else 1


def _most_arguments(step: Any) -> float:
    """How many positional arguments a step takes."""
    kinds = [parameter.kind for parameter in inspect.signature(step).parameters.values()]
    if Parameter.VAR_POSITIONAL in kinds:
        return math.inf
    return kinds.count(Parameter.POSITIONAL_ONLY) + kinds.count(Parameter.POSITIONAL_OR_KEYWORD)


def _as_batch_outputs(outputs: Any) -> Any:
    """Convert a step's result to the `outputs` of `on_train_batch_end`."""
    if isinstance(outputs, Tensor):
        return {"loss": outputs.detach()}
    if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
        return {**outputs, "loss": outputs["loss"].detach()}
    return {} if outputs is None else outputs
