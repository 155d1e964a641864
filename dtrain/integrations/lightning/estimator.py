"""The estimator that stands for a LightningModule."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain import optim
from dtrain.data import Data
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.hooks import Hook
from dtrain.integrations.lightning import optimizers, refusals, updates
from dtrain.integrations.lightning.checkpoint import to_lightning
from dtrain.integrations.lightning.classes import overrides
from dtrain.integrations.lightning.events import Events, LeftoverGradients
from dtrain.integrations.lightning.loaders import Loaders
from dtrain.integrations.lightning.logs import Logs
from dtrain.integrations.lightning.steps import Steps
from dtrain.integrations.lightning.trainer_view import TrainerView
from dtrain.utils import seeding


class LightningEstimator(Estimator):
    """Trains the module that a subclass's `make_parts` gives, with automatic optimization.

    Once the module is set up, and so has said how it is optimized, the estimator may take on a class of `updates`.
    """

    transient = ("loaders", "view", "steps")
    stands_without_data = True  # since it sets the data up for a module that asks for it
    export_suffix = ".ckpt"

    def __init__(self) -> None:
        super().__init__()
        module, *data = self.make_parts()
        refusals.check_module(module)
        self.model = module
        self.loaders = Loaders(module, *data)
        self.logs = Logs(module)
        self.events = Events(module, self.loaders.datamodule, self.logs)
        for owner in self.events.owners:
            refusals.refuse_hooks(owner)
        self.view = TrainerView(self)
        self.view.attach()

    def make_parts(self) -> tuple[Any, Any, Any, Any]:
        """Return the module, and the training, validation and test data that were given beside it."""
        raise NotImplementedError

    # Building.

    def build_data(self) -> Data:
        self.set_up()
        return self.loaders.build_data(self.purpose)

    def build_model(self) -> nn.Module:
        module = self.model
        self._refuse_what_would_not_run()
        if overrides(module, "setup") or overrides(module, "configure_model"):  # else it may do without the data
            self.set_up()
        module.zero_grad()
        self.events.note_modes()
        self.steps = Steps(module, self.events)
        if update_class := updates.choose(module):
            app = type(self)
            self.__class__ = type(app.__name__, (update_class, app), {"__module__": app.__module__})
        return module

    def set_up(self) -> None:
        """Do once what Lightning does before it makes the loaders. A test or a prediction comes after a fit's setup."""
        if self.events.stages:
            return
        self.events.stages = ["fit"] + ([self.purpose] if self.purpose in ("test", "predict") else [])
        owners = self.events.owners
        for owner in owners:
            if overrides(owner, "prepare_data"):
                self._prepare_data(owner)
        for stage in self.events.stages:
            for owner in owners:
                owner.setup(stage=stage)
        self.model.configure_model()

    def _prepare_data(self, owner: Any) -> None:
        rank = self.cluster.local_rank if getattr(owner, "prepare_data_per_node", True) else self.cluster.rank
        if rank == 0:
            with seeding.fork_rng():  # or this rank's `setup` would split the data otherwise than the others'
                owner.prepare_data()
        self.cluster.all_gather(None)

    def _refuse_what_would_not_run(self) -> None:
        module = self.model
        callbacks = module.configure_callbacks() or []
        refusals.refuse_callbacks(callbacks if isinstance(callbacks, Sequence) else [callbacks])
        if self.purpose == "predict":
            refusals.refuse_hooks_after_predicting(module)
        if self.purpose == "test" and not overrides(module, "test_step"):
            raise ConfigError(f"{type(module).__name__} has no test_step.")

    def build_optimizer(self) -> Optimizer | list[Optimizer]:
        module = self.model
        built, configs = optimizers.configure(module)
        if not built:  # dtrain needs one, so it gets one with nothing to change
            self.placeholder = nn.Parameter(torch.zeros((), device=self.device))
            built = [torch.optim.SGD([self.placeholder], lr=0.0)]
        if module.automatic_optimization:  # only `apply_gradients` lays the gradients out for a fused kernel
            optimizers.fuse(built[0])
        self.view.optimizers[:] = built
        self.view.wrapped_optimizers[:] = [optimizers.wrap(module, each, self.step_optimizer) for each in built]
        self.view.lr_scheduler_configs[:] = configs
        self.events.schedulers = [config.scheduler for config in configs]
        return built if len(built) > 1 else built[0]

    def build_curve(self) -> Any:
        return optim.OWN_RATES

    def build_hooks(self) -> Sequence[Hook]:
        module = self.model
        updates.check_settings(module, self.ctx)
        if self.build_metrics():
            raise ConfigError(
                f"metrics cannot apply to {type(module).__name__}'s own steps. Compute them with self.log."
            )
        has_batch_hooks = overrides(module, "on_train_batch_start") or overrides(module, "on_train_batch_end")
        if self.cluster.size > 1 and self.data.train and (has_batch_hooks or not module.automatic_optimization):
            self.data.train.require_samples_in_every_pass(type(module).__name__)
        hooks = [self.events, self.logs]
        return hooks if module.automatic_optimization else [*hooks, LeftoverGradients(list(module.parameters()))]

    # Steps.

    def step(self, batch: Any) -> Tensor | None:
        return self.steps.loss(batch)

    def valid_step(self, batch: Any) -> None:
        """Run `validation_step` or `test_step`. Its scores are what it logs."""
        if self.purpose == "test":
            self.steps.evaluate("test", batch, has_several_sets=False)
        else:
            self.steps.evaluate("validation", batch, has_several_sets=len(self.data.valid_sets) > 1)

    def predict_step(self, batch: Any) -> Any:
        return self.steps.predict(batch)

    def unpack(self, batch: Any) -> tuple[Any, Any]:
        """Take a batch's first part as the input of `forward`, for `summary` and for tracing."""
        return (batch[0], batch[-1]) if isinstance(batch, list | tuple) else (batch, None)

    def step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **options: Any) -> Any:
        raise ConfigError(f"To step an optimizer itself, {type(self.model).__name__} needs manual optimization.")

    def export(self, output: Path) -> None:
        to_lightning(self.model, output)
