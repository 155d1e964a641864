"""The two ways in which a rehearsal steps between the user's code and torch's kernels."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster import shards
from dtrain.utils import nests, private

# What stands for every number that these operations would draw.
_DRAWS = {"rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5, "exponential": 1, "bernoulli": 1}
MOST_DRAWS = 20_000  # a loop that draws until it likes the number would never end

TorchDispatchMode: Any = private.dispatch_mode_class()


class CannotRehearse(Exception):
    """The message is the cause, and what to do about it."""


class WriteGuard(TorchDispatchMode):
    """Copies each of some tensors before anything writes to it. A rank that is `alone` may call no collective."""

    def __init__(self, tensors: Iterable[Tensor], alone: bool) -> None:
        super().__init__()
        self._alone = alone
        self._guarded: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self._guarded.setdefault(_storage(tensor), []).append(tensor)
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._alone and "c10d" in func.namespace:
            raise CannotRehearse("step calls the other ranks itself. Take their samples through dt.gather")
        if (schema := private.schema(func)).is_mutable:
            given = _by_name(func, args, kwargs)
            written = [given.get(argument.name) for argument in schema.arguments if argument.is_write]
            for tensor in nests.tensors(written):
                guarded = self._guarded.pop(_storage(shards.local(tensor)), ())
                self._overwritten += [(own, own.clone()) for own in guarded]
        return func(*args, **(kwargs or {}))

    def undo(self) -> None:
        for tensor, first in self._overwritten:
            tensor.copy_(first)


class FixedDraws(TorchDispatchMode):
    """torch draws the same number for every sample, so that a batch is like its parts."""

    def __init__(self) -> None:
        super().__init__()
        self._draws = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        self._draws += 1
        if self._draws > MOST_DRAWS:
            raise CannotRehearse("step draws until it gets another number, and a rehearsal holds torch's draws still")
        operation = func.overloadpacket.__name__.removesuffix("_like").rstrip("_")
        return _fixed(operation, _by_name(func, args, kwargs), result)


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in private.schema(func).arguments)
    return dict(zip(names, args, strict=False)) | (kwargs or {})


def _fixed(operation: str, given: dict[str, Any], result: Any) -> Any:
    if operation == "randperm":
        return result.copy_(torch.arange(len(result)))
    if operation == "randint":
        return result.fill_((given.get("low", 0) + given["high"]) // 2)
    if operation == "native_dropout":
        return given["input"].clone(), torch.ones_like(result[1])
    if operation == "normal" and isinstance(given.get("mean"), Tensor):
        return result.copy_(given["mean"] + given.get("std", 1) * _DRAWS[operation])
    return result.fill_(_DRAWS[operation]) if operation in _DRAWS else result


def _storage(tensor: Tensor) -> int:
    return private.storage_id(tensor) if tensor.layout is torch.strided else id(tensor)
