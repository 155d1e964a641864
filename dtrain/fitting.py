"""`dt.fit`: training a model and data that the user already has, with no subclass to write."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dtrain import optim
from dtrain.data import Data
from dtrain.data.mixtures.declared import Zip, as_mixture
from dtrain.data.mixtures.zipped import ZipSplit
from dtrain.errors import ConfigError
from dtrain.estimator import ClassEstimator, Estimator, metrics_by_name
from dtrain.hooks import Hook, as_hook_list
from dtrain.metrics import criteria
from dtrain.metrics.meter import Step
from dtrain.result import Result
from dtrain.trainer import train

# By the package and name of a base class: the module that trains such models. It is imported only for one of them.
# Its `estimator_for_fit` returns an estimator class, or None for a model that is to be trained like any other.
_INTEGRATIONS = {
    ("lightning", "LightningModule"): "dtrain.integrations.lightning",
    ("pytorch_lightning", "LightningModule"): "dtrain.integrations.lightning",
    ("transformers", "PreTrainedModel"): "dtrain.integrations.transformers",
    ("peft", "PeftModel"): "dtrain.integrations.transformers",
}


def fit(
    model: nn.Module,
    train_set: Any = None,
    valid_set: Any = None,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    metrics: Sequence[Any] | Mapping[str, Any] = (),
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    scheduler: LRScheduler | None = None,
    hooks: Sequence[Hook] = (),
    **settings: Any,
) -> Result:
    """Train a model in place, with no estimator to write, and return the `dt.Result`.

    Args:
        model: Any module. It is called with a batch's input. A Hugging Face model is given dicts, and computes its
            own loss, as `dt.from_transformers` describes. A LightningModule trains as it is, by its own steps.
        train_set: (input, target) samples, as tensors, a Dataset, a DataLoader or whatever else `dt.data.Data` takes.
            It may also be a whole `Data`. For a `Zip`, the loss is the sum of its sources' losses. A LightningModule
            also takes a LightningDataModule, or none if it has its own loaders.
        valid_set: The samples to validate on, likewise.
        loss: A function of (output, target) that gives a mean. Without one, or with a cross-entropy, the model is a
            classifier and reports top1.
        collate: Joins a list of samples into a batch. By default a DataLoader's `collate_fn`, or torch's.
        metrics: Names such as "mae", functions of (output, target) or torchmetrics objects, in a list or a dict.
        optimizer: One over the model's parameters, or a list of them. By default it is made from the settings.
        scheduler: A torch scheduler, which dtrain steps after each step, or as `dt.optim.per_epoch` has marked it.
        hooks: `dt.Hook` objects.
        **settings: Any of dtrain's settings, such as `max_ep=5` or `model_dir="runs/a"`.
    """
    if isinstance(train_set, Data) and valid_set is not None:
        raise ConfigError("The training set is a Data, which has a valid split of its own. Put valid_set in there.")
    if isinstance(train_set, Data) and collate is not None:
        raise ConfigError("The training set is a Data, which has a collate function of its own. Put collate in there.")
    optimizer = optimizer or (scheduler.optimizer if scheduler else None)
    original_groups = {each: each.param_groups for each in optim.flatten(optimizer or []).values()}

    base: Any = None
    if integration := _integration_for(model):
        options = {"loss": loss, "collate": collate, "has_optimizer": optimizer is not None}
        base = integration.estimator_for_fit(model, train_set, valid_set, **options)
    is_supervised = base is None
    base = base or _supervised(model, train_set, valid_set, loss, collate)

    class Fit(base):
        def build_optimizer(self) -> Any:
            if optimizer is None:
                return super().build_optimizer()
            for each, groups in original_groups.items():  # copies, since a fork may build the estimator twice
                each.param_groups = [dict(group) for group in groups]
            return optimizer

        def build_curve(self) -> Any:
            return scheduler or super().build_curve()

        def build_metrics(self) -> Mapping[str, Any]:
            return metrics_by_name(super().build_metrics()) | metrics_by_name(metrics)

        def build_hooks(self) -> Sequence[Hook]:
            return [*super().build_hooks(), *as_hook_list(hooks)]

    is_zip = (
        isinstance(train_set.train, ZipSplit) if isinstance(train_set, Data) else isinstance(as_mixture(train_set), Zip)
    )
    estimator = _summing_sources(Fit) if is_zip and is_supervised else Fit
    estimator.__name__ = type(model).__name__
    with ExitStack() as undo:  # so that this fit's curve and `freeze` do not carry over into the next
        for param in model.parameters():
            undo.callback(setattr, param, "requires_grad", param.requires_grad)
        for each, groups in original_groups.items():
            undo.callback(_restore_param_groups, each, groups)
        return train(estimator, **settings)


def _integration_for(model: nn.Module) -> Any:
    """The module that trains this kind of model, or None. Classes are known by name, so that no library is imported."""
    bases = [(cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__]
    return next((importlib.import_module(_INTEGRATIONS[base]) for base in bases if base in _INTEGRATIONS), None)


def _supervised(model: nn.Module, train_set: Any, valid_set: Any, loss: Any, collate: Any) -> type[Estimator]:
    """The estimator for a model that is called with the inputs of (input, target) pairs."""
    if train_set is None:
        raise ConfigError("dt.fit needs the samples to train on, as in dt.fit(model, (x, y)).")
    if getattr(getattr(model, "training_step", None), "__self__", model) is not model:
        raise ConfigError("Give dt.fit the LightningModule itself, not a wrapper. To compile it, set compile=True.")
    loss = None if loss is F.cross_entropy else criteria.as_module(loss)
    base: Any = ClassEstimator if loss is None or isinstance(loss, criteria.CLASS_LOSSES) else Estimator

    class Supervised(base):
        def build_data(self) -> Data:
            return train_set if isinstance(train_set, Data) else Data(train_set, valid_set, collate=collate)

        def build_model(self) -> nn.Module:
            return model

        def build_criterion(self) -> Any:
            return super().build_criterion() if loss is None else loss

    return Supervised


def _summing_sources(supervised: Any) -> type[Estimator]:
    """Subclass an estimator for the batches of a Zip: the loss is the sum of each source's mean loss."""

    class FitZip(supervised):
        def step(self, batch: Any) -> Step:
            steps = {}
            parts = batch if isinstance(batch, Mapping) else dict(enumerate(batch))
            for name, part in parts.items():
                steps[name] = super().step(part)
            metrics = {f"{name}/loss": step.loss for name, step in steps.items()}
            total = Step(sum(step.loss for step in steps.values()), metrics=metrics)
            outputs = [step.output for step in steps.values()]
            targets = [step.target for step in steps.values()]
            if _can_be_concatenated(outputs) and _can_be_concatenated(targets):
                total.output = torch.cat([output.detach() for output in outputs])
                total.target = torch.cat(targets)
            return total

        def valid_step(self, batch: Any) -> Any:
            return super().step(batch)

    return FitZip


def _can_be_concatenated(values: list[Any]) -> bool:
    return all(isinstance(value, Tensor) and value.shape[1:] == values[0].shape[1:] for value in values)


def _restore_param_groups(optimizer: Optimizer, original_groups: list[dict[str, Any]]) -> None:
    """Give an optimizer back the rates and options that it was built with.

    What else is in its groups, such as a count of steps, is its state, and stays as training has left it. Groups
    that the run has added are taken out again.
    """
    for trained, original in zip(optimizer.param_groups, original_groups, strict=False):
        original.update({key: trained[key] for key in original if key not in optim.CONFIGURED_KEYS})
    for added in optimizer.param_groups[len(original_groups) :]:
        for param in added["params"]:
            optimizer.state.pop(param, None)
    optimizer.param_groups = original_groups
