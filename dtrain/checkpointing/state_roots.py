"""The roots of the search for the user's state, and what the search leaves out."""

import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from dtrain import optim
from dtrain.data import Data
from dtrain.estimator import OUR_ATTRIBUTES, ClassEstimator, Estimator, all_layers, transient_names
from dtrain.hooks import Hook
from dtrain.state.kinds import Kind, has_state_dict, is_framework_code, kind_of
from dtrain.steering.groups import mark_added_groups
from dtrain.utils import private

Skipped = Mapping[int, tuple[Any, set[str]]]  # by id: an object, and names of its attributes

_STEP_METHODS = "optimize", "step", "valid_step", "unpack", "forward", "criterion", "pred", "metric"
_SAVED_WITH_OPTIMIZER = {"param_groups", "defaults", "step", *private.OPTIMIZER_BOOKKEEPING}
# A layer's mode is saved separately, and an RNN's references follow from its weights.
_SKIPPED_IN_LAYERS = "training", private.RNN_WEIGHT_REFERENCES


def is_saved_by_dtrain(cls: type) -> bool:
    """Whether dtrain itself saves the state of a class's instances: its own classes, and streams with a position."""
    if issubclass(cls, IterableDataset | DataLoader) and has_state_dict(cls):
        return True
    is_in_dtrain = str(cls.__module__).startswith("dtrain.") and not cls.__module__.startswith("dtrain.state")
    return is_in_dtrain and not (issubclass(cls, Dataset | nn.Module | Hook) or cls.__module__ == "dtrain.data.augment")


def is_saved_by_state_dict(cls: type) -> bool:
    """Whether an instance's `state_dict` stands for its attributes.

    A hook's is saved separately, and an optimizer's is not all of its state.
    """
    return has_state_dict(cls) and not issubclass(cls, Hook | Estimator | Optimizer)


class OptimizerMembers:
    """Exposes the parameters of each param group as state, since a hook that swaps a layer changes them too."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._counts = {optimizer: len(optimizer.param_groups) for optimizer in optimizers}

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer, count in self._counts.items() for group in optimizer.param_groups[:count]]

    def state_dict(self) -> list[list[Any]]:
        return [list(group["params"]) for group in self._groups()]

    def load_state_dict(self, members: list[list[Any]]) -> None:
        for group, params in zip(self._groups(), members, strict=False):
            group["params"][:] = params


class AddedGroups:
    """Exposes as state the param groups that each optimizer gains from now on.

    It has their parameters, and the options that hold even for a fork whose optimizer starts anew. The optimizer's own
    state has the rest.
    """

    _KEYS = "lr", "lr_multiple", "weight_decay", "weight_decay_multiple", "weight_decay_written"

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._counts = {optimizer: len(optimizer.param_groups) for optimizer in optimizers}

    def state_dict(self) -> list[list[dict[str, Any]]]:
        return [
            [self._describe(group) for group in optimizer.param_groups[count:]]
            for optimizer, count in self._counts.items()
        ]

    def _describe(self, group: dict[str, Any]) -> dict[str, Any]:
        return {"params": list(group["params"])} | {key: group[key] for key in self._KEYS if key in group}

    def load_state_dict(self, added: list[list[dict[str, Any]]]) -> None:
        for (optimizer, count), groups in zip(self._counts.items(), added, strict=False):
            for group in optimizer.param_groups[count + len(groups) :]:
                for param in group["params"]:
                    optimizer.state.pop(param, None)
            del optimizer.param_groups[count + len(groups) :]
            present = optimizer.param_groups[count:]
            for live, group in zip(present, groups, strict=False):
                live["params"][:] = group["params"]
            for group in groups[len(present) :]:
                optimizer.param_groups.append(optimizer.defaults | group | {"params": list(group["params"])})
            mark_added_groups(optimizer)


def optimizer_roots(estimator: Estimator) -> dict[str, Optimizer]:
    """Return the optimizers, and those that they wrap, by name.

    What their `state_dict` leaves out, such as a level of noise, is in their attributes.
    """
    optimizers = optim.flatten(getattr(estimator, "optimizer", []))
    found = {f"optimizer {name}".strip(): optimizer for name, optimizer in optimizers.items()}
    inner = ((f"{name}.{key}", value) for name, optimizer in found.items() for key, value in vars(optimizer).items())
    return found | {name: value for name, value in inner if isinstance(value, Optimizer)}


def outside_objects(estimator: Estimator, trainer: Any) -> dict[str, Any]:
    """Return, by name, the objects that the user's objects may refer to, but that are saved elsewhere."""
    found = {"trainer": trainer, "self.ctx": estimator.ctx, "self.progress": estimator.progress}
    functions: dict[str, Any] = {"random": random.random, "np.random": np.random.rand}
    found |= {name: function.__self__ for name, function in functions.items()}
    return found | {"torch.default_generator": torch.default_generator, "self.data": estimator.data}


def data_roots(estimator: Estimator) -> dict[str, Any]:
    """Return the data's roots: the user's sets and transforms, and the Data itself, for a subclass's attributes."""
    transient = transient_names(estimator)
    given = estimator.data.roots.items()
    roots = {name: root for name, root in given if name not in transient and not is_saved_by_dtrain(type(root))}
    return roots | {"data": estimator.data}


def skipped_attributes(estimator: Estimator, hooks: Sequence[Hook], read_by_data: Skipped) -> dict[int, set[str]]:
    """Return the names of the attributes that are not state, by their owner's id."""
    found = defaultdict(set, {key: set(names) for key, (_, names) in read_by_data.items()})
    found[id(estimator)] |= OUR_ATTRIBUTES
    found[id(estimator.data)] |= _base_data_attributes()
    trained = list(optim.flatten(getattr(estimator, "optimizer", [])).values())
    for optimizer in optimizer_roots(estimator).values():
        found[id(optimizer)] |= _SAVED_WITH_OPTIMIZER
        if any(optimizer.state is other.state for other in trained):
            found[id(optimizer)].add("state")
    for layer in all_layers(estimator):
        found[id(layer)].update(_SKIPPED_IN_LAYERS)
    owners: list[Estimator | Hook] = [estimator, *hooks]
    for owner in owners:
        for name in transient_names(owner):
            *parents, last = name.split(".")
            with suppress(AttributeError):  # its owner is created later, and is then saved in full
                found[id(reduce(_attribute, parents, owner))].add(last)
    return dict(found)


def _attribute(owner: Any, name: str) -> Any:
    """Get an attribute. On Data, `train` and the like mean the user's own set, as they do in messages."""
    if isinstance(owner, Data) and f"data.{name}" in owner.roots:
        return owner.roots[f"data.{name}"]
    return getattr(owner, name)


@cache
def _base_data_attributes() -> frozenset[str]:
    return frozenset(vars(Data()))


def may_change_data(estimator: Estimator, hooks: Sequence[Hook]) -> bool:
    """Whether a step may change the data. It cannot if none of the user's code runs in it, apart from the model's."""
    cls = type(estimator)
    loss = estimator.loss_function
    defaults = [getattr(base, name, None) for base in (Estimator, ClassEstimator) for name in _STEP_METHODS]
    has_custom_step = any(getattr(cls, name, None) not in defaults for name in _STEP_METHODS)
    has_custom_loss = not is_framework_code(loss if kind_of(type(loss)) is Kind.FUNCTION else type(loss))
    return has_custom_step or has_custom_loss or not all(is_framework_code(type(hook)) for hook in hooks)
