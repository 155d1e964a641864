"""Sets of other libraries that can be batched by whole-tensor operations, with the values that they give themselves."""

import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from dtrain import nests
from dtrain.data import datasets, fingerprint
from dtrain.data.memory import Columns
from dtrain.data.order import Rows
from dtrain.data.pipeline import Pipeline
from dtrain.data.transforms import Chain, Transform, is_torchvision, package_of, repeated, steps_of

MAX_BYTES = 1 << 30  # that are copied into tensors unasked
_CHUNK = 4096  # rows of a table that are converted at a time
_VISION = "torchvision.datasets"


class KnownSet:
    """Recognises a Dataset anew for each reading, since a hook may have changed it, and keeps any copy that it made."""

    def __init__(self, dataset: Any, pipeline: Pipeline) -> None:
        self._dataset, self._pipeline = dataset, pipeline
        self._key: Any = None
        self._copy: Any = None

    def source(self) -> Any:
        """Columns for whole batches if that can be, or else the quickest way to the samples."""
        (inner, rows), pipeline = datasets.unwrapped(self._dataset), self._pipeline
        whole = pipeline.collate is None and pipeline.length is None
        if datasets.reads_as(inner, "datasets.arrow_dataset", "Dataset") and inner.format["type"] == "torch":
            key = inner._fingerprint, repr(inner.format), fingerprint.digest(rows)
            table = self._kept(key, lambda: _table(inner, rows))
            if table is not None:
                return table[0] if whole and pipeline.transform is None else table[1]
        if whole and datasets.reads_as(inner, _VISION, "MNIST", "CIFAR10", "SVHN", "STL10", "USPS"):
            return self._pictures(inner, rows) or self._dataset
        return self._dataset

    def _kept(self, key: Any, make: Callable[[], Any]) -> Any:
        if key != self._key:
            self._copy, self._key = make(), key
        return self._copy

    def _pictures(self, inner: Any, rows: Rows | None) -> Columns | None:
        """torchvision's sets of small images. A few samples are compared with the set's own."""
        steps = steps_of(inner.transform) + steps_of(self._pipeline.transform)
        sizing = list(takewhile(lambda step: is_torchvision(step, "Resize", "CenterCrop", "Pad", "Grayscale"), steps))
        conversion, *rest = steps[len(sizing) :] or [datasets.unchanged]
        foreign = any(package_of(step) not in ("torch", "torchvision") for step in rest)
        if foreign or inner.target_transform or not is_torchvision(conversion, "ToTensor", "PILToTensor", "ToImage"):
            return None
        decode = partial(_decoded, is_torchvision(conversion, "ToTensor"), rest)
        tried = fingerprint.spread(len(self._dataset))
        try:
            expected = repeated(lambda: default_collate([self._pipeline.transformed(self._dataset[r]) for r in tried]))
            if expected is None:
                return None
            pixels, labels = _arrays(inner)
            if sizing:
                chosen = pixels if rows is None else pixels[rows]
                key = repr(sizing), zlib.crc32(np.ascontiguousarray(chosen).data)
                pixels = self._kept(key, lambda: _resized(chosen, sizing))
                labels, rows = labels if rows is None else labels[rows], None
            columns = Columns([pixels.contiguous(), labels], decode, rows)
            same = fingerprint.digest(columns[torch.tensor(tried)]) == fingerprint.digest(expected)
        except Exception:  # a step takes no batch, or the set is not as usual; reading by sample reports true faults
            return None
        return columns if same else None


def _arrays(dataset: Any) -> tuple[Tensor, Tensor]:
    """The images as [samples, height, width, channels], and the labels."""
    pixels = torch.as_tensor(dataset.data)
    if datasets.reads_as(dataset, _VISION, "SVHN", "STL10"):
        return pixels.permute(0, 2, 3, 1), torch.as_tensor(dataset.labels).long()
    return pixels.view(*pixels.shape[:3], -1), torch.from_numpy(np.asarray(dataset.targets)).long()


def _resized(pixels: Tensor, steps: Sequence[Transform]) -> Tensor:
    images = (np.atleast_3d(Chain(steps)(Image.fromarray(image))) for image in pixels.squeeze(3).numpy())
    first = next(images)
    if first.nbytes * len(pixels) > MAX_BYTES:
        raise MemoryError
    return torch.from_numpy(np.stack([first, *images]))


def _decoded(scale: bool, steps: Sequence[Transform], block: list[Tensor]) -> list[Tensor]:
    images = block[0].permute(0, 3, 1, 2).contiguous()
    images = images.to(torch.get_default_dtype()).div_(255) if scale else images
    with warnings.catch_warnings(action="ignore"):  # that vmap loops over an operation
        return [torch.vmap(Chain(steps))(images) if steps else images, block[1]]


def _table(dataset: Any, rows: Rows | None) -> tuple[Columns, datasets.TensorRows] | None:
    """A Hugging Face set whose columns are all numbers of a fixed shape, in both forms."""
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
    return Columns(table), datasets.TensorRows(table)
