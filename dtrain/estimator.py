"""The Estimator says what to train. The Trainer does the rest."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dtrain import optim
from dtrain.config import settings
from dtrain.config.context import get_ctx
from dtrain.config.opt import Frozen
from dtrain.data import Data
from dtrain.errors import ConfigError
from dtrain.hooks import Hook
from dtrain.metrics import criteria, named
from dtrain.metrics.meter import Step
from dtrain.progress import Progress
from dtrain.state import source
from dtrain.state.modules import ModuleFinder
from dtrain.storage.module_state import strip_compile_prefix
from dtrain.update import SERVICES, Provided, StepFunction, services

# What dtrain sets on an estimator, and saves by itself where that is needed.
OUR_ATTRIBUTES = frozenset({"ctx", "data", "optimizer", "progress", "device", "fresh", "_targets_checked"})
OUR_ATTRIBUTES |= {"step", "valid_step", SERVICES}
_FINDER = "_dtrain_module_finder"


class Estimator:
    """Says what to train. Subclass it with `build_data`, `build_model`, and either `build_criterion` or `step`.

    `self.ctx` holds the settings. To add some of your own, give the subclass a nested `class Settings(dt.Settings)`.

    Modules and parameters that the build methods leave in attributes are moved, trained, synchronised and saved with
    the model. Whatever else changes in the attributes during a run is saved and restored too, unless it is `transient`.
    """

    Settings: type[settings.Settings] = settings.Settings
    transient: Collection[str] = ()  # names of attributes that are no state, such as "cache" or "model.attention_maps"
    cannot_predict = ""  # a sentence with which `predict` refuses, for a model whose outputs are of no use as they are
    stands_without_data = False  # True says that `predict` and `export` need nothing that `build_data` leaves behind
    needs_best_metric = False  # True refuses a validation that gives no metric to pick the best by, as a study does
    made_from: Sequence[Any] = ()  # of a class that a library has generated: what a study compares in place of its code
    export_suffix = ""  # if the method `export` writes only one kind of file, and leaves the other formats to dtrain

    # The trainer sets each as soon as it exists.
    device: torch.device  # where this rank's model and batches are
    fresh: bool  # False if a checkpoint will replace the weights, so that pretrained ones need not be fetched
    progress: Progress  # its `step` and `epoch` count what is done
    data: Data  # from `build_data`
    model: Any  # from `build_model`
    loss_function: Any  # from `build_criterion`
    optimizer: Any  # from `build_optimizer`

    purpose = Provided[str](
        'What it is built for: "train", "validate", "test", "predict" or "export". Dry runs count as "train".'
    )
    cluster = Provided[Any](
        "Its ranks, with `rank`, `size`, `local_rank`, `local_size`, and `all_gather(value)` for objects."
    )
    total_steps = Provided[int | None](
        "The run's length in steps, for `build_curve` and later. It is None if the data is a stream that does not tell."
    )
    averaged_model = Provided[Any](
        "The model with the weights of the setting `average`, to call as a teacher: in eval mode, with no gradients."
    )

    _targets_checked = False

    def __init__(self) -> None:
        self.ctx = Frozen(get_ctx())

    def build_data(self) -> Data | None:
        """Return the `dt.data.Data` to train and validate on. It is called first, and kept as `self.data`.

        Return None if the step makes its own data, as in reinforcement learning. Then every batch is None.
        """
        raise ConfigError(f"{type(self).__name__} needs a build_data method that returns a dt.data.Data.")

    def build_model(self) -> nn.Module | Mapping[str, nn.Module]:
        """Return the model, or a dict of modules, which becomes a `ModuleDict`. It is kept as `self.model`."""
        raise ConfigError(f"{type(self).__name__} needs a build_model method that returns a torch.nn.Module.")

    def build_criterion(self) -> Callable[..., Tensor] | None:
        """Return the loss, a function of (output, target) that gives a mean. Your own `step` needs none."""
        return None

    def build_optimizer(self) -> Optimizer | Sequence[Optimizer] | Mapping[str, Any]:
        """Return the optimizer. By default it is made from the settings, for all of `named_parameters`.

        A list of optimizers shares one backward pass. With a dict of named ones, a step calls `step(batch, name)` for
        each in turn.
        """
        return optim.build(self.named_parameters(), self.ctx)

    def build_curve(self) -> Callable[[int], float] | LRScheduler | None:
        """Return the learning rate as a function of the step, or a torch scheduler, or None to follow `lr_curve`.

        By default it is a scheduler that was left among the attributes, if there is one. dtrain steps the scheduler.
        If your code steps schedulers or sets the groups' rates itself, return `dt.optim.OWN_RATES`.
        """
        return next((value for value in reversed(vars(self).values()) if isinstance(value, LRScheduler)), None)

    def build_metrics(self) -> Sequence[Any] | Mapping[str, Any]:
        """Return the metrics to compute from a step's output and target. Those of the setting `metrics` are added.

        Give names such as "f1", functions of (output, target) or torchmetrics objects, in a list or a dict.
        """
        return self.ctx.metrics

    def build_hooks(self) -> Sequence[Hook]:
        """Return the `dt.Hook` objects of the run, in the order in which they are to be called."""
        return []

    def optimize(self, batch: Any) -> None:
        """Make one update. Override it for a method that is more than a loss, such as SAM or gradient surgery.

        By default it calls `compute_gradients` and `apply_gradients`, with named optimizers for each in turn. `batch`
        stands for the samples of all ranks and passes: pass it on, and read them in `step`.
        """
        for name in step_names(self):  # through the class, since an app may have helpers of these names
            Estimator.compute_gradients(self, batch, optimizer=name)
            Estimator.apply_gradients(self)

    def compute_gradients(self, batch: Any, step: StepFunction | None = None, *, optimizer: str = "") -> Tensor:
        """Leave the whole batch's gradient in each parameter's `.grad`, and return the whole batch's mean loss.

        It runs `step`, or the function given, on every pass and rank. The gradient is unscaled and not clipped, and
        replaces any earlier one. Call it inside `optimize`, as often as you like, and on every rank alike.

        `batch` may also be one of your own, such as a sample of a replay buffer, which is not divided. With named
        optimizers, `optimizer` says whose parameters get the gradient.
        """
        return services(self).updater.compute_gradients(batch, step, optimizer)

    def apply_gradients(self) -> None:
        """Clip what is in `.grad` to `clip_norm`, and step the optimizers whose gradients have been computed."""
        services(self).updater.apply_gradients()

    def step(self, batch: Any, *args: Any, **kwargs: Any) -> Tensor | Step | None:
        """Return the mean loss of a batch, or a `dt.Step` that also has metrics, or None to skip the update.

        The batch is on the device already, and dtrain does the backward pass and the update. By default the loss is
        `criterion(forward(input), target)`, with input and target from `unpack`. With named optimizers the call is
        `step(batch, name)`.
        """
        return self._supervised(batch)

    def _supervised(self, batch: Any) -> Step:
        inputs, target = self.unpack(batch)
        output = self.forward(inputs)
        known = known_loss(self)
        is_first = not (torch.compiler.is_compiling() or self._targets_checked)
        target = criteria.conform_target(known, output, target, is_first)
        if is_first:
            self._targets_checked = True
        target, count = criteria.prepare_labels(known, output, target)
        return Step(self.criterion(output, target), count, None, output, target)

    def valid_step(self, batch: Any) -> Tensor | Step | Mapping[str, Any] | None:
        """Score a validation batch, in eval mode and without gradients. By default it calls `step`.

        It may also do without a loss, and return a dict of means, or a `dt.Step` with metrics or with output and
        target.
        """
        if isinstance(self.optimizer, Mapping):
            return self.step(batch, next(iter(self.optimizer)))
        return self.step(batch)

    def predict_step(self, batch: Any) -> Any:
        """Override it to give `predict` the output for a whole batch, as it comes. By default that calls `forward`."""
        return self.forward(self.unpack(batch)[0])

    def unpack(self, batch: Any) -> tuple[Any, Any]:
        """Return the input and the target of a batch. Override it if a batch is not such a pair already."""
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ConfigError(
                "The data does not come as (input, target) pairs. Give it so, as in dt.fit(model, (x, y)), or write an"
                " estimator with a step or unpack of its own."
            )
        return batch[0], batch[1]

    def forward(self, inputs: Any) -> Any:
        """Return the model's output for the inputs. The default `step`, `predict` and `export` all call it."""
        if type(self.model) is nn.ModuleDict:
            raise ConfigError(f"The model has several parts, so {type(self).__name__} needs a forward of its own.")
        try:
            return self.model(inputs)
        except TypeError as error:
            if takes(self.model.forward, inputs):
                raise
            raise ConfigError(
                f"The model cannot be called with one input: {error}. Give {type(self).__name__} a forward that passes"
                " it what it needs, as in self.model(*inputs), and an unpack that returns (inputs, target)."
            ) from None

    def criterion(self, output: Any, target: Any) -> Tensor:
        """Return the mean loss of an output. By default it calls what `build_criterion` returned."""
        if self.loss_function is None:
            raise ConfigError(f"{type(self).__name__} needs a build_criterion method, or a step method of its own.")
        try:
            return self.loss_function(output, target)
        except IndexError as error:
            if not isinstance(self.loss_function, criteria.CLASS_LOSSES):
                raise
            raise criteria.out_of_range_error(error, output.shape[1]) from None

    def pred(self, output: Tensor) -> Tensor:
        """Return the labels that an output stands for, which by default are the largest along dimension 1.

        A single score is read as a logit. Under a binary loss, each score is a label of its own.
        """
        if output.ndim > 1 and output.shape[1] > 1 and not isinstance(self.loss_function, criteria.BINARY_LOSSES):
            return output.argmax(1)
        labels = (output > (0.5 if isinstance(self.loss_function, nn.BCELoss) else 0)).long()
        return labels.squeeze(1) if labels.ndim > 1 else labels

    def modules(self) -> dict[str, nn.Module]:
        """The model and every other module or parameter that the attributes hold, however deep, by name."""
        left_out = OUR_ATTRIBUTES | {"model", *transient_names(self)}
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        return vars(self).setdefault(_FINDER, ModuleFinder((Estimator, Data, Hook))).find(self.model, attributes)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters of all `modules`. The model's have their own names; the others', their attribute's first."""
        found: dict[nn.Parameter, str] = {}
        for owner, module in self.modules().items():
            for name, param in module.named_parameters("" if owner == "model" else owner):
                found.setdefault(param, strip_compile_prefix(name))
        return optim.Parameters(((name, param) for param, name in found.items()), self.modules().values())


def has_default_step(estimator: Estimator) -> bool:
    """Whether the step is dtrain's own, on (input, target) pairs as they come."""
    app = type(estimator)
    return app.step in (Estimator.step, ClassEstimator.step) and app.unpack is Estimator.unpack


def has_own_optimize(estimator: Estimator) -> bool:
    """Whether the app overrides `optimize`. One that it calls itself, or that takes no batch, is only its helper."""
    return is_override(estimator, "optimize") and takes(estimator.optimize, "batch")


def has_own_predict_step(estimator: Estimator) -> bool:
    return is_override(estimator, "predict_step") and takes(estimator.predict_step, "batch")


def is_override(estimator: Estimator, name: str) -> bool:
    """Whether the app has a method of this name that none of its other methods calls, and so leaves to dtrain."""
    method = getattr(type(estimator), name)
    if not callable(method) or method is getattr(Estimator, name):
        return False
    members = (member for cls in type(estimator).__mro__ for key, member in vars(cls).items() if key != name)
    functions = (inspect.unwrap(member) for member in members if isinstance(member, FunctionType))
    return not any(f"self.{name}" in source.dotted_names(function.__code__) for function in functions)


def forget_found_modules(estimator: Estimator) -> None:
    """Have `modules` look into large attributes anew, which it otherwise does only when they are replaced."""
    vars(estimator).pop(_FINDER, None)


def transient_names(owner: Estimator | Hook) -> list[str]:
    """The names in `transient`. An app may have an attribute of that name which means something else."""
    names = type(owner).transient
    if isinstance(names, str):
        return [names]
    if isinstance(names, list | tuple | set | frozenset):
        return [name for name in names if isinstance(name, str)]
    return []


def named_layers(estimator: Estimator) -> dict[str, nn.Module]:
    modules = estimator.modules().items()
    return {name: layer for key, module in modules for name, layer in module.named_modules(prefix=f"self.{key}")}


def named_buffers(estimator: Estimator) -> dict[str, Tensor]:
    modules = estimator.modules().items()
    return {name: buffer for key, module in modules for name, buffer in module.named_buffers(f"self.{key}")}


def all_layers(estimator: Estimator) -> list[nn.Module]:
    return list(named_layers(estimator).values())


def all_buffers(estimator: Estimator) -> list[Tensor]:
    return list(named_buffers(estimator).values())


def takes(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether a function's signature allows for these arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def step_names(estimator: Estimator) -> list[str]:
    """The names that `call_step` is given in one training step, in order."""
    return list(estimator.optimizer) if isinstance(estimator.optimizer, Mapping) else [""]


def call_step(estimator: Estimator, batch: Any, name: str, function: StepFunction | None = None) -> Step | None:
    """The one place where dtrain calls `step`, or a `function` in its place. `name` is the optimizer's, if any."""
    if function is not None:
        return as_step(function(batch))
    return as_step(estimator.step(batch, name) if name else estimator.step(batch))


def call_valid_step(estimator: Estimator, batch: Any) -> Step | None:
    return as_step(estimator.valid_step(batch), scoring=True)


def as_step(result: Any, scoring: bool = False) -> Step | None:
    """Turn what `step` or `valid_step` returned into a Step. Only `scoring` can do without a loss."""
    if scoring and isinstance(result, Mapping) and all(map(_is_mean, result.values())):
        result = Step(result.get("loss"), metrics={name: value for name, value in result.items() if name != "loss"})
    if result is None:
        return None
    step = result if type(result) is Step else Step(result)
    is_scalar = isinstance(step.loss, Tensor) and step.loss.numel() == 1
    if not is_scalar and not (scoring and step.loss is None):
        found = f"a tensor of shape {list(step.loss.shape)}" if isinstance(step.loss, Tensor) else repr(step.loss)
        raise ConfigError(f"A step must return its mean loss as a tensor of one number, or a dt.Step; not {found:.80}.")
    return step


def _is_mean(value: Any) -> bool:
    """Whether a value is a number, or a pair of a number and its count."""
    parts = value if isinstance(value, tuple) and len(value) == 2 else [value]
    return all(torch.as_tensor(part).numel() == 1 for part in parts)


class ClassEstimator(Estimator):
    """An estimator for classifiers, which needs only `build_data` and `build_model`.

    Its loss is cross-entropy, with the settings `label_smoothing` and `ignore_label`. It reports top1, and top5 given
    over five classes.
    """

    def build_criterion(self) -> Callable[..., Tensor]:
        """Return cross-entropy."""
        return nn.CrossEntropyLoss(ignore_index=self._ignored, label_smoothing=self.ctx.label_smoothing)

    def build_metrics(self) -> Mapping[str, Any]:
        """Return top1 and top5, unless `metric` is overridden, and those of the setting `metrics`."""
        # The same scores as `metric` gives, but taken over many batches at once.
        return ({} if self._own_metric else self._top_metrics()) | {name: name for name in self.ctx.metrics}

    def metric(self, output: Tensor, target: Tensor) -> dict[str, Any]:
        """Return means over a batch by name: top1 and top5, as fractions. Override it to report others."""
        sums = {name: metric.sums(output, target) for name, metric in self._top_metrics().items()}
        return {name: pair[0] / pair[1] for name, pair in sums.items() if pair.numel()}

    def step(self, batch: Any) -> Tensor | Step | None:
        """Return the loss as `Estimator.step` does, with the means of `metric`."""
        step = self._supervised(batch)
        if self._own_metric:
            step.metrics = self.metric(step.output.detach(), step.target)
        return step

    @property
    def _own_metric(self) -> bool:
        return type(self).metric is not ClassEstimator.metric

    @property
    def _ignored(self) -> int:
        return ignored_label(self)

    def _top_metrics(self) -> dict[str, named.Additive]:
        top1, top5 = (named.by_name(name, self.pred, self._ignored) for name in ("top1", "top5"))

        def over_five(output: Tensor, target: Tensor) -> Tensor:
            applies = (
                output.ndim > 1 and output.shape[1] > 5 and not isinstance(self.loss_function, criteria.BINARY_LOSSES)
            )
            return top5.sums(output, target) if applies else torch.empty(0)

        return {"top1": top1, "top5": named.Additive(over_five)}


def metrics_by_name(metrics: Any) -> dict[str, Any]:
    """Name what `build_metrics` returned. Outside a dict, a function has its own name and an object its class's."""
    if isinstance(metrics, Mapping):
        return dict(metrics)
    is_single = isinstance(metrics, str) or callable(metrics) or not isinstance(metrics, Iterable)
    listed = [metrics] if is_single else list(metrics)
    found = {m if isinstance(m, str) else getattr(m, "__name__", type(m).__name__): m for m in listed}
    if len(found) < len({m if isinstance(m, str) else id(m) for m in listed}):
        raise ConfigError('Two of the metrics have one name. Give them as a dict, as in {"first": ..., "second": ...}.')
    return found


def known_loss(estimator: Estimator) -> Any:
    """The loss that `build_criterion` returned, unless a `criterion` method stands between it and the targets."""
    return estimator.loss_function if type(estimator).criterion is Estimator.criterion else None


def ignored_label(estimator: Estimator) -> int:
    """The label that counts in no loss or metric: the setting `ignore_label`, or else the criterion's own."""
    own = getattr(getattr(estimator, "loss_function", None), "ignore_index", -100)
    return own if estimator.ctx.ignore_label is None else estimator.ctx.ignore_label


def classifies(estimator: Estimator, output: Tensor) -> bool:
    """Whether each sample has one label. Several outputs under binary cross-entropy are a label each."""
    loss = estimator.loss_function
    if isinstance(loss, criteria.BINARY_LOSSES):
        return output.shape[1:].numel() == 1
    has_classes = estimator.data.classes or {"top1", "accuracy"} & {*estimator.ctx.metrics}
    return isinstance(loss, criteria.CLASS_LOSSES) or bool(has_classes) or isinstance(estimator, ClassEstimator)


def class_names(estimator: Estimator, count: int) -> list[str]:
    """The names of the data's classes, filled up to `count` with numbers, since a model may have outputs to spare."""
    names = [str(name) for name in estimator.data.classes or ()]
    return names + list(map(str, range(len(names), count)))
