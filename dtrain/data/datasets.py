"""Map-style Datasets: a listing of files, and looking into any set for what it wraps and how it is read."""

import os
import sys
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from dtrain.data.order import Rows


class Listing(Dataset[tuple[str, int]]):
    """Paths and labels, in arrays: each worker would end up with its own copy of a million Python objects."""

    def __init__(self, pairs: Sequence[tuple[str, int]]) -> None:
        self.paths = np.array([os.fsencode(path) for path, _ in pairs])
        self.labels = np.array([label for _, label in pairs], np.int64)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[str, int]:
        return os.fsdecode(self.paths[row]), int(self.labels[row])


def unwrapped(dataset: Any) -> tuple[Any, Rows | None]:
    """The set inside any Subsets, and the rows of it that they choose."""
    if type(dataset) is not Subset:
        return dataset, None
    inner, rows = unwrapped(dataset.dataset)
    indices = np.asarray(dataset.indices, np.int64)
    return inner, indices % max(1, len(inner)) if rows is None else rows[indices]


def spread(total: int, count: int) -> list[int]:
    """Up to `count` rows from the first to the last."""
    return np.linspace(0, total - 1, min(total, count)).astype(int).tolist()


def fetches_batches(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that no subclass has outdated with a `__getitem__` of its own."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            return callable(vars(kind).get("__getitems__"))
    return False


def sample_at(dataset: Any, row: int) -> Any:
    """One sample, as a DataLoader would fetch it."""
    if fetches_batches(dataset):
        fetched = dataset.__getitems__([row])
        if isinstance(fetched, list) and len(fetched) == 1:
            return fetched[0]
    return dataset[row]


def reads_as(dataset: Any, module: str, *names: str) -> bool:
    """Whether a set is read by the very methods of one of these classes. Whoever has one has imported the module."""
    kinds = [kind for name in names if (kind := getattr(sys.modules.get(module), name, None))]
    methods = "__getitem__", "__getitems__", "set_epoch"
    own = [getattr(type(dataset), method, None) for method in methods]
    return any(own == [getattr(kind, method, None) for method in methods] for kind in kinds)


def is_hugging_face(dataset: Any) -> bool:
    """A subclass is not: it may have its own way to read."""
    return type(dataset) is getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)


def listing_of(dataset: Any) -> Any:
    """The (path, label) pairs of a folder of images, ours or torchvision's, or else None."""
    if reads_as(dataset, "torchvision.datasets", "DatasetFolder"):
        return dataset.samples
    return dataset if type(dataset) is Listing else None


def copied(dataset: Any, transform: Callable[[Any], Any] | None = None) -> Any:
    """A shallow copy, with this in place of any `transform` that it has.

    Samples are tried on one, since a file that a set opens on first use must not be open when workers are forked.
    """
    if type(dataset) is Subset:
        return Subset(copied(dataset.dataset, transform), dataset.indices)
    delegates = hasattr(type(dataset), "__getattr__")  # which makes `copy` recurse, as a rule
    if delegates or hasattr(dataset, "__del__") or not hasattr(dataset, "__dict__"):  # or close what both use
        return dataset
    dataset = copy(dataset)
    if transform is not None and callable(vars(dataset).get("transform")):
        dataset.transform = transform
    return dataset


def unchanged(sample: Any) -> Any:
    return sample
