"""Transform steps that the cache inserts for images, to store less and to finish sooner."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dtrain.data.transforms import Transform, is_torchvision


@dataclass(frozen=True)
class Shrink:
    """Scales an image down to at most so many pixels."""

    pixels: int

    def __call__(self, image: Any) -> Any:
        if not isinstance(image, Image.Image | Tensor):
            return image
        sides = image.shape[-2:] if isinstance(image, Tensor) else image.size
        scale = math.sqrt(self.pixels / math.prod(sides))
        if scale >= 1:
            return image
        size = max(1, int(sides[0] * scale)), max(1, int(sides[1] * scale))
        if isinstance(image, Tensor):
            return F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
        return image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)


@dataclass(frozen=True)
class ToNormalized:
    """Fuses torchvision's `ToTensor` and `Normalize`: the same bits in half the time, by their current attributes."""

    to_tensor: Any
    normalize: Any

    def __call__(self, image: Any) -> Any:
        if not isinstance(image, Image.Image) or image.mode != "RGB" or torch.get_default_dtype() != torch.float32:
            return self.normalize(self.to_tensor(image))
        # With each line's colours apart, no later operation has to step through memory by threes.
        lines = np.frombuffer(image.tobytes("raw", "RGB;L"), np.uint8).reshape(image.height, 3, image.width)
        values = np.divide(lines.swapaxes(0, 1), np.float32(255), dtype=np.float32, order="C")
        values -= _per_channel(self.normalize.mean)
        values /= _per_channel(self.normalize.std)
        return torch.from_numpy(values)


def _per_channel(numbers: Any) -> Any:
    return np.asarray(numbers, np.float32).reshape(-1, 1, 1)


def fuse_steps(steps: list[Transform]) -> list[Transform]:
    """Return the steps, with each `ToTensor` that a `Normalize` follows fused with it."""
    result: list[Transform] = []
    for step in steps:
        if result and is_torchvision(result[-1], "ToTensor") and is_torchvision(step, "Normalize"):
            result[-1] = ToNormalized(result[-1], step)
        else:
            result.append(step)
    return result
