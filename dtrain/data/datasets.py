"""Helpers for any Dataset: what it wraps, how it is read, and how to copy it."""

import os
import sys
from collections.abc import Callable, Sequence, Sized
from copy import copy
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from dtrain.data.order import Indices

_READ_METHODS = "__getitem__", "__getitems__", "set_epoch"


class Listing(Dataset[tuple[str, int]]):
    """A dataset of (path, label) pairs.

    They are kept in arrays, since each worker would end up with its own copy of a million Python objects.
    """

    def __init__(self, pairs: Sequence[tuple[str, int]]) -> None:
        self.paths = np.array([os.fsencode(path) for path, _ in pairs])
        self.labels = np.array([label for _, label in pairs], np.int64)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return os.fsdecode(self.paths[index]), int(self.labels[index])


def file_listing(dataset: Any) -> Any:
    """Return the (path, label) pairs of a folder of images, dtrain's or torchvision's, or else None."""
    if is_read_like(dataset, "torchvision.datasets", "DatasetFolder"):
        return dataset.samples
    return dataset if type(dataset) is Listing else None


def unwrap_subsets(dataset: Any) -> tuple[Any, Indices | None]:
    """Return the dataset inside any Subsets, and the indices of it that they choose, or None without a Subset."""
    if type(dataset) is not Subset:
        return dataset, None
    inner, inner_indices = unwrap_subsets(dataset.dataset)
    indices = np.asarray(dataset.indices, np.int64)
    if inner_indices is None:
        return inner, indices % max(1, len(inner))  # an index may be negative
    return inner, inner_indices[indices]


def evenly_spaced_indices(total: int, count: int) -> list[int]:
    """Return up to `count` indices, from the first of `total` to the last."""
    return np.linspace(0, total - 1, min(total, count)).astype(int).tolist()


def has_length(source: Any) -> bool:
    """Whether `len(source)` works. A DataLoader or a BatchSampler has `__len__` even where what it reads has none."""
    try:
        return isinstance(source, Sized) and len(source) >= 0
    except (TypeError, NotImplementedError):
        return False


def set_epoch(epoch: int, *owners: Any) -> bool:
    """Call `set_epoch` on each owner that has the method, and return whether any has."""
    methods = [method for owner in owners if callable(method := getattr(owner, "set_epoch", None))]
    for method in methods:
        method(epoch)
    return bool(methods)


def has_getitems(dataset: Any) -> bool:
    """Whether a dataset has a `__getitems__` that no subclass has outdated with a `__getitem__` of its own."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    for cls in type(dataset).__mro__:
        if "__getitems__" in vars(cls) or "__getitem__" in vars(cls):
            return callable(vars(cls).get("__getitems__"))
    return False


def fetch_sample(dataset: Any, index: int) -> Any:
    """Fetch one sample as a DataLoader would, which prefers `__getitems__`."""
    if has_getitems(dataset):
        fetched = dataset.__getitems__([index])
        if isinstance(fetched, list) and len(fetched) == 1:
            return fetched[0]
    return dataset[index]


def is_read_like(dataset: Any, module: str, *class_names: str) -> bool:
    """Whether a dataset is read by the very methods of one of these classes.

    The module is not imported for this, since whoever has such a dataset has imported it.
    """
    classes = [cls for name in class_names if (cls := getattr(sys.modules.get(module), name, None))]
    methods = _read_methods(type(dataset))
    return any(methods == _read_methods(cls) for cls in classes)


def _read_methods(cls: type) -> list[Any]:
    return [getattr(cls, name, None) for name in _READ_METHODS]


def is_hugging_face(dataset: Any) -> bool:
    """Whether a dataset is exactly Hugging Face's `Dataset`. A subclass may have its own way to read."""
    return type(dataset) is getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)


def shallow_copy(dataset: Any, transform: Callable[[Any], Any] | None = None) -> Any:
    """Copy a dataset, with `transform` in place of its own. A dataset that is unsafe to copy is returned itself.

    Samples are tried on a copy, since a file that a dataset opens on first use must not be open when workers fork.
    """
    if type(dataset) is Subset:
        return Subset(shallow_copy(dataset.dataset, transform), dataset.indices)
    if not _can_be_copied(dataset):
        return dataset
    dataset = copy(dataset)
    if transform is not None and callable(vars(dataset).get("transform")):
        dataset.transform = transform
    return dataset


def _can_be_copied(dataset: Any) -> bool:
    if hasattr(type(dataset), "__getattr__"):  # as a rule, this makes `copy` recurse
        return False
    if hasattr(dataset, "__del__"):  # the copy would close what both use
        return False
    return hasattr(dataset, "__dict__")
