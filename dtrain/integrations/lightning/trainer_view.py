"""The object that a module gets as `self.trainer`."""

import math
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from dtrain.errors import ConfigError
from dtrain.integrations.lightning.checkpoint import to_lightning
from dtrain.integrations.lightning.classes import base_of, import_beside
from dtrain.integrations.lightning.stand_ins import FitLoop, Logger, PrecisionPlugin, StandIn, Strategy
from dtrain.utils import private

if TYPE_CHECKING:
    from dtrain.integrations.lightning.estimator import LightningEstimator

_PRECISIONS = {"fp32": "32-true", "tf32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_FUNCTIONS = {"train": "fit", "validate": "validate", "test": "test", "predict": "predict", "export": "predict"}


class TrainerView(StandIn):
    """The run in the terms of Lightning's Trainer."""

    path = "self.trainer"

    # A batch is a whole optimizer step's, whatever `accumulate` is, and nothing but the settings limits a run.
    accumulate_grad_batches = 1
    limit_train_batches = limit_val_batches = limit_test_batches = 1.0
    fast_dev_run = sanity_checking = barebones = False
    min_epochs = min_steps = gradient_clip_algorithm = None
    progress_bar_callback = checkpoint_callback = early_stopping_callback = None
    callbacks = checkpoint_callbacks = ()
    log_every_n_steps = 50  # Lightning's default, by which modules space their own plots

    def __init__(self, estimator: "LightningEstimator") -> None:
        super().__init__(estimator)
        logger = Logger(estimator)
        vars(self).update(
            logger=logger,
            loggers=[logger],
            fit_loop=FitLoop(estimator),
            strategy=Strategy(estimator),
            precision_plugin=PrecisionPlugin(estimator),
            optimizers=[],
            wrapped_optimizers=[],
            lr_scheduler_configs=[],
            dtrain_trainer=None,  # from the hooks' `begin` on
        )

    def attach(self) -> None:
        """Become the trainer of the module and of its data module."""
        module = self._estimator.model
        _route_log(base_of(module))
        module.trainer = self
        if (datamodule := self._estimator.loaders.datamodule) is not None:
            datamodule.trainer = self

    def join(self, dtrain_trainer: Any) -> None:
        vars(self)["dtrain_trainer"] = dtrain_trainer

    # The module and its data.

    @property
    def lightning_module(self) -> Any:
        return self._estimator.model

    model = lightning_module

    @property
    def datamodule(self) -> Any:
        self._set_up()
        return self._estimator.loaders.datamodule

    @property
    def train_dataloader(self) -> Any:
        return self._loader("train")

    @property
    def val_dataloaders(self) -> Any:
        return self._loader("val")

    @property
    def test_dataloaders(self) -> Any:
        return self._estimator.loaders.made.get("test")

    @property
    def predict_dataloaders(self) -> Any:
        return self._estimator.loaders.made.get("predict")

    def _loader(self, split: str) -> Any:
        if not hasattr(self._estimator, "data"):  # the loaders are being made
            return self._estimator.loaders.made.get(split)
        self._set_up()
        return self._estimator.loaders.get(split)

    def _set_up(self) -> None:
        """Set the data up for a module that asks for it, where dtrain would have done without, as in `predict`."""
        if hasattr(self._estimator, "data"):
            self._estimator.set_up()

    @property
    def num_training_batches(self) -> float:
        train = self._data("num_training_batches").train
        return (train and train.num_batch) or math.inf

    @property
    def num_val_batches(self) -> list[float]:
        return [split.num_batch or math.inf for split in self._data("num_val_batches").valid_sets.values()]

    @property
    def num_test_batches(self) -> list[float]:
        test = self._data("num_test_batches").test
        return [test.num_batch or math.inf] if test else []

    def _data(self, wanted: str) -> Any:
        if not hasattr(self._estimator, "data"):
            raise ConfigError(f"self.trainer.{wanted} is not known before the loaders are made. Read it later.")
        return self._estimator.data

    # How far the run is, and how far it goes.

    @property
    def current_epoch(self) -> int:
        """An epoch lasts through its validation."""
        done = self._estimator.progress.epoch
        return done - 1 if self._estimator.events.is_epoch_ending else done

    @property
    def global_step(self) -> int:
        """Manual optimization counts each step of each optimizer."""
        estimator = self._estimator
        return estimator.progress.step if estimator.model.automatic_optimization else estimator.events.manual_steps

    @property
    def is_last_batch(self) -> bool:
        if self.num_training_batches == math.inf:
            raise ConfigError("self.trainer.is_last_batch needs a loader that has a length. Give it a __len__.")
        return self._estimator.events.batch_idx + 1 >= self.num_training_batches

    @property
    def max_epochs(self) -> int:
        return math.ceil(self._estimator.ctx.max_ep or -1)

    @property
    def max_steps(self) -> int:
        return self._estimator.ctx.max_steps or -1

    @property
    def estimated_stepping_batches(self) -> float:
        self._data("estimated_stepping_batches")
        return self._estimator.total_steps or math.inf

    @property
    def check_val_every_n_epoch(self) -> int | None:
        return self._estimator.ctx.validate_ep or None

    @property
    def should_stop(self) -> bool:
        return False  # the run stops as soon as it is told to

    @should_stop.setter
    def should_stop(self, stop: bool) -> None:
        if stop and self.dtrain_trainer and self.dtrain_trainer.is_training:
            self.dtrain_trainer.command("stop")

    # What is running.

    @property
    def state(self) -> Any:
        states = import_beside(self.lightning_module, "trainer.states")
        function = states.TrainerFn(_FUNCTIONS[self._estimator.purpose])
        return states.TrainerState(states.TrainerStatus.RUNNING, function, states.RunningStage(self._stage))

    @property
    def _stage(self) -> str:
        function = _FUNCTIONS[self._estimator.purpose]
        if function != "fit":
            return function
        return "validate" if self.dtrain_trainer and self.dtrain_trainer.phase == "valid" else "train"

    @property
    def training(self) -> bool:
        return self._stage == "train"

    @property
    def validating(self) -> bool:
        return self._stage == "validate"

    @property
    def testing(self) -> bool:
        return self._stage == "test"

    @property
    def predicting(self) -> bool:
        return self._stage == "predict"

    @property
    def evaluating(self) -> bool:
        return self.validating or self.testing

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self._estimator.logs.callback_metrics(self.training)

    logged_metrics = progress_bar_metrics = callback_metrics

    @property
    def precision(self) -> str:
        return _PRECISIONS[self._estimator.ctx.precision]

    @property
    def gradient_clip_val(self) -> float | None:
        return self._estimator.ctx.clip_norm

    # The ranks.

    @property
    def global_rank(self) -> int:
        return self._estimator.cluster.rank

    @property
    def local_rank(self) -> int:
        return self._estimator.cluster.local_rank

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def world_size(self) -> int:
        return self._estimator.cluster.size

    @property
    def num_devices(self) -> int:
        return self._estimator.cluster.local_size

    @property
    def num_nodes(self) -> int:
        return self.world_size // self.num_devices

    @property
    def node_rank(self) -> int:
        return self.global_rank // self.num_devices

    # Output.

    @property
    def log_dir(self) -> str | None:
        folder = self.dtrain_trainer.run_dir if self.dtrain_trainer else self._estimator.ctx.model_dir
        return folder and str(folder)

    @property
    def default_root_dir(self) -> str:
        return self.log_dir or str(self._estimator.ctx.work_dir)

    def save_checkpoint(self, filepath: Any, weights_only: bool = True) -> None:
        """Write a file for `load_from_checkpoint`, on the chief."""
        if self.is_global_zero:
            to_lightning(self.lightning_module, filepath)

    def print(self, *args: Any, **options: Any) -> None:
        if self.is_global_zero:
            print(*args, **options)

    def add_log(self, *args: Any, **kwargs: Any) -> None:
        self._estimator.logs.add(*args, **kwargs)


@cache
def _route_log(base: Any) -> None:
    """Have `LightningModule.log` come here for a module that dtrain trains. For any other it stays as it is.

    It is replaced on the class, since a module may override `log` and call `super().log`.
    """
    lightnings_own = base.log

    @wraps(lightnings_own)
    def log(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        trainer = private.lightning_trainer(module)
        if isinstance(trainer, TrainerView):
            trainer.add_log(*args, **kwargs)
        else:
            lightnings_own(module, *args, **kwargs)

    base.log = log
