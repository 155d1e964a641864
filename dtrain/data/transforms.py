"""Taking a transform apart into its steps, and telling which of them are known to be deterministic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from types import FunctionType
from typing import Any

import torch
from torch import nn

from dtrain.data.packages import package_of
from dtrain.utils import private

Transform = Callable[[Any], Any]

# torchvision's transforms and functions, by name
SIZE_STEPS = "Resize", "CenterCrop", "Pad", "Grayscale"
TO_TENSOR_STEPS = "ToTensor", "PILToTensor", "ToImage"
PIXELWISE_STEPS = "Normalize", "ToDtype", "ConvertImageDtype", "ToPureTensor"
_DETERMINISTIC_STEPS = *SIZE_STEPS, *TO_TENSOR_STEPS, *PIXELWISE_STEPS, "ToPILImage", "RGB", "FiveCrop", "TenCrop"
_IMAGE_LOADERS = "default_loader", "pil_loader", "decode_image", "read_image"


@dataclass(frozen=True)
class Chain:
    """Calls transforms one after another, like torchvision's `Compose`."""

    transforms: Sequence[Transform]

    def __call__(self, value: Any) -> Any:
        for step in self.transforms:
            value = step(value)
        return value


def identity(value: Any) -> Any:
    return value


def flatten_transform(transform: Any) -> list[Transform]:
    """Return the steps of a transform, with every Chain, Compose and Sequential taken apart. None has no steps."""
    if type(transform) is Chain or is_torchvision(transform, "Compose"):
        return [step for part in transform.transforms for step in flatten_transform(part)]
    if type(transform) is nn.Sequential and _is_unaltered(transform):
        return [step for part in transform for step in flatten_transform(part)]
    return [transform] if callable(transform) else []


def _is_unaltered(step: Any) -> bool:
    """Whether a step has no method but its class's, and no hook."""
    attributes = getattr(step, "__dict__", {})
    return not any(attributes.get(name) for name in ("forward", "transform", *private.FORWARD_HOOK_TABLES))


def is_torchvision(step: Any, *class_names: str) -> bool:
    """Whether a step is an unaltered instance of exactly one of these classes of torchvision."""
    return package_of(type(step)) == "torchvision" and type(step).__name__ in class_names and _is_unaltered(step)


def is_deterministic(step: Any) -> bool:
    """Whether a step is known to depend on nothing but its input and its arguments. No code of the user's is."""
    code = step.func if type(step) is partial else step
    if isinstance(code, FunctionType):
        is_image_loader = package_of(code) == "torchvision" and code.__name__ in _IMAGE_LOADERS
        return is_image_loader or package_of(code) == "dtrain"
    if type(code) in (nn.Flatten, nn.Identity):
        return _is_unaltered(code)
    return code is torch.flatten or is_torchvision(code, *_DETERMINISTIC_STEPS)


def count_deterministic(steps: Sequence[Transform]) -> int:
    """Count the leading steps that are known to be deterministic."""
    return len(list(takewhile(is_deterministic, steps)))
