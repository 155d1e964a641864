"""torchvision's `ToTensor` and `Normalize` as one step, with the same bits in under half the time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from dtrain.data.transforms import Step, is_torchvision


@dataclass(frozen=True)
class ToNormalized:
    """It holds the two steps themselves, so that it follows any change to their attributes."""

    to_tensor: Any
    normalize: Any

    def __call__(self, image: Any) -> Any:
        if not isinstance(image, Image.Image) or image.mode != "RGB" or torch.get_default_dtype() != torch.float32:
            return self.normalize(self.to_tensor(image))
        # With each line's colours apart, no later operation has to step through memory by threes.
        lines = np.frombuffer(image.tobytes("raw", "RGB;L"), np.uint8).reshape(image.height, 3, image.width)
        values = np.divide(lines.swapaxes(0, 1), np.float32(255), dtype=np.float32, order="C")
        values -= _by_channel(self.normalize.mean)
        values /= _by_channel(self.normalize.std)
        return torch.from_numpy(values)


def _by_channel(numbers: Any) -> Any:
    return np.asarray(numbers, np.float32).reshape(-1, 1, 1)


def fused(steps: list[Step]) -> list[Step]:
    """The steps, with any such pair as one."""
    result: list[Step] = []
    for step in steps:
        pair = result and is_torchvision(result[-1], "ToTensor") and is_torchvision(step, "Normalize")
        result.append(ToNormalized(result.pop(), step) if pair else step)
    return result
