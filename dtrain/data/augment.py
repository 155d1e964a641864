"""Augmentations of whole (images, labels) batches, for `Data(augment=...)`. None waits for the device.

Images are [samples, channels, height, width]. Crop and Flip treat a mask of the same height and width as its image.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.data.rng.draws import Draws
from dtrain.errors import ConfigError
from dtrain.utils import nests


@dataclass(frozen=True)
class Crop:
    """Shifts each image by up to `padding` pixels each way, and fills the gap with its reflection."""

    padding: int = 4

    def __call__(self, batch: Any, draws: Draws) -> Any:
        height, width = _get_images(self, batch).shape[2:]
        if not 0 <= self.padding < min(height, width):
            raise ConfigError(f"{self}: for images of {height} by {width}, give 0 to {min(height, width) - 1}.")
        top, left = draws.integers(2 * self.padding + 1, 2).T[:, :, None, None]

        def crop(images: Tensor) -> Tensor:
            padded = F.pad(images, [self.padding] * 4, "reflect").contiguous()
            planes = torch.arange(images.shape[:2].numel(), device=images.device).view(len(images), -1, 1)
            rows = planes * padded.shape[2] + top + torch.arange(height, device=images.device)
            # Copying whole rows is several times quicker than gathering pixels.
            windows = padded.view(-1).unfold(0, width, 1)
            return windows.index_select(0, (rows * padded.shape[3] + left).view(-1))

        return _map_images_and_masks(crop, batch, height, width)


@dataclass(frozen=True)
class Flip:
    """Mirrors half of the images, left to right."""

    def __call__(self, batch: Any, draws: Draws) -> Any:
        unflipped = draws.uniform(1, 1, 1) < 0.5

        def flip(images: Tensor) -> Tensor:
            if images.is_floating_point():  # exact with weights of 0 and 1, and three times quicker on a CPU
                return images.flip(3).lerp_(images, unflipped.to(images.dtype))
            return torch.where(unflipped, images, images.flip(3))

        return _map_images_and_masks(flip, batch, *_get_images(self, batch).shape[2:])


@dataclass(frozen=True)
class Cutout:
    """Sets a square of `size` to zero, the mean colour after `Normalize`. It may reach over the edge."""

    size: int = 16

    def __post_init__(self) -> None:
        if self.size < 0:
            raise ConfigError(f"{self}: give a size of 0 or more.")

    def __call__(self, batch: Any, draws: Draws) -> Any:
        images = _get_images(self, batch)

        def covered(length: int) -> Tensor:
            """Return 1 where the square covers a side of this length, and 0 elsewhere."""
            offsets = torch.arange(length, device=images.device) - draws.integers(length, 1) + self.size // 2
            return ((offsets >= 0) & (offsets < self.size)).to(images.dtype)

        rows, columns = map(covered, images.shape[2:])
        return nests.map_input(lambda images: images * (1 - rows[:, None, :, None] * columns[:, None, None]), batch)


@dataclass(frozen=True)
class Mixup:
    """Blends each sample with a random other by a weight from Beta(alpha, alpha), itself taking the larger share.

    Labels come out as probabilities over `classes`.
    """

    classes: int
    alpha: float = 0.2

    def __post_init__(self) -> None:
        if not self.alpha > 0 or self.classes < 2:
            raise ConfigError(f"{self}: give two classes or more, and an alpha above 0.")

    def __call__(self, batch: Any, draws: Draws) -> tuple[Tensor, Tensor]:
        other_inputs, other_labels = draws.others()
        inputs, labels = batch
        if not inputs.is_floating_point():
            raise ConfigError(f"{self} cannot blend inputs of type {inputs.dtype}. Give the data a Normalize.")
        # Beta(a, a) is a function of Student's t with 2a degrees of freedom, which two uniform numbers give.
        radius = torch.expm1(-torch.log1p(-draws.uniform()) / self.alpha).sqrt()
        other_weight = (1 - torch.atan(radius * torch.cos(2 * math.pi * draws.uniform())).sin().abs()) / 2

        def blend(tensor: Tensor, other: Tensor) -> Tensor:
            return tensor.lerp(other, other_weight.to(tensor.dtype).view(-1, *[1] * (tensor.ndim - 1)))

        return blend(inputs, other_inputs), blend(self._as_probabilities(labels), self._as_probabilities(other_labels))

    def _as_probabilities(self, labels: Tensor) -> Tensor:
        return labels if labels.is_floating_point() else F.one_hot(labels.long(), self.classes).float()


def _get_images(augmentation: object, batch: Any) -> Tensor:
    """Return the images of a batch, or raise ConfigError in the name of the augmentation."""
    images = batch[0] if isinstance(batch, tuple | list) else batch
    if not isinstance(images, Tensor) or images.ndim != 4:
        found = list(images.shape) if isinstance(images, Tensor) else f"a {type(images).__name__}"
        raise ConfigError(
            f"{augmentation} needs batches that begin with [samples, channels, height, width], not {found}."
        )
    return images


def _map_images_and_masks(function: Callable[[Tensor], Tensor], batch: Any, height: int, width: int) -> Any:
    """Apply a function of four-dimensional tensors to the images, and to any masks."""

    def apply(tensor: Tensor) -> Tensor:
        if tensor.shape[1:][-2:] != (height, width):
            return tensor
        return function(tensor.reshape(len(tensor), -1, height, width)).view(tensor.shape)

    return nests.map_tensors(apply, batch)
