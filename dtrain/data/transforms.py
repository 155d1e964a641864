"""A transform as a list of steps, and which of them are known to be the same every time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from types import FunctionType
from typing import Any

import torch
from torch import nn

from dtrain.data.rng.own_generators import package_of
from dtrain.utils import private

Transform = Callable[[Any], Any]

# torchvision's, by name
SIZING = "Resize", "CenterCrop", "Pad", "Grayscale"
CONVERSIONS = "ToTensor", "PILToTensor", "ToImage"
BY_PIXEL = "Normalize", "ToDtype", "ConvertImageDtype", "ToPureTensor"
_FIXED = *SIZING, *CONVERSIONS, *BY_PIXEL, "ToPILImage", "RGB", "FiveCrop", "TenCrop"
_LOADERS = "default_loader", "pil_loader", "decode_image", "read_image"


@dataclass(frozen=True)
class Chain:
    transforms: Sequence[Transform]

    def __call__(self, value: Any) -> Any:
        for step in self.transforms:
            value = step(value)
        return value


def steps_of(transform: Any) -> list[Transform]:
    if type(transform) is Chain or is_torchvision(transform, "Compose"):
        return [step for part in transform.transforms for step in steps_of(part)]
    if type(transform) is nn.Sequential and _is_unaltered(transform):
        return [step for part in transform for step in steps_of(part)]
    return [transform] if callable(transform) else []


def _is_unaltered(step: Any) -> bool:
    """Whether it has no method but its class's, and no hook."""
    attributes = getattr(step, "__dict__", {})
    return not any(attributes.get(name) for name in ("forward", "transform", *private.FORWARD_HOOK_TABLES))


def is_torchvision(step: Any, *names: str) -> bool:
    """Whether it is of exactly one of these classes, as it came."""
    return package_of(type(step)) == "torchvision" and type(step).__name__ in names and _is_unaltered(step)


def is_fixed(step: Any) -> bool:
    """Whether it is known to depend on nothing but its input and its arguments. No code of the user's is."""
    code = step.func if type(step) is partial else step
    if isinstance(code, FunctionType):
        is_loader = package_of(code) == "torchvision" and code.__name__ in _LOADERS
        return is_loader or package_of(code) == "dtrain"
    if type(code) in (nn.Flatten, nn.Identity):
        return _is_unaltered(code)
    return code is torch.flatten or is_torchvision(code, *_FIXED)


def count_fixed(steps: Sequence[Transform]) -> int:
    """How many of the first steps are known to be fixed."""
    return len(list(takewhile(is_fixed, steps)))
