"""A transform as a list of steps, and which of them are the same every time."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from dtrain.data import fingerprint, generators
from dtrain.data.own_generators import has_own_generator

Transform = Callable[[Any], Any]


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
    if type(transform) is nn.Sequential:
        return [step for part in transform for step in steps_of(part)]
    return [transform] if callable(transform) else []


def package_of(step: Any) -> str:
    """The top-level package that defines a step."""
    step = step.func if isinstance(step, partial) else step
    return (getattr(step, "__module__", None) or "").partition(".")[0]


def is_torchvision(step: Any, *names: str) -> bool:
    return package_of(step) == "torchvision" and type(step).__name__ in names


def is_known(step: Any) -> bool:
    """Whether no code of the user's is in it, so that its arguments say what it does."""
    return package_of(step) in ("dtrain", "torchvision") and not is_torchvision(step, "Lambda")


def repeated(function: Callable[[], Any]) -> list[Any] | None:
    """The result in a list, if it takes no random number and comes out the same twice."""
    results = []
    for seed in range(2):
        with generators.Private(seed), generators.Watch() as drawn:
            results.append(function())
        if drawn:
            return None
    return results[:1] if fingerprint.digest(results[0]) == fingerprint.digest(results[1]) else None


def count_fixed(steps: Sequence[Transform], inputs: list[Any]) -> int:
    """How many of the first steps are not random, to judge by these inputs."""
    for count, step in enumerate(steps):
        outputs = None if has_own_generator(step) else repeated(partial(_applied, step, inputs))
        if outputs is None:
            return count
        (inputs,) = outputs
    return len(steps)


def _applied(step: Transform, inputs: list[Any]) -> list[Any]:
    return [step(deepcopy(value)) for value in inputs]  # it may work in place
