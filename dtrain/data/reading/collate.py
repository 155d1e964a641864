"""The default collate function: torch's, with quicker ways for arrays and numbers, which torch converts one by one."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from dtrain.data.reading.packing import MAX_PACKED_BYTES, Packed, is_dense_cpu_tensor
from dtrain.errors import ConfigError
from dtrain.utils import private


class Uncollated:
    """Serves as a collate function that carries samples through a split as they are."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave a loader worker in one piece of shared memory, and not in one for each sample's tensors."""
        return Uncollated, (Packed(self.samples),)


def stack_samples(samples: list[Any]) -> Any:
    """Stack samples into the batch that torch's `default_collate` gives. Raises ConfigError if they do not fit."""
    try:
        collate = private.collator(_FAST_COLLATE_FNS)
        if type(samples[0]) is tuple:  # as most samples are; torch would compare their lengths in Python
            return [collate(column) for column in zip(*samples, strict=True)]
        return collate(samples)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"The samples cannot be stacked into a batch ({error}). Give Data a collate function."
        ) from None


def _collate_arrays(column: Any, *, collate_fn_map: Any) -> Any:
    layouts = {(type(value), getattr(value, "dtype", None), getattr(value, "shape", None)) for value in column}
    if len(layouts) == 1 and column[0].dtype.kind in "biuf" and column[0].dtype.isnative:
        return torch.from_numpy(np.array(column))
    return default_collate(column)


def _collate_tensors(column: Any, *, collate_fn_map: Any) -> Any:
    # In a worker torch would stack into a new piece of shared memory, but small tensors are going to be packed.
    if is_dense_cpu_tensor(column[0]) and column[0].nbytes * len(column) <= MAX_PACKED_BYTES:
        return torch.stack(column)
    return default_collate(column)


def _collate_integers(column: Any, *, collate_fn_map: Any) -> Any:
    array = np.array(column)
    return torch.from_numpy(array) if array.dtype == np.int64 else torch.tensor(column)


_FAST_COLLATE_FNS: dict[Any, Any] = {
    **dict.fromkeys((np.ndarray, np.float32, np.float64, np.int32, np.int64), _collate_arrays),
    int: _collate_integers,
    torch.Tensor: _collate_tensors,
}
