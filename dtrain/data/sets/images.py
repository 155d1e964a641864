"""Finding image files, and reading them as a viewer would show them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from dtrain.errors import ConfigError

SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def walk(folder: Path | str) -> Iterator[str]:
    """Yield the paths of the images at any depth under a folder, sorted. Hidden files and folders are skipped."""
    for entry in list_visible(folder):
        if entry.is_dir():
            yield from walk(entry.path)
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def list_visible(folder: Path | str) -> list[os.DirEntry[str]]:
    """Return the entries of a folder that are not hidden, sorted by name."""
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not entry.name.startswith(".")), key=lambda entry: entry.name)
    except OSError as error:
        raise ConfigError(f"The folder {folder} cannot be listed: {error.strerror}.") from None


def load_image(path: Path | str, about: Mapping[str, Any]) -> Tensor:
    """Load an image as evaluation sees it before `Normalize`: uint8 in the shape `about["shape"]`.

    It is scaled until its shorter side is `about["resize"]`, or else until it just covers the shape, and the middle
    is cut out.
    """
    channels, height, width = about["shape"]
    min_width = about.get("resize") or width
    min_height = about.get("resize") or height
    image = read_image(path, channels, enough=2 * max(min_width, min_height))
    scaled_width = max(min_width, min_height * image.width // image.height)
    scaled_height = max(min_height, min_width * image.height // image.width)
    image = image.resize(
        (scaled_width, scaled_height), Image.Resampling[about.get("interpolation", "bilinear").upper()]
    )
    left = round((image.width - width) / 2)
    top = round((image.height - height) / 2)
    return to_uint8_tensor(image.crop((left, top, left + width, top + height)))


def read_image(path: Path | str, channels: int = 3, enough: int | None = None) -> Image.Image:
    """Read an image upright, in 8-bit grey or RGB, and on white where it is transparent.

    A large JPEG is decoded at a fraction of its size, as long as that leaves `enough` pixels a side.
    """
    image: Image.Image
    try:
        with Image.open(path) as image:
            if enough:
                image.draft(None, (enough, enough))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ConfigError(
            f"{path} cannot be read as an image: {getattr(error, 'strerror', None) or error}. Replace or delete it."
        ) from None
    if image.mode[0] in "IF":  # 16 bits, or floats from 0 to 1, which convert would turn white or black
        levels = np.asarray(image) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def to_uint8_tensor(image: Image.Image) -> Tensor:
    """Convert a PIL image to a tensor of [channels, height, width], without scaling its values."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
