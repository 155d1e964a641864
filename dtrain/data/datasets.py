"""Map-style Datasets: two of dtrain's, and looking into any for what it wraps, holds and draws."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from inspect import isroutine
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from dtrain import nests
from dtrain.data import fingerprint
from dtrain.data.order import Rows
from dtrain.data.own_generators import has_own_generator
from dtrain.data.reachable import FEW


class TensorRows(Dataset[Any]):
    """A nest of tensors, read by sample. Samples are copies, since a transform may work in place."""

    def __init__(self, tensors: Any) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(nests.tensors(self.tensors)[0])

    def __getitem__(self, row: int) -> Any:
        return nests.map_tensors(lambda tensor: tensor[row].clone(), self.tensors)

    def __getitems__(self, rows: list[int]) -> list[Any]:
        return list(nests.unbind(nests.map_tensors(lambda tensor: tensor[rows], self.tensors)))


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


def tensors_of(source: Any) -> tuple[Any, Rows | None]:
    """Of a nest of tensors, or of a TensorDataset within any Subsets: the tensors, and the rows that are in use."""
    inner, rows = unwrapped(source)
    return inner.tensors if type(inner) is TensorDataset else inner, rows


def chosen(tensors: Any, rows: Rows | None) -> Any:
    return tensors if rows is None else nests.map_tensors(lambda tensor: tensor[rows], tensors)


def parts_of(name: str, value: Any, depth: int = 6) -> dict[str, Any]:
    """The sets, samplers and transforms in a source, by name: the objects whose attributes a hook may set."""
    if isinstance(value, list | tuple):
        own, inside = {}, {f"{name}[{i}]": item for i, item in enumerate(value if len(value) <= FEW else ())}
    elif _is_part(value):
        own = {} if isinstance(value, DataLoader) else {name: value}
        inside = {f"{name}.{key}": item for key, item in vars(value).items()}
    else:
        return {}
    for place, item in inside.items() if depth else ():
        own |= parts_of(place, item, depth - 1)
    return own


def _is_part(value: Any) -> bool:
    code = isinstance(value, type) or isroutine(value)
    data = hasattr(type(value), "__array__") or isinstance(value, Mapping)
    works = callable(value) or hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    return works and hasattr(value, "__dict__") and not (code or data)


def reads_as(dataset: Any, module: str, *names: str) -> bool:
    """Whether a set has the `__getitem__` of one of these classes. Whoever has such a set has imported the module."""
    kinds = (getattr(sys.modules.get(module), name, None) for name in names)
    return any(kind is not None and type(dataset).__getitem__ is kind.__getitem__ for kind in kinds)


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


def fingerprint_of(dataset: Any) -> str:
    """Of a set without its `transform`."""
    inner, rows = unwrapped(dataset)
    if type(inner) is TensorRows:
        content = fingerprint.of_tensors(inner.tensors)
    elif (listing := listing_of(inner)) is not None:
        content = fingerprint.of_files(listing)
    elif hasattr(inner, "set_epoch"):
        content = ""
    else:
        content = fingerprint.of_samples(lambda: _some_samples(inner))
    return content if rows is None or not content else fingerprint.of_parts(content, rows)


def _some_samples(dataset: Any) -> Any:
    bare = copied(dataset, unchanged)
    return () if has_own_generator(bare) else (bare[row] for row in fingerprint.spread(len(bare)))
