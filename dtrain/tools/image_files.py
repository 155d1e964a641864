"""Reading image files for `predict`, so that the model gets them as it got its validation samples."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from PIL import Image
from torch import Tensor

from dtrain.data import Data
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.sets import images
from dtrain.data.sources import make_split
from dtrain.errors import ConfigError
from dtrain.run import data_outline
from dtrain.state.kinds import describe_kind
from dtrain.utils import nests

_EXAMPLES = 8  # samples that are looked at, to learn what valid_transform takes
_CHANNELS = (1, 3)
_MAX_SCALED_PIXEL = 8  # pixels from 0 to 1 stay below it, and so do standardized ones

Loader = Callable[[Path | str], Any]


def image_loader(data: Data) -> Loader:
    """Return the function from a file to a sample's input, as it is before `normalize`."""
    if not data_outline.loads_images(data):
        if transform := data.prediction_pipeline().transform:
            read = _reader_like(_first_inputs(data))
            return lambda path: transform(read(path))
        _refuse_scaled_pixels(data)
    return partial(images.load_image, about=data.about)


def _refuse_scaled_pixels(data: Data) -> None:
    """Raise ConfigError if the samples have been scaled before `normalize`, as by a Dataset's own ToTensor."""
    name = data_outline.model_split_name(data)
    batch = getattr(data, name).peek() if name else None
    pixels = next((tensor for tensor in nests.tensors(batch) if tensor.ndim == 4), None)
    if pixels is None:
        return
    brightest = float((pixels if data.normalize is None else data.normalize.undo(pixels)).max())
    if 0 < brightest < _MAX_SCALED_PIXEL:
        raise ConfigError(
            f"The data's pixels reach only about {brightest:.2g}, and those of image files 255. Give predict the"
            " samples themselves, or have Data scale its pixels in normalize or in valid_transform."
        )


def _first_inputs(data: Data) -> list[Any]:
    """The inputs of the first samples of the validation set, or else of the training set, before any transform."""
    source = data.roots.get("data.valid", data.roots.get("data.train"))
    if isinstance(source, Mapping) and source.keys() <= data.valid_sets.keys():
        source = next(iter(source.values()))
    inputs: list[Any] = []
    if split := make_split("input", source, Pipeline(transform=inputs.append, collate=len)):
        split.batch_size = _EXAMPLES
        split.connect(data.placement)
        with closing(split):
            split.peek()
    if not inputs:
        _refuse("the data has no sample to show what that takes")
    return inputs


def _reader_like(inputs: list[Any]) -> Loader:
    """Return a function that reads a file in the form of these inputs, and in their size if they share one."""
    example = inputs[0]
    if isinstance(example, str | PathLike):
        return str if isinstance(example, str) else Path
    if isinstance(example, Image.Image):
        read = _pixel_reader(1 if example.mode == "L" else 3, {(image.height, image.width) for image in inputs})
        return lambda path: Image.fromarray(read(path).permute(1, 2, 0).squeeze(2).numpy()).convert(example.mode)
    if not isinstance(example, Tensor | np.ndarray):
        _refuse(f"that takes {describe_kind(example)}")
    if not str(example.dtype).endswith("uint8"):
        _refuse(f"that takes pixels of {example.dtype}, whose scale dtrain cannot know")
    read = _array_reader([tuple(array.shape) for array in inputs])
    return read if isinstance(example, Tensor) else lambda path: read(path).numpy()


def _array_reader(shapes: list[tuple[int, ...]]) -> Loader:
    """Return a function that reads a file with its channels where these shapes have them: first, last or nowhere."""
    first = shapes[0]
    if len(first) == 2:
        read = _pixel_reader(1, set(shapes))
        return lambda path: read(path)[0]
    if len(first) != 3 or not (first[0] in _CHANNELS or first[2] in _CHANNELS):
        _refuse(f"that takes the shape {list(first)}, which is no grey or RGB image")
    if first[0] in _CHANNELS:
        return _pixel_reader(first[0], {shape[1:] for shape in shapes})
    read = _pixel_reader(first[2], {shape[:2] for shape in shapes})
    return lambda path: read(path).permute(1, 2, 0)


def _pixel_reader(channels: int, sizes: set[tuple[int, ...]]) -> Loader:
    """Return a function that reads uint8 of [channels, height, width], scaled and cropped if there is one size."""
    if len(sizes) == 1:
        return partial(images.load_image, about={"shape": (channels, *min(sizes))})
    return lambda path: images.to_uint8_tensor(images.read_image(path, channels))


def _refuse(reason: str) -> NoReturn:
    raise ConfigError(
        f"Image files have to go through valid_transform, and {reason}. Give predict the samples themselves, or give"
        " Data its images as paths, PIL images or uint8."
    )
