"""A fast path for datasets of torchvision and Hugging Face: reading them as tensors, with the same values.

Only classes and transform steps that are known exactly take this path.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dtrain.data import datasets, transforms
from dtrain.data.order import Indices
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.transforms import Chain, Transform, flatten_transform, is_torchvision
from dtrain.state import digest
from dtrain.utils import nests

MAX_BYTES = 1 << 30  # the most that is copied into tensors without being asked
_CHUNK_ROWS = 4096  # rows of a table that are converted at a time
_TORCHVISION = "torchvision.datasets"


class ArrayView(NamedTuple):
    """A dataset as the arrays that `Columns` takes."""

    arrays: Any
    indices: Indices | None  # those in use, or None for all
    decode: Callable[[Any], Any] | None  # turns a slice of the arrays into a batch
    transform: Transform | None  # what is left to be called on each sample


class KnownDataset:
    """Gives the arrays behind a dataset of a known class, and keeps any copy that it had to make."""

    def __init__(self, dataset: Any, pipeline: Pipeline) -> None:
        self._dataset = dataset
        self._pipeline = pipeline
        self._copy_key: Any = None
        self._copy: Any = None

    def as_arrays(self) -> ArrayView | None:
        """Return the dataset as arrays, or None if it is not known. Ask for each epoch: a hook may have changed it."""
        inner, indices = datasets.unwrap_subsets(self._dataset)
        if datasets.is_hugging_face(inner) and inner.format["type"] == "torch":
            key = inner, repr(inner.format), digest.of_object(indices)  # its format is all of it that can change
            table = self._memoized(key, lambda: _table_as_tensors(inner, indices))
            return ArrayView(table, None, None, self._pipeline.transform) if table else None
        has_small_images = datasets.is_read_like(inner, _TORCHVISION, "MNIST", "CIFAR10", "SVHN", "STL10", "USPS")
        if has_small_images and self._pipeline.collate is None and inner.target_transform is None:
            return self._images_as_arrays(inner, indices)
        return None

    def _memoized(self, key: Any, make_copy: Callable[[], Any]) -> Any:
        if key != self._copy_key:
            self._copy = make_copy()
            self._copy_key = key
        return self._copy

    def _images_as_arrays(self, inner: Any, indices: Indices | None) -> ArrayView | None:
        """View a torchvision dataset whose transform sizes images, makes them tensors, and then works on each pixel."""
        steps = flatten_transform(inner.transform) + flatten_transform(self._pipeline.transform)
        size_steps = list(takewhile(lambda step: is_torchvision(step, *transforms.SIZE_STEPS), steps))
        to_tensor, *tensor_steps = steps[len(size_steps) :] or [transforms.identity]
        batch_steps = list(takewhile(_works_on_batches, tensor_steps))
        sample_steps = tensor_steps[len(batch_steps) :]
        if not is_torchvision(to_tensor, *transforms.TO_TENSOR_STEPS):
            return None
        arrays = _pixels_and_labels(inner)
        if arrays is None:
            return None
        if sample_steps and is_torchvision(to_tensor, "ToImage"):  # they may ask for its class, which a batch loses
            return None

        pixels, labels = arrays
        if indices is None and len(inner) != len(pixels):
            indices = np.arange(len(inner))
        if size_steps:
            key = digest.of_object(size_steps), digest.of_array(pixels), digest.of_object(indices)
            resized = self._memoized(key, lambda: _resize(pixels if indices is None else pixels[indices], size_steps))
            if resized is None:
                return None
            pixels = resized
            if indices is not None:
                labels = labels[indices]
            indices = None
        decode = partial(_decode_images, is_torchvision(to_tensor, "ToTensor"), batch_steps)
        return ArrayView([pixels, labels], indices, decode, Chain(sample_steps) if sample_steps else None)


def _works_on_batches(step: Any) -> bool:
    """Whether a step does to a batch what it does to each sample. `ToDtype` may go by the class of its input."""
    return is_torchvision(step, *transforms.PIXELWISE_STEPS) and not isinstance(getattr(step, "dtype", None), dict)


def _pixels_and_labels(dataset: Any) -> tuple[Tensor, Tensor] | None:
    """Return images as [samples, height, width, channels], and labels, if both are as torchvision makes them."""
    channels_first = datasets.is_read_like(dataset, _TORCHVISION, "SVHN", "STL10")
    pixels = dataset.data
    labels = np.asarray(dataset.labels if channels_first else dataset.targets)
    if not isinstance(pixels, Tensor | np.ndarray) or labels.ndim != 1 or labels.dtype.kind not in "iu":
        return None
    if not isinstance(pixels, Tensor):
        pixels = torch.from_numpy(np.require(pixels, requirements="W"))
    if channels_first and pixels.ndim == 4:
        pixels = pixels.permute(0, 2, 3, 1)
    is_image = pixels.dtype == torch.uint8 and (pixels.ndim == 3 or pixels.shape[3:] == (3,))
    if not is_image or not 0 < len(pixels) == len(labels):
        return None
    return pixels.view(*pixels.shape[:3], -1), torch.from_numpy(labels.astype(np.int64))


def _resize(pixels: Tensor, steps: Sequence[Transform]) -> Tensor | None:
    """Run all images through steps for PIL images. Returns None if the result would be too large."""
    images = (np.atleast_3d(Chain(steps)(Image.fromarray(image))) for image in pixels.squeeze(3).numpy())
    first = next(images)
    return torch.from_numpy(np.stack([first, *images])) if first.nbytes * len(pixels) <= MAX_BYTES else None


def _decode_images(scale_to_unit: bool, steps: Sequence[Transform], block: list[Tensor]) -> list[Tensor]:
    pixels, labels = block
    images = pixels.permute(0, 3, 1, 2).contiguous()
    if scale_to_unit:
        images = images.to(torch.get_default_dtype()).div_(255)
    return [Chain(steps)(images), labels]


def _table_as_tensors(dataset: Any, indices: Indices | None) -> dict[str, Tensor] | None:
    """Copy a Hugging Face dataset into tensors, if its columns are all numbers of a fixed shape, and it is small."""
    if any(_needs_decoding(dataset.data.schema.field(name).type) for name in dataset.format["columns"]):
        return None
    total = len(dataset) if indices is None else len(indices)
    first = dataset[:1]
    if not all(isinstance(column, Tensor) for column in first.values()):
        return None
    if not 0 < total * sum(column.nbytes for column in first.values()) <= MAX_BYTES:
        return None
    table = nests.map_tensors(lambda column: column.new_empty(total, *column.shape[1:]), first)
    for start in range(0, total, _CHUNK_ROWS):
        span = slice(start, min(start + _CHUNK_ROWS, total))
        chunk = dataset[span if indices is None else indices[span].tolist()]
        for name, column in chunk.items():
            target = table[name][span]
            if not isinstance(column, Tensor) or (column.shape, column.dtype) != (target.shape, target.dtype):
                return None
            target.copy_(column)
    return table


def _needs_decoding(arrow_type: Any) -> bool:
    """Whether a column holds structs, as it does for an image or a sound."""
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    while hasattr(arrow_type, "value_type"):
        arrow_type = arrow_type.value_type
    return bool(arrow_type.num_fields)
