"""Sets of other libraries that can be batched by whole-tensor operations, with the values that they give themselves.

Only classes and steps that are known exactly take this way.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dtrain.data import datasets
from dtrain.data.order import Rows
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.transforms import BY_PIXEL, CONVERSIONS, SIZING, Chain, Transform, is_torchvision, steps_of
from dtrain.state import digest
from dtrain.utils import nests

MAX_BYTES = 1 << 30  # that are copied into tensors unasked
_CHUNK = 4096  # rows of a table that are converted at a time
_VISION = "torchvision.datasets"


class Arrays(NamedTuple):
    """A set as `Columns` takes it, and the transform that is left to be called on each sample."""

    arrays: Any
    rows: Rows | None
    decode: Callable[[Any], Any] | None
    transform: Transform | None


class KnownSet:
    """Recognises a Dataset anew for each reading, since a hook may have changed it, and keeps any copy that it made."""

    def __init__(self, dataset: Any, pipeline: Pipeline) -> None:
        self._dataset, self._pipeline = dataset, pipeline
        self._key: Any = None
        self._copy: Any = None

    def arrays(self) -> Arrays | None:
        (inner, rows), pipeline = datasets.unwrapped(self._dataset), self._pipeline
        if datasets.is_hugging_face(inner) and inner.format["type"] == "torch":
            key = inner, repr(inner.format), digest.of(rows)  # its format is all of it that can change
            table = self._kept(key, lambda: _table(inner, rows))
            return Arrays(table, None, None, pipeline.transform) if table else None
        is_pictures = datasets.reads_as(inner, _VISION, "MNIST", "CIFAR10", "SVHN", "STL10", "USPS")
        if is_pictures and pipeline.collate is None and inner.target_transform is None:
            return self._pictures(inner, rows)
        return None

    def _kept(self, key: Any, make: Callable[[], Any]) -> Any:
        if key != self._key:
            self._copy, self._key = make(), key
        return self._copy

    def _pictures(self, inner: Any, rows: Rows | None) -> Arrays | None:
        """torchvision's sets of small images, under steps that size them, make tensors and work on each pixel."""
        steps = steps_of(inner.transform) + steps_of(self._pipeline.transform)
        sizing = list(takewhile(lambda step: is_torchvision(step, *SIZING), steps))
        conversion, *rest = steps[len(sizing) :] or [datasets.unchanged]
        by_pixel = list(takewhile(_works_on_batches, rest))
        left = rest[len(by_pixel) :]
        if not is_torchvision(conversion, *CONVERSIONS) or (arrays := _arrays(inner)) is None:
            return None
        if left and is_torchvision(conversion, "ToImage"):  # the steps may ask for its class, which a batch loses
            return None
        pixels, labels = arrays
        if rows is None and len(inner) != len(pixels):
            rows = np.arange(len(inner))
        if sizing:
            key = digest.of(sizing), digest.of_array(pixels), digest.of(rows)
            resized = self._kept(key, lambda: _resized(pixels if rows is None else pixels[rows], sizing))
            if resized is None:
                return None
            pixels, labels, rows = resized, labels if rows is None else labels[rows], None
        decode = partial(_decoded, is_torchvision(conversion, "ToTensor"), by_pixel)
        return Arrays([pixels, labels], rows, decode, Chain(left) if left else None)


def _works_on_batches(step: Any) -> bool:
    """`ToDtype` may choose a type by the class of its input."""
    return is_torchvision(step, *BY_PIXEL) and not isinstance(getattr(step, "dtype", None), dict)


def _arrays(dataset: Any) -> tuple[Tensor, Tensor] | None:
    """The images as [samples, height, width, channels], and the labels, if both are as torchvision makes them."""
    channels_first = datasets.reads_as(dataset, _VISION, "SVHN", "STL10")
    pixels, labels = dataset.data, np.asarray(dataset.labels if channels_first else dataset.targets)
    if not isinstance(pixels, Tensor | np.ndarray) or labels.ndim != 1 or labels.dtype.kind not in "iu":
        return None
    pixels = pixels if isinstance(pixels, Tensor) else torch.from_numpy(np.require(pixels, requirements="W"))
    if channels_first and pixels.ndim == 4:
        pixels = pixels.permute(0, 2, 3, 1)
    is_image = pixels.dtype == torch.uint8 and (pixels.ndim == 3 or pixels.shape[3:] == (3,))
    if not is_image or not 0 < len(pixels) == len(labels):
        return None
    return pixels.view(*pixels.shape[:3], -1), torch.from_numpy(labels.astype(np.int64))


def _resized(pixels: Tensor, steps: Sequence[Transform]) -> Tensor | None:
    images = (np.atleast_3d(Chain(steps)(Image.fromarray(image))) for image in pixels.squeeze(3).numpy())
    first = next(images)
    return torch.from_numpy(np.stack([first, *images])) if first.nbytes * len(pixels) <= MAX_BYTES else None


def _decoded(scale: bool, steps: Sequence[Transform], block: list[Tensor]) -> list[Tensor]:
    images = block[0].permute(0, 3, 1, 2).contiguous()
    images = images.to(torch.get_default_dtype()).div_(255) if scale else images
    return [Chain(steps)(images), block[1]]


def _table(dataset: Any, rows: Rows | None) -> dict[str, Tensor] | None:
    """A Hugging Face set whose columns are all numbers of a fixed shape."""
    for name in dataset.format["columns"]:
        kind = dataset.data.schema.field(name).type
        kind = getattr(kind, "storage_type", kind)
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        if kind.num_fields:  # an image or a sound, which would have to be decoded
            return None
    total, first = len(dataset) if rows is None else len(rows), dataset[:1]
    if not all(isinstance(column, Tensor) for column in first.values()):
        return None
    if not 0 < total * sum(column.nbytes for column in first.values()) <= MAX_BYTES:
        return None
    table = nests.map_tensors(lambda column: column.new_empty(total, *column.shape[1:]), first)
    for start in range(0, total, _CHUNK):
        span = slice(start, min(start + _CHUNK, total))
        for name, column in dataset[span if rows is None else rows[span].tolist()].items():
            into = table[name][span]
            if not isinstance(column, Tensor) or (column.shape, column.dtype) != (into.shape, into.dtype):
                return None
            into.copy_(column)
    return table
