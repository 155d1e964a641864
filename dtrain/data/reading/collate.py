"""torch's `default_collate`, with quicker ways for arrays and numbers, which it turns into tensors one by one."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from dtrain.data.reading.packing import SMALL, is_plain
from dtrain.errors import ConfigError
from dtrain.utils import private


def stacked(samples: list[Any]) -> Any:
    try:
        collate = private.collator(_QUICKER)
        if type(samples[0]) is tuple:  # most samples; torch would compare their lengths in Python
            return [collate(column) for column in zip(*samples, strict=True)]
        return collate(samples)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"The samples cannot be stacked into a batch ({error}). Give Data a collate function."
        ) from None


def _arrays(column: Any, *, collate_fn_map: Any) -> Any:
    forms = {(type(value), getattr(value, "dtype", None), getattr(value, "shape", None)) for value in column}
    if len(forms) == 1 and column[0].dtype.kind in "biuf" and column[0].dtype.isnative:
        return torch.from_numpy(np.array(column))
    return default_collate(column)


def _tensors(column: Any, *, collate_fn_map: Any) -> Any:
    """In a worker torch would stack them into shared memory of their own, where small ones are to be packed."""
    if is_plain(column[0]) and column[0].nbytes * len(column) <= SMALL:
        return torch.stack(column)
    return default_collate(column)


def _integers(column: Any, *, collate_fn_map: Any) -> Any:
    array = np.array(column)
    return torch.from_numpy(array) if array.dtype == np.int64 else torch.tensor(column)


_QUICKER: dict[Any, Any] = dict.fromkeys((np.ndarray, np.float32, np.float64, np.int32, np.int64), _arrays)
_QUICKER |= {int: _integers, torch.Tensor: _tensors}
