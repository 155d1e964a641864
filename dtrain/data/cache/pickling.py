"""Pickling samples for the cache. `pickle.loads` reads them."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.data.reading.packing import is_dense_cpu_tensor
from dtrain.errors import ConfigError


class _Pickler(pickle.Pickler):
    """Stores just the bytes of a tensor. torch's own way is slow, and stores all of the tensor that a row views."""

    def reducer_override(self, value: Any) -> Any:
        if not is_dense_cpu_tensor(value):
            return NotImplemented
        order = value.dim_order()  # an image keeps its channels last, which resizes several times as fast
        content = bytearray(value.detach().permute(order).flatten().contiguous().view(torch.uint8).numpy())
        stored_shape = [value.shape[dim] for dim in order]
        return _tensor, (content, value.dtype, stored_shape, np.argsort(order).tolist())


def _tensor(content: bytearray, dtype: torch.dtype, shape: list[int], order: list[int]) -> Tensor:
    """Rebuild a tensor. Caches that outlast a run name this function and its module."""
    flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.view(shape).permute(order)


def pickle_sample(sample: Any) -> bytes:
    """Pickle a sample. Raises ConfigError if that cannot be done."""
    file = io.BytesIO()
    try:
        _Pickler(file, protocol=5).dump(sample)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(f"A sample cannot be cached ({error}). Set cache = false.") from None
    return file.getvalue()
