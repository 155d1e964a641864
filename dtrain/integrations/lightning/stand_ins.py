"""Stand-ins for Lightning's logger, strategy and precision plugin. Whatever one lacks is refused by name."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import dtrain as dt
from dtrain.errors import ConfigError, did_you_mean
from dtrain.utils import private

if TYPE_CHECKING:
    from dtrain.integrations.lightning.estimator import LightningEstimator


class Missing(ConfigError, AttributeError):
    """The module uses something of Lightning's trainer that dtrain does not have. `hasattr` can ask for it."""


class StandIn:
    """Stands in for the object of Lightning's that a module reaches by `path`."""

    path = ""

    def __init__(self, estimator: "LightningEstimator") -> None:
        vars(self)["_estimator"] = estimator

    def __getattr__(self, name: str) -> Any:
        known = [each for each in dir(self) if not each.startswith("_") and each != "path"]
        hint = did_you_mean(name, known) or f" It has {', '.join(known)}."
        raise Missing(f"Under dtrain there is no {self.path}.{name}.{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        settable = getattr(type(self), name, None)
        if not (isinstance(settable, property) and settable.fset):
            self._refuse_setting(name)
        settable.fset(self, value)

    def _refuse_setting(self, name: str) -> NoReturn:
        raise ConfigError(f"Under dtrain {self.path}.{name} cannot be set. Give a setting, or steer from a dt.Hook.")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a data module, as for a loader worker, has no trainer."""
        return type(None), ()


class SummaryWriter(StandIn):
    """Takes a TensorBoard writer's commonest calls to the dashboard and the loggers, at the run's present step."""

    path = "self.logger.experiment"

    def add_scalar(self, tag: str, scalar_value: Any, *args: Any, **kwargs: Any) -> None:
        self._plot({tag: scalar_value})

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        self._plot({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()})

    def add_histogram(self, tag: str, values: Any, *args: Any, **kwargs: Any) -> None:
        numbers = torch.as_tensor(values).detach().float()
        spread, mean = torch.std_mean(numbers, correction=0)
        self.add_scalars(tag, {"mean": mean, "std": spread, "min": numbers.min(), "max": numbers.max()})

    def add_figure(
        self, tag: str, figure: Any, global_step: Any = None, close: bool = True, walltime: Any = None
    ) -> None:
        """Show a matplotlib figure, or a list of them."""
        figures = figure if isinstance(figure, list) else [figure]
        canvas_class = dt.require("matplotlib.backends.backend_agg", "add_figure").FigureCanvasAgg
        images = []
        for each in figures:
            canvas = canvas_class(each)
            canvas.draw()
            images.append(np.asarray(canvas.buffer_rgba())[..., :3])
            if close:
                dt.require("matplotlib.pyplot", "add_figure").close(each)
        self.add_images(tag, np.stack(images), dataformats="NHWC")

    def add_text(self, tag: str, text_string: str, *args: Any, **kwargs: Any) -> None:
        self._show(tag, text_string)

    def add_image(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "CHW"
    ) -> None:
        self.add_images(tag, img_tensor, dataformats=dataformats)

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "NCHW"
    ) -> None:
        images = torch.as_tensor(img_tensor).detach()
        for dimension in "NC":
            if dimension not in dataformats:
                images = images[None]
                dataformats = dimension + dataformats
        images = images.permute(*map(dataformats.index, "NCHW"))
        self._show(tag, images / 255 if images.dtype == torch.uint8 else images)

    def _plot(self, values: Mapping[str, Any]) -> None:
        if trainer := self._estimator.view.dtrain_trainer:
            trainer.plot(values)

    def _show(self, title: str, content: Any) -> None:
        if trainer := self._estimator.view.dtrain_trainer:
            trainer.show(title, content)


class Logger(StandIn):
    """Stands in for a TensorBoardLogger."""

    path = "self.logger"
    version = 0  # each run has a folder of its own

    @property
    def experiment(self) -> SummaryWriter:
        return SummaryWriter(self._estimator)

    @property
    def name(self) -> str:
        return self._estimator.ctx.name

    @property
    def log_dir(self) -> str | None:
        return self._estimator.view.log_dir

    save_dir = log_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self.experiment.add_scalar(name, value)

    def log_hyperparams(self, params: Any, metrics: Any = None) -> None:
        values = params if isinstance(params, Mapping) else vars(params)
        self.experiment.add_text("hyperparameters", "\n".join(f"{key} = {value}" for key, value in values.items()))


class FitLoop(StandIn):
    """Serves the call by which Lightning's modules get at their loader in `configure_optimizers`."""

    path = "self.trainer.fit_loop"

    def setup_data(self) -> None:
        """Do nothing, since the loaders are made before the optimizers."""


class Strategy(StandIn):
    """The backward pass of manual optimization, and the collectives."""

    path = "self.trainer.strategy"

    def __getattr__(self, name: str) -> Any:
        if name == private.LIGHTNING_OPTIMIZERS:
            return self._estimator.view.wrapped_optimizers
        return super().__getattr__(name)

    @property
    def root_device(self) -> torch.device:
        return self._estimator.device

    def backward(self, loss: Tensor, optimizer: None, *args: Any, **options: Any) -> None:
        self._estimator.manual_backward(loss, *args, **options)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Stack the ranks' tensors. As under Lightning, a single rank gets its tensor as it is."""
        if self._estimator.cluster.size == 1:
            return tensor
        return dt.gather((tensor if sync_grads else tensor.detach())[None])

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._estimator.cluster.all_gather(obj)[src]

    def barrier(self, name: str | None = None) -> None:
        self._estimator.cluster.all_gather(None)


class PrecisionPlugin(StandIn):
    """Serves `LightningModule.clip_gradients`. Gradients are never scaled when a module sees them."""

    path = "self.trainer.precision_plugin"

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str) -> None:
        if clip_val > 0:
            clip: Any = nn.utils.clip_grad_value_ if algorithm == "value" else nn.utils.clip_grad_norm_
            clip(dt.optim.parameters(optimizer), clip_val)
