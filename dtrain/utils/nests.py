"""Helpers for nests: sequences, Mappings and dataclasses within each other, with tensors or other leaves.

Batches and states are nests.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_LIST_DOUBT = 1.5  # as a guess of the batch size, a list's length ranks between a vector's and a matrix's


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """Return a nest of the same container types, with `function` applied to each tensor."""
    return map_instances(Tensor, function, nest)


def map_instances(kind: type, function: Callable[[Any], Any], nest: Any) -> Any:
    """Return a nest of the same container types, with `function` applied to each instance of `kind`."""
    if isinstance(nest, kind):
        return function(nest)
    if type(nest) in (list, tuple):  # most batches, at every step
        return type(nest)([map_instances(kind, function, child) for child in nest])
    return map_children(lambda child: map_instances(kind, function, child), nest)


def leaves(nest: Any) -> list[Any]:
    """Return everything in a nest that is not itself a nest."""
    if not isinstance(nest, list | tuple | Mapping) and not _is_dataclass_instance(nest):
        return [nest]
    return [leaf for child in children_of(nest) for leaf in leaves(child)]


def tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Tensor)]


def to_device(nest: Any, device: torch.device) -> Any:
    """Move the tensors, and any object that has a `to` method. Apple's GPUs have no float64, so they get float32."""
    if isinstance(nest, Tensor):
        needs_float32 = device.type == "mps" and nest.dtype == torch.float64
        return (nest.float() if needs_float32 else nest).to(device, non_blocking=True)
    if not isinstance(nest, list | tuple | Mapping) and callable(getattr(nest, "to", None)):
        moved = nest.to(device)
        return nest if moved is None else moved
    return map_children(lambda child: to_device(child, device), nest)


def split(nest: Any, sizes: list[int]) -> Sequence[Any]:
    """Split a nest of tensors into nests with these numbers of rows, without copying."""
    return _split_tensors(lambda tensor: tensor.split_with_sizes(sizes), nest)


def unbind(nest: Any) -> Sequence[Any]:
    """Return each row of a nest of tensors as a nest, without copying."""
    return _split_tensors(Tensor.unbind, nest)


def _split_tensors(split_tensor: Callable[[Tensor], Sequence[Tensor]], nest: Any) -> Sequence[Any]:
    if isinstance(nest, Tensor):
        return split_tensor(nest)
    rows = list(zip(*(_split_tensors(split_tensor, child) for child in children_of(nest)), strict=True))
    if type(nest) is dict:
        return [dict(zip(nest, row, strict=True)) for row in rows]
    return rows if type(nest) is tuple else [with_children(nest, row) for row in rows]


def map_input(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `function` to the first element of an (input, target, ...) sequence, or else to the entire nest."""
    return with_children(nest, [function(nest[0]), *nest[1:]]) if isinstance(nest, list | tuple) else function(nest)


def count_samples(batch: Any) -> int:
    """Guess the number of samples in a batch that the user's code has collated. It is 1 if nothing tells."""
    if type(batch) in (list, tuple) and batch and all(type(part) is Tensor and part.ndim for part in batch):
        return min(batch, key=Tensor.dim).shape[0]  # most batches, at every step
    if isinstance(batch, list) and _are_dicts_with_same_keys(batch) and _have_different_lengths(batch):
        return len(batch)
    _, size = min(_size_guesses(batch, nested=False), key=lambda guess: guess[0], default=(0, 1))
    return size


def _size_guesses(nest: Any, nested: bool) -> list[tuple[float, int]]:
    """Return a guess `(doubt, batch size)` from each part of a nest. The guess with the least doubt is the best.

    A tensor's doubt is its number of dimensions: labels tell best, and a sequence may have time as its first dimension.
    """
    if isinstance(nest, Tensor):
        return [(nest.ndim, nest.shape[0])] if nest.ndim else []
    if isinstance(nest, PackedSequence):
        return [(0, int(nest.batch_sizes[0]))]
    if hasattr(nest, "num_graphs"):  # PyTorch Geometric's
        return [(0, nest.num_graphs)]
    if nested and isinstance(nest, list | tuple) and nest and not hasattr(nest, "_fields"):
        have_same_ndim = all(isinstance(item, Tensor) and item.ndim == nest[0].ndim for item in nest)
        if (
            _are_dicts_with_same_keys(nest)
            or all(isinstance(item, str) for item in nest)
            or (have_same_ndim and _have_different_lengths(nest))
        ):
            return [(_LIST_DOUBT, len(nest))]  # an item for each sample, as a detector's targets are
    return [guess for child in children_of(nest) for guess in _size_guesses(child, nested=True)]


def _are_dicts_with_same_keys(items: Sequence[Any]) -> bool:
    return all(isinstance(item, Mapping) and item.keys() == items[0].keys() for item in items)


def _have_different_lengths(nest: Any) -> bool:
    return len({tensor.shape[:1] for tensor in tensors(nest)}) > 1


def _is_dataclass_instance(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def children_of(nest: Any) -> Sequence[Any]:
    """Return what a nest holds directly. A leaf has no children."""
    if isinstance(nest, PackedSequence):  # its batch_sizes must stay as they are, on the CPU
        return nest.data, nest.sorted_indices, nest.unsorted_indices
    if isinstance(nest, list | tuple):
        return nest
    if isinstance(nest, Mapping):
        return list(nest.values())
    return [getattr(nest, field.name, None) for field in fields(nest)] if _is_dataclass_instance(nest) else ()


def map_children(function: Callable[[Any], Any], nest: Any) -> Any:
    children = children_of(nest)
    return with_children(nest, [function(child) for child in children]) if children else nest


def with_children(nest: Any, children: Sequence[Any]) -> Any:
    """Return a container like `nest` that holds these children instead of its own."""
    if isinstance(nest, PackedSequence):
        return PackedSequence(children[0], nest.batch_sizes, *children[1:])
    if isinstance(nest, list | tuple):
        return type(nest)(*children) if hasattr(nest, "_fields") else type(nest)(children)
    if isinstance(nest, Mapping):
        mapping = copy(nest) if isinstance(nest, MutableMapping) else {}
        for key, child in zip(nest, children, strict=True):
            mapping[key] = child
        return mapping
    instance = copy(nest)
    for field, child in zip(fields(nest), children, strict=True):
        object.__setattr__(instance, field.name, child)  # it may be frozen
    return instance
