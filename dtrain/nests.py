"""Batches and states are nests of sequences and Mappings, with tensors and other things at the leaves."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """The same nest, in the same container types, with `function` applied to each tensor."""
    if isinstance(nest, Tensor):
        return function(nest)
    if isinstance(nest, Mapping):
        mapped = {key: map_tensors(function, value) for key, value in nest.items()}
        if type(nest) is dict or not isinstance(nest, MutableMapping):
            return mapped
        nest = copy(nest)
        for key, value in mapped.items():
            nest[key] = value
        return nest
    if isinstance(nest, list | tuple):
        return _like(nest, [map_tensors(function, item) for item in nest])
    return nest


def tensors(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, nest)
    return found


def split(nest: Any, sizes: list[int]) -> Sequence[Any]:
    """Cut a nest of tensors into nests of so many rows each, without copying."""
    if isinstance(nest, Tensor):
        return nest.split_with_sizes(sizes)
    if isinstance(nest, Mapping):
        return [dict(zip(nest, row, strict=True)) for row in split(tuple(nest.values()), sizes)]
    rows = list(zip(*(split(item, sizes) for item in nest), strict=True))
    return rows if type(nest) is tuple else [_like(nest, row) for row in rows]


def map_input(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `function` to the first element of an (input, target, ...) sequence, or else to the whole."""
    return _like(nest, [function(nest[0]), *nest[1:]]) if isinstance(nest, list | tuple) else function(nest)


def _like(model: Any, items: Sequence[Any]) -> Any:
    return type(model)(*items) if hasattr(model, "_fields") else type(model)(items)
