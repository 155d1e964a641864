"""Calling a module's hooks and stepping its schedulers, in Lightning's order."""

import sys
from typing import Any

import torch
from torch import Tensor

from dtrain import log
from dtrain.errors import ConfigError, did_you_mean
from dtrain.hooks import Hook
from dtrain.integrations.lightning.classes import overrides
from dtrain.integrations.lightning.logs import Logs
from dtrain.metrics.whole_set import synced_over


class Events(Hook):
    """Calls the hooks that lie outside the module's steps, and counts what Lightning's loops count."""

    def __init__(self, module: Any, datamodule: Any, logs: Logs) -> None:
        self.module = module
        self.logs = logs
        self.schedulers: list[Any] = []  # held here, like the data module, so that their `state_dict` is saved
        self.datamodule = datamodule
        self.stages: list[str] = []  # those that `setup` has been called for
        self.batch_idx = 0  # of the training step that is running or comes next
        self.valid_batch_idx = 0
        self.dataloader_idx = 0
        self.manual_steps = 0
        self.is_epoch_ending = False  # from an epoch's last step until `on_train_epoch_end` has returned
        self.in_eval: list[str] | None = None  # the layers that the module keeps in eval mode, if that is known
        self.new_buffers: dict[str, Tensor] = {}  # as the hooks after a validation have set them
        self.has_batch_end = overrides(module, "on_train_batch_end")
        self.outer_error = 0  # the id of any exception that was being handled when the run began

    @property
    def owners(self) -> list[Any]:
        """The data module, if any, and the module, in the order in which their data hooks are called."""
        return [self.module] if self.datamodule is None else [self.datamodule, self.module]

    def begin(self, trainer: Any) -> None:
        self.module.trainer.join(trainer)
        self.outer_error = id(sys.exception())
        self.logs.pending.clear()  # of a pass that has shaped lazy layers
        if trainer.estimator.purpose != "train":
            return
        if trainer.step == 0:
            self._restore_modes()
        self.module.on_fit_start()
        self.module.on_train_start()
        self.logs.plot(trainer)
        self.note_modes()

    def end(self, trainer: Any) -> None:
        if id(sys.exception()) != self.outer_error:  # Lightning calls none of these after an error
            return
        if trainer.estimator.purpose == "train":
            self.module.on_train_end()
            self.module.on_fit_end()
        for stage in reversed(self.stages):
            for owner in self.owners:
                owner.teardown(stage=stage)

    def pre_epoch(self, trainer: Any) -> None:
        if trainer.phase == "valid":
            self._start_validation(_stage(trainer))
            return
        self.batch_idx = 0
        self._restore_modes()
        self.module.on_train_epoch_start()
        self.logs.collect("train")

    def pre_step(self, trainer: Any) -> None:
        if trainer.phase == "valid":
            index = list(trainer.estimator.data.valid_sets).index(trainer.valid_set) if trainer.valid_set else 0
            self.valid_batch_idx = self.valid_batch_idx + 1 if index == self.dataloader_idx else 0
            self.dataloader_idx = index
        elif self.batch_idx:
            self._after_any_validation(trainer)

    def post_step(self, trainer: Any) -> None:
        if trainer.phase == "valid":
            return
        self._step_schedulers(trainer, "step", self.batch_idx + 1, on_plateau=False)
        if self.has_batch_end and (latest := trainer.estimator.steps.take_latest()):
            self.module.on_train_batch_end(*latest, self.batch_idx)
        self.batch_idx += 1

    def post_epoch(self, trainer: Any) -> None:
        if trainer.phase == "valid":
            self._end_validation(trainer, _stage(trainer))
            return
        self.is_epoch_ending = True
        self._step_schedulers(trainer, "epoch", trainer.epoch, on_plateau=False)

    def finish_epoch(self, trainer: Any) -> None:
        self._after_any_validation(trainer)
        self._end_with_scores(trainer, "on_train_epoch_end")
        self._step_schedulers(trainer, "epoch", trainer.epoch, on_plateau=True)
        self.logs.reset_metrics("train")
        self.is_epoch_ending = False
        self.note_modes()

    def _end_with_scores(self, trainer: Any, hook: str) -> None:
        """Call the hook at the end of an epoch or a validation, and give dtrain the scores that it lacks."""
        cluster = trainer.estimator.cluster
        scores = self.logs.compute(trainer.phase, cluster, trainer.metrics)
        with synced_over(cluster, self.module):
            getattr(self.module, hook)()
        scores |= self.logs.compute(trainer.phase, cluster, trainer.metrics)
        trainer.score({f"{name}_epoch" if name in trainer.metrics else name: value for name, value in scores.items()})

    # Validation.

    def _start_validation(self, stage: str) -> None:
        self.valid_batch_idx = -1
        self.dataloader_idx = 0
        if self.module.trainer.state.fn == "fit":
            self.module.on_validation_model_zero_grad()
        for event in ("model_eval", "start", "epoch_start"):
            getattr(self.module, f"on_{stage}_{event}")()
        self.logs.collect("valid")

    def _end_validation(self, trainer: Any, stage: str) -> None:
        """Call the hooks after a validation, and note the buffers that they set, which dtrain is about to restore."""
        hooks = f"on_{stage}_epoch_end", f"on_{stage}_end"
        may_set_buffers = any(overrides(self.module, hook) for hook in hooks)
        before = {name: buffer.clone() for name, buffer in self.module.named_buffers()} if may_set_buffers else {}
        self._end_with_scores(trainer, hooks[0])
        getattr(self.module, hooks[1])()
        self.logs.reset_metrics("valid")
        for name, buffer in self.module.named_buffers():
            if name in before and not buffer.equal(before[name]):
                self.new_buffers[name] = buffer.clone()

    def _after_any_validation(self, trainer: Any) -> None:
        """Finish the last training step, now that a validation which was due after it is over."""
        while self.new_buffers:
            name, value = self.new_buffers.popitem()
            self.module.get_buffer(name).data = value
        self._step_schedulers(trainer, "step", self.batch_idx, on_plateau=True)

    # Modes. dtrain sets them at each epoch by rules of its own, and Lightning leaves them to the module.

    def note_modes(self) -> None:
        """Note the layers in eval mode. A module that is so as a whole has only been left so, as by an earlier fit."""
        if self.module.training:
            self.in_eval = [name for name, layer in self.module.named_modules() if not layer.training]

    def _restore_modes(self) -> None:
        if self.in_eval is not None:
            in_eval = set(self.in_eval)
            for name, layer in self.module.named_modules():
                layer.training = name not in in_eval

    # Schedulers.

    def _step_schedulers(self, trainer: Any, interval: str, count: int, on_plateau: bool) -> None:
        """Step the schedulers that are due after so many steps of an epoch, or so many epochs."""
        if not (self.schedulers and self.module.automatic_optimization):
            return
        for config in self.module.trainer.lr_scheduler_configs:
            if config.interval != interval or config.reduce_on_plateau != on_plateau or count % config.frequency:
                continue
            if not on_plateau:
                self.module.lr_scheduler_step(config.scheduler, None)
            elif (score := self._monitored(trainer, config)) is not None:
                self.module.lr_scheduler_step(config.scheduler, score)

    def _monitored(self, trainer: Any, config: Any) -> Tensor | None:
        """The value that a plateau scheduler watches. It is the same on every rank, as their rates must be."""
        logged = self.logs.latest
        own = float(logged[config.monitor]) if config.monitor in logged else None
        if values := [value for value in trainer.estimator.cluster.all_gather(own) if value is not None]:
            return torch.tensor(sum(values) / len(values))
        problem = f"{type(config.scheduler).__name__} monitors {config.monitor}, which has not been logged."
        if config.strict:
            hint = did_you_mean(config.monitor, logged) or f" There are: {', '.join(logged) or 'none'}."
            raise ConfigError(f"{problem}{hint} With rarer validations, give the scheduler the same frequency.")
        log.std.warning("%s It is not stepped.", problem)
        return None


class LeftoverGradients(Hook):
    """Saves the gradients with each checkpoint, since manual optimization may add them up over several batches."""

    transient = ("params",)

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params

    def state_dict(self) -> dict[str, Any]:
        return {"gradients": [param.grad for param in self.params]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for param, grad in zip(self.params, state["gradients"], strict=False):
            param.grad = None if grad is None else grad.to(param.device)


def _stage(trainer: Any) -> str:
    """The word for a validation in the names of Lightning's hooks."""
    return "test" if trainer.split == "test" else "validation"
