"""ImageNet, and any other folder of class folders."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dtrain import extras, log
from dtrain.config.context import with_ctx
from dtrain.config.paths import local_path
from dtrain.data.data import Data
from dtrain.data.datasets import Listing
from dtrain.data.normalize import Normalize
from dtrain.data.sets import images
from dtrain.data.transforms import Chain
from dtrain.errors import ConfigError, did_you_mean
from dtrain.utils import seeding

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
_MIN_CROP_ASPECT = 0.75  # of torchvision's RandomResizedCrop

FilesByClass = dict[str, list[str]]


class ImageNet(Data):
    """A folder of images, as normalised RGB crops with their labels. Classes are numbered in the order of their names.

    Training takes a random resized crop and flips half. Evaluation scales each image and takes its middle. Arguments
    that are left out come from the settings.

    Args:
        data_dir: Holds a folder of images for each class, or train/ and val/ (or valid/) that each do.
        image_size: The side of a crop, in pixels.
        resize: What evaluation scales the shorter side to. By default 8/7 of `image_size`.
        interpolation: The name of Pillow's way to scale, such as "bilinear" or "bicubic".
        mean: The mean of each channel, for pixels from 0 to 1, as models publish it.
        std: The standard deviation of each channel, in the same units.
        hold_out: The share of each class that is validated on, where there is no validation folder. It is the same
            images for every `random_seed`, so that runs can be compared.
        min_crop: The least share of an image's area that a training crop covers.
        transform: From PIL image to PIL image, in place of training's crop and flip.
        **options: The arguments of `Data`, such as `augment`.
    """

    @with_ctx
    def __init__(
        self,
        data_dir: Path | str | None = None,
        image_size: int = 224,
        *,
        resize: int | None = None,
        interpolation: str = "bilinear",
        mean: Sequence[float] = MEAN,
        std: Sequence[float] = STD,
        hold_out: float = 0.1,
        min_crop: float = 0.08,
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        resize = resize or image_size * 8 // 7
        if data_dir is None:
            raise ConfigError("data_dir is not set. Give a folder with a folder of images for each class.")
        if resize < image_size:
            raise ConfigError(f"resize = {resize}: a crop of {image_size} does not fit. Give {image_size} or more.")
        if not 0 <= hold_out < 1:
            raise ConfigError(f"hold_out = {hold_out}: give a share from 0 up to, but not including, 1.")
        folder = local_path(data_dir, "data_dir").expanduser()
        train, valid = _find_files(folder, hold_out)
        about = {
            "name": folder.resolve().name,
            "kind": "image",
            "shape": [3, image_size, image_size],
            "classes": list(train),
            "resize": resize,
            "interpolation": interpolation,
        }
        # The smallest crop of a large photograph should still have all the pixels that it is scaled to.
        min_decoded_side = None if transform else int(image_size / (_MIN_CROP_ASPECT * min_crop) ** 0.5)
        steps = [transform, _to_bytes] if transform else _crop_and_flip(image_size, min_crop, interpolation)
        super().__init__(
            _make_listing(train, list(train)),
            _make_listing(valid, list(train)),
            transform=Chain([partial(images.read_image, enough=min_decoded_side), *steps]),
            valid_transform=partial(images.load_image, about=about),
            normalize=Normalize([255 * value for value in mean], [255 * value for value in std]),
            about=about,
            **options,
        )


def _make_listing(files: FilesByClass, classes: list[str]) -> Listing:
    return Listing([(path, label) for label, name in enumerate(classes) for path in files.get(name, ())])


def _crop_and_flip(size: int, min_crop: float, interpolation: str) -> list[Callable[[Any], Any]]:
    """Return training's steps from a PIL image to a uint8 tensor."""
    v2 = extras.require("torchvision.transforms.v2", "Training on a folder of images")
    crop = v2.RandomResizedCrop(size, (min_crop, 1), interpolation=v2.InterpolationMode(interpolation))
    steps = [crop, v2.RandomHorizontalFlip()]
    # torch resizes several times as fast as Pillow, but in fewer ways.
    return [_to_bytes, *steps] if interpolation in ("bilinear", "bicubic") else [*steps, _to_bytes]


def _to_bytes(image: Any) -> Tensor:
    """Convert a PIL image to uint8, which is a quarter the size of floats on its way to the device."""
    if isinstance(image, Tensor | np.ndarray):
        raise ConfigError("ImageNet's transform must return a PIL image. Leave out ToTensor and Normalize.")
    return images.to_uint8_tensor(image)


def _find_files(folder: Path, hold_out: float) -> tuple[FilesByClass, FilesByClass]:
    """Return the training files and the validation files."""
    subfolders = {entry.name.lower(): Path(entry) for entry in images.list_visible(folder) if entry.is_dir()}
    train = _files_by_class(subfolders.get("train", folder))
    if len(train) < 2:
        raise ConfigError(f"{folder} has only the class {next(iter(train))}. Give the folder that holds the classes.")
    valid_folder = next((subfolders[name] for name in ("val", "valid", "validation") if name in subfolders), None)
    if "train" in subfolders and "test" in subfolders:
        log.data.info("%s is not read in training. `predict --input` takes it.", subfolders["test"])
    if valid_folder is None:
        return _hold_out_files(train, hold_out)
    if "train" not in subfolders:
        raise ConfigError(f"{folder} has {valid_folder.name}/ but no train/. Put the training classes in train/.")
    valid = _files_by_class(valid_folder)
    if unknown := next((name for name in valid if name not in train), None):
        hint = did_you_mean(unknown, train) or " Move it away, or add training images of it."
        raise ConfigError(f"{valid_folder / unknown} is not a class of {subfolders['train']}.{hint}")
    return train, valid


def _files_by_class(folder: Path) -> FilesByClass:
    """Return the images in each subfolder. A subfolder without images is not a class."""
    files = {}
    for entry in images.list_visible(folder):
        if entry.is_dir() and (paths := list(images.walk(entry.path))):
            files[entry.name] = paths
    if not files:
        raise ConfigError(f"{folder} has no class folders with images. Sort them into folders, as in cat/1.jpg.")
    return files


def _hold_out_files(files: FilesByClass, share: float) -> tuple[FilesByClass, FilesByClass]:
    """Divide files into training and validation. Each class keeps one for training, and gives one if it has two."""
    train = {}
    valid = {}
    min_count = 1 if share > 0 else 0
    for name, paths in files.items():
        count = min(max(round(share * len(paths)), min_count), len(paths) - 1)
        # Ranked by a hash of the name, few images change sides when others are added.
        held_out = set(sorted(paths, key=lambda path: seeding.derive_seed(name, path.rpartition(os.sep)[2]))[:count])
        train[name] = [path for path in paths if path not in held_out]
        valid[name] = [path for path in paths if path in held_out]
    return train, valid
