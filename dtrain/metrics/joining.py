"""The outputs of several batches as those of one, whatever their form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.utils import nests


def join(outputs: Sequence[Any], sizes: Sequence[int], count: int | None = None) -> Any:
    """The first `count` outputs end to end, by default all. `sizes` are the samples that each is of.

    Batches of different sizes show where the samples lie, so any later outputs serve for that. Tensors that were padded
    to different lengths give a list with one for each sample, and what cannot be joined a list with one for each batch.
    """
    first, batches, wanted = outputs[0], list(zip(outputs, sizes, strict=True)), outputs[:count]
    if isinstance(first, Tensor | np.ndarray):
        time_first = len(set(sizes)) > 1 and _follows(batches, 1) and not _follows(batches, 0)
        return _concatenated([part if part.ndim else part[None] for part in wanted], int(time_first))
    if type(first) in (list, tuple) and _holds_samples(batches):
        return type(first)(item for part in wanted for item in part)
    if nests.children_of(first):
        columns = zip(*map(nests.children_of, outputs), strict=True)
        return nests.with_children(first, [join(column, sizes, count) for column in columns])
    return None if all(part is None for part in wanted) else list(wanted)


def _follows(batches: Sequence[tuple[Any, int]], dim: int) -> bool:
    """Whether that dimension is always as long as the batch."""
    return all(getattr(part, "shape", ())[dim : dim + 1] == (size,) for part, size in batches)


def _concatenated(parts: list[Any], dim: int) -> Any:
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
    return not any(_follows([(part[place], size) for part, size in batches], 0) for place in range(min(lengths)))
