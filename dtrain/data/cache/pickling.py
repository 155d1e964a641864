"""Samples as bytes for the cache, which `pickle.loads` reads."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.data.reading.packing import is_plain
from dtrain.errors import ConfigError


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way is slow, and stores all of the tensor that a row is a view of."""
        if not is_plain(value):
            return NotImplemented
        order = value.dim_order()  # an image keeps its channels last, which resizes several times as fast
        content = bytearray(value.detach().permute(order).flatten().contiguous().view(torch.uint8).numpy())
        return _tensor, (content, value.dtype, [value.shape[dim] for dim in order], np.argsort(order).tolist())


def _tensor(content: bytearray, dtype: torch.dtype, shape: list[int], order: list[int]) -> Tensor:
    flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.view(shape).permute(order)


def pickled(sample: Any) -> bytes:
    try:
        _Pickler(file := io.BytesIO(), 5).dump(sample)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(f"A sample cannot be cached ({error}). Set cache = false.") from None
    return file.getvalue()
