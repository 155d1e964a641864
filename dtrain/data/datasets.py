"""Looking into a map-style Dataset: what it wraps, what it is made of, and whether it has randomness of its own."""

import random
import sys
from collections.abc import Callable
from copy import copy
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from dtrain.data import fingerprint
from dtrain.data.order import Rows

_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_FEW = 32  # items in a container that holds parts, not samples


def unwrapped(dataset: Any) -> tuple[Any, Rows | None]:
    """The set inside any Subsets, and the rows of it that they choose."""
    if type(dataset) is not Subset:
        return dataset, None
    inner, rows = unwrapped(dataset.dataset)
    chosen = np.asarray(dataset.indices, np.int64)
    return inner, chosen % max(1, len(inner)) if rows is None else rows[chosen]


def library_class(module: str, name: str) -> Any:
    """A class of an optional library, or else one that nothing is of. Whoever has an instance has imported it."""
    return getattr(sys.modules.get(module), name, None) or type(name, (), {})


def reads_as(dataset: Any, module: str, *names: str) -> bool:
    """Whether a set has the `__getitem__` of one of these classes."""
    return any(type(dataset).__getitem__ is getattr(library_class(module, name), "__getitem__", 0) for name in names)


def is_image_folder(dataset: Any) -> bool:
    return reads_as(dataset, "torchvision.datasets", "DatasetFolder")


def with_transform(dataset: Any, transform: Callable[[Any], Any]) -> Any:
    """A copy of the set that has this as its `transform`, if it has one. Files that the copy opens stay its own."""
    if hasattr(dataset, "__del__") or not hasattr(dataset, "__dict__"):  # the copy might close what both use
        return dataset
    dataset = copy(dataset)
    if callable(vars(dataset).get("transform")):
        dataset.transform = transform
    return dataset


def unchanged(sample: Any) -> Any:
    return sample


def has_own_generator(value: Any, depth: int = 4) -> bool:
    """Whether it, or a part of it, holds a random generator, which dtrain does not seed."""
    if isinstance(value, _GENERATORS):
        return True
    if not depth or isinstance(value, type | ModuleType):
        return False
    held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    parts = [*getattr(value, "__dict__", {}).values(), *(held if len(held) <= _FEW else ())]
    return any(has_own_generator(part, depth - 1) for part in parts)


def fingerprint_of(dataset: Any) -> str:
    """Of a set without its `transform`."""
    inner, rows = unwrapped(dataset)
    if callable(own := getattr(type(inner), "dtrain_fingerprint", None)):
        content = own(inner)
    elif is_image_folder(inner):
        content = fingerprint.of_files(inner.samples)
    elif hasattr(inner, "set_epoch"):
        content = ""
    else:
        content = fingerprint.of_samples(lambda: _some_samples(inner))
    return content if rows is None or not content else fingerprint.of_parts(content, rows)


def _some_samples(dataset: Any) -> Any:
    bare = with_transform(dataset, unchanged)
    return () if has_own_generator(bare) else (bare[row] for row in fingerprint.spread(len(bare)))
