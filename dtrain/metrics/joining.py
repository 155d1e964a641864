"""Concatenates the outputs of several batches into those of one, whatever their form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.utils import nests


def join_outputs(outputs: Sequence[Any], sizes: Sequence[int], count: int | None = None) -> Any:
    """Concatenate the first `count` outputs, by default all. `sizes` has the number of samples in each.

    Batches of different sizes show where the samples lie, so any later outputs serve for that. Tensors that were padded
    to different lengths give a list with one for each sample, and what cannot be joined a list with one for each batch.
    """
    first = outputs[0]
    batches = list(zip(outputs, sizes, strict=True))
    wanted = outputs[:count]
    if isinstance(first, Tensor | np.ndarray):
        time_first = len(set(sizes)) > 1 and _is_batch_dim(batches, 1) and not _is_batch_dim(batches, 0)
        return _concatenate([part if part.ndim else part[None] for part in wanted], dim=1 if time_first else 0)
    if type(first) in (list, tuple) and _holds_samples(batches):
        return type(first)(item for part in wanted for item in part)
    if nests.children_of(first):
        columns = zip(*map(nests.children_of, outputs), strict=True)
        return nests.with_children(first, [join_outputs(column, sizes, count) for column in columns])
    return None if all(part is None for part in wanted) else list(wanted)


def _is_batch_dim(batches: Sequence[tuple[Any, int]], dim: int) -> bool:
    """Whether dimension `dim` of every output is as long as its batch."""
    return all(getattr(part, "shape", ())[dim : dim + 1] == (size,) for part, size in batches)


def _concatenate(parts: list[Any], dim: int) -> Any:
    """Concatenate arrays along `dim`, or list their samples if their other dimensions differ."""
    if len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) > 1:
        return [sample for part in parts for sample in part.swapaxes(0, dim)]
    return torch.cat(parts, dim) if isinstance(parts[0], Tensor) else np.concatenate(parts, dim)


def _holds_samples(batches: Sequence[tuple[Any, int]]) -> bool:
    """Whether the items of these lists belong to samples, and are not several outputs."""
    lengths = {len(part) for part, _ in batches}
    if len(lengths) > 1 or lengths == {0}:
        return True
    if any(len(part) != size for part, size in batches):
        return False
    return not any(_is_batch_dim([(part[index], size) for part, size in batches], 0) for index in range(min(lengths)))
