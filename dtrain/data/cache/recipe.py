"""The keys by which later runs can trust the cache of a folder of images: its recipe, and a stamp of each file."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

import torch

from dtrain.data import datasets
from dtrain.data.cache.image_steps import Shrink
from dtrain.data.cache.stages import Stages, dataset_steps, file_steps
from dtrain.data.transforms import is_deterministic
from dtrain.state import digest
from dtrain.utils import seeding
from dtrain.utils.files import cache_folder

_CACHE_VERSION = 2  # of what a cache holds


def recipe_digest(dataset: Any, stages: Stages) -> str:
    """Return a digest of the steps from an image file to its cached sample.

    It is empty for a dataset that is no folder of images, or if any of those steps is the user's own.
    """
    steps = file_steps(dataset)
    if steps is None:
        return ""
    if stages.outer is None:  # all of the dataset's own transform is cached
        steps += dataset_steps(dataset)
    steps += stages.early
    if not all(is_deterministic(step) or type(step) is Shrink for step in steps):
        return ""
    versions = [getattr(sys.modules.get(name), "__version__", "") for name in ("dtrain", "torch", "torchvision", "PIL")]
    return digest.of_object([_CACHE_VERSION, steps, str(torch.get_default_dtype()), *map(str, versions)])


class ImageFiles:
    """The file of each of a dataset's samples, and the digest of the `recipe` by which a file becomes a sample."""

    def __init__(self, dataset: Any, recipe: str) -> None:
        inner, self._indices = datasets.unwrap_subsets(dataset)
        self._listing = datasets.file_listing(inner)
        self.recipe = recipe

    def cache_path(self, split_name: str, layout: Any) -> Path:
        """Return the cache's path. Its name has a key for the host and the dataset, a hyphen, and one for the layout.

        Hosts that share a folder must not share a file: each writes whole pages back, over the others' slots.
        """
        first_and_last = [Path(self._listing[index][0]).absolute() for index in (0, len(self._listing) - 1)]
        image_folder = os.path.commonpath(first_and_last)
        dataset_key = digest.of_object([socket.gethostname(), image_folder, self._indices, split_name, self.recipe])
        return cache_folder("samples") / f"{dataset_key[:16]}-{digest.of_object(layout)[:16]}"

    def stamp(self, index: int) -> int:
        """Return a number that changes with the sample's file and its label, and is never 0."""
        name, label = self._listing[index if self._indices is None else self._indices[index]]
        path = Path(name)
        try:
            stat = path.stat()
        except OSError:  # reading the file will name the fault
            return -1
        return seeding.derive_seed(path.name, label, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) | 1
