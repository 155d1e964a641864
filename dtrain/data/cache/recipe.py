"""What lets later runs trust the cache of a folder of images: its recipe, and the state of each image's file."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

import torch

from dtrain.data import datasets
from dtrain.data.cache import stages
from dtrain.data.cache.image_steps import Shrink
from dtrain.data.transforms import is_fixed
from dtrain.state import digest
from dtrain.utils import seeding
from dtrain.utils.files import cache_folder

_VERSION = 2  # of what a cache holds


def recipe_of(dataset: Any, divided: stages.Stages) -> str:
    """A digest of the fixed steps for a folder of images. It is empty for another set, or if a step is the user's."""
    if (steps := stages.file_steps(dataset)) is None:
        return ""
    steps += (stages.own_steps(dataset) if divided.outer is None else []) + divided.early
    if not all(is_fixed(step) or type(step) is Shrink for step in steps):
        return ""
    versions = [getattr(sys.modules.get(name), "__version__", "") for name in ("dtrain", "torch", "torchvision", "PIL")]
    return digest.of([_VERSION, steps, str(torch.get_default_dtype()), *map(str, versions)])


class ImageFiles:
    """The file of each of a set's rows, and the `recipe` by which a file becomes a sample."""

    def __init__(self, dataset: Any, recipe: str) -> None:
        inner, self._rows = datasets.unwrapped(dataset)
        self._listing, self.recipe = datasets.listing_of(inner), recipe

    def cache_path(self, split: str, layout: Any) -> Path:
        """Its name has a part for the host and the set, and after a hyphen one for the cache's layout.

        Hosts that share a folder must not share a file: each writes whole pages back, over the others' slots.
        """
        ends = [Path(self._listing[row][0]).absolute() for row in (0, len(self._listing) - 1)]
        kind = digest.of([socket.gethostname(), os.path.commonpath(ends), self._rows, split, self.recipe])
        return cache_folder("samples") / f"{kind[:16]}-{digest.of(layout)[:16]}"

    def stamp(self, row: int) -> int:
        """Changes with the file and its label, and is never 0."""
        name, label = self._listing[row if self._rows is None else self._rows[row]]
        try:
            file = (path := Path(name)).stat()
        except OSError:  # reading it will name the fault
            return -1
        return seeding.derive(path.name, label, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) | 1
