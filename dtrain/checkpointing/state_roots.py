"""Where the search for the user's state begins, and what it leaves out."""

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

from dtrain import log, optim
from dtrain.data import Data
from dtrain.data.fingerprint import holdings
from dtrain.estimator import OUR_ATTRIBUTES, ClassEstimator, Estimator, all_layers, transient_names
from dtrain.hooks import Hook
from dtrain.state.blocks import BlockStore
from dtrain.state.facets import Attributes
from dtrain.state.kinds import Kind, declares_state, is_framework_code, kind_of
from dtrain.state.snapshot import Snapshot
from dtrain.state.walker import Rules
from dtrain.utils import private, seeding

Skipped = Mapping[int, tuple[Any, set[str]]]  # by id: an object, and names of its attributes

_IN_EACH_STEP = "step", "valid_step", "unpack", "forward", "criterion", "pred", "metric"
# A layer's mode is saved by itself, and the other follows from its weights.
_SAVED_WITH_OPTIMIZER = {"param_groups", "defaults", "step", *private.OPTIMIZER_BOOKKEEPING}
_DERIVED = "training", private.RNN_WEIGHT_REFERENCES


def is_dtrains(cls: type) -> bool:
    """Whether its state is dtrain's own, or that of a stream, whose position dtrain keeps."""
    if issubclass(cls, IterableDataset | DataLoader) and declares_state(cls):
        return True
    is_ours = str(cls.__module__).startswith("dtrain.") and not cls.__module__.startswith("dtrain.state")
    return is_ours and not (issubclass(cls, Dataset | nn.Module | Hook) or cls.__module__ == "dtrain.data.augment")


def goes_by_state_dict(cls: type) -> bool:
    """A hook's own is saved apart from all else, and an optimizer's is not all of its state."""
    return declares_state(cls) and not issubclass(cls, Hook | Estimator | Optimizer)


class OptimizerMembers:
    """Which parameters each group has, since a hook that swaps a layer changes that too."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers = list(optimizers)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def state_dict(self) -> list[list[Any]]:
        return [list(group["params"]) for group in self._groups()]

    def load_state_dict(self, members: list[list[Any]]) -> None:
        for group, params in zip(self._groups(), members, strict=False):
            group["params"][:] = params


def of_optimizers(estimator: Estimator) -> dict[str, Optimizer]:
    """With those that they wrap. What their `state_dict` leaves out, such as a level of noise, is in attributes."""
    found = {f"optimizer {name}".strip(): own for name, own in optim.flat(getattr(estimator, "optimizer", [])).items()}
    inner = ((f"{name}.{key}", value) for name, own in found.items() for key, value in vars(own).items())
    return found | {name: value for name, value in inner if isinstance(value, Optimizer)}


def outside(estimator: Estimator, trainer: Any) -> dict[str, Any]:
    """What users' objects may refer to, and what others save."""
    found = {"trainer": trainer, "self.ctx": estimator.ctx, "self.progress": estimator.progress}
    functions: dict[str, Any] = {"random": random.random, "np.random": np.random.rand}
    found |= {name: function.__self__ for name, function in functions.items()}
    return found | {"torch.default_generator": torch.default_generator, "self.data": estimator.data}


def of_data(estimator: Estimator) -> dict[str, Any]:
    """The user's sets and transforms, and the attributes of their own subclass of Data."""
    left_out = transient_names(estimator)
    given = estimator.data.roots.items()
    roots = {name: root for name, root in given if name not in left_out and not is_dtrains(type(root))}
    return roots | {"data": estimator.data}


def skipped(estimator: Estimator, hooks: Sequence[Hook], read_by_data: Skipped) -> dict[int, set[str]]:
    """The attributes that are no state, by their owner's id."""
    found = defaultdict(set, {key: set(names) for key, (_, names) in read_by_data.items()})
    found[id(estimator)] |= OUR_ATTRIBUTES
    found[id(estimator.data)] |= _attributes_of_any_data()
    trained = list(optim.flat(getattr(estimator, "optimizer", [])).values())
    for optimizer in of_optimizers(estimator).values():
        found[id(optimizer)] |= _SAVED_WITH_OPTIMIZER
        if any(optimizer.state is own.state for own in trained):
            found[id(optimizer)].add("state")
    for layer in all_layers(estimator):
        found[id(layer)].update(_DERIVED)
    owners: list[Estimator | Hook] = [estimator, *hooks]
    for owner in owners:
        for name in transient_names(owner):
            *way, last = name.split(".")
            with suppress(AttributeError):  # its owner is made later, and is then saved whole
                found[id(reduce(_attribute, way, owner))].add(last)
    return dict(found)


def _attribute(owner: Any, name: str) -> Any:
    """`data.train` means the user's own set, as it does in messages."""
    if isinstance(owner, Data) and f"data.{name}" in owner.roots:
        return owner.roots[f"data.{name}"]
    return getattr(owner, name)


@cache
def _attributes_of_any_data() -> frozenset[str]:
    return frozenset(vars(Data()))


def may_change_data(estimator: Estimator, hooks: Sequence[Hook]) -> bool:
    """False only if no code of the user's runs in a step, apart from the model's."""
    kind, loss = type(estimator), estimator.loss_function
    ours = [getattr(base, name, None) for base in (Estimator, ClassEstimator) for name in _IN_EACH_STEP]
    has_own_step = any(getattr(kind, name, None) not in ours for name in _IN_EACH_STEP)
    has_own_loss = not is_framework_code(loss if kind_of(type(loss)) is Kind.FUNCTION else type(loss))
    return has_own_step or has_own_loss or not all(is_framework_code(type(hook)) for hook in hooks)


def changed_by_reading(estimator: Estimator) -> tuple[Skipped, list[str]]:
    """The attributes that reading a first batch of each split changes, such as a memo, and their names.

    Loader workers read copies, so with them there are none.
    """
    data, found = estimator.data, dict[int, tuple[Any, set[str]]]()
    if data.placement.workers:
        return found, []
    roots = {name: root for name, root in of_data(estimator).items() if root is not data}
    rules = Rules(lambda cls: is_dtrains(cls) or issubclass(cls, Estimator | Optimizer), declared=goes_by_state_dict)
    snapshot = Snapshot(roots, rules, outside(estimator, None), store=BlockStore(on_disk=0))
    try:
        with seeding.undisturbed(estimator.device):
            for split in filter(None, (data.train, *data.valid_sets.values())):
                split.peek()
    except Exception as error:  # training raises it in its place, if it meets it too
        log.data.warning("Reading a first batch raised %r, so any memo that the data fills is saved as state.", error)
    changed, places = snapshot.undoing(), list[tuple[Any, str]]()
    for owner, facet, first in changed.edits:
        if isinstance(facet, Attributes):
            altered = snapshot.altered_attributes(list(facet.read(owner)), first)
            places += [(owner, key) for key, value in altered.items() if not _is_loaded_data(value)]
    # Deeper changes count as state, since a list of rows that has a memo in each may have a hook's labels too.
    filled = [edit.owner for edit in changed.edits if edit.facet.name in ("item", "entry", "member")]
    for value in (*filled, *(copy.array for copy in changed.copies)):
        holder, (how, key) = next(snapshot.graph.holders(value), (None, ("", "")))
        if how == "attribute":
            places.append((holder, key))
    for owner, key in places:
        found.setdefault(id(owner), (owner, set()))[1].add(key)
    return found, list(dict.fromkeys(snapshot.place_of(owner, key) for owner, key in places))


def _is_loaded_data(value: Any) -> bool:
    """What is loaded on first use is there from now on, and so is saved only if something else changes it."""
    return kind_of(type(value)) in (Kind.ARRAY, Kind.CONTAINER) or holdings.is_table(type(value))
