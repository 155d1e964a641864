"""The two dispatch modes by which a rehearsal intercepts torch's operations."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster import shards
from dtrain.utils import nests, private

# The constant that replaces every number that each of these operations would draw.
_FIXED_VALUES = {"rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5, "exponential": 1, "bernoulli": 1}
MAX_DRAWS = 20_000  # rejection sampling would never end with fixed draws

TorchDispatchMode: Any = private.dispatch_mode_class()


class CannotRehearse(Exception):
    """The step cannot be rehearsed. The message gives the cause, and what to do about it."""


class WriteGuard(TorchDispatchMode):
    """Copies each of some tensors just before the first write to it, so that `undo` can restore it.

    With `forbid_collectives`, a collective raises CannotRehearse, since the other ranks would not take part in it.
    """

    def __init__(self, tensors: Iterable[Tensor], forbid_collectives: bool) -> None:
        super().__init__()
        self._forbid_collectives = forbid_collectives
        self._guarded: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self._guarded.setdefault(_storage_key(tensor), []).append(tensor)
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._forbid_collectives and "c10d" in func.namespace:
            raise CannotRehearse("step calls the other ranks itself. Take their samples through dt.gather")
        schema = private.schema(func)
        if schema.is_mutable:
            arguments = _arguments_by_name(func, args, kwargs)
            written = [arguments.get(argument.name) for argument in schema.arguments if argument.is_write]
            for tensor in nests.tensors(written):
                guarded = self._guarded.pop(_storage_key(shards.local(tensor)), ())
                self._overwritten += [(alias, alias.clone()) for alias in guarded]
        return func(*args, **(kwargs or {}))

    def undo(self) -> None:
        for tensor, original in self._overwritten:
            tensor.copy_(original)


class FixedDraws(TorchDispatchMode):
    """Makes torch draw the same number for every sample, so that a batch gives the same as its parts."""

    def __init__(self) -> None:
        super().__init__()
        self._draws = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        self._draws += 1
        if self._draws > MAX_DRAWS:
            raise CannotRehearse("step draws until it gets another number, and a rehearsal holds torch's draws still")
        operation = func.overloadpacket.__name__.removesuffix("_like").rstrip("_")
        return _fixed_result(operation, _arguments_by_name(func, args, kwargs), result)


def _arguments_by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in private.schema(func).arguments)
    return dict(zip(names, args, strict=False)) | (kwargs or {})


def _fixed_result(operation: str, arguments: dict[str, Any], result: Any) -> Any:
    """Overwrite a random operation's result with fixed values. An unknown operation keeps its result."""
    if operation == "randperm":
        return result.copy_(torch.arange(len(result)))
    if operation == "randint":
        return result.fill_((arguments.get("low", 0) + arguments["high"]) // 2)
    if operation == "native_dropout":
        return arguments["input"].clone(), torch.ones_like(result[1])
    if operation == "normal" and isinstance(arguments.get("mean"), Tensor):
        return result.copy_(arguments["mean"] + arguments.get("std", 1) * _FIXED_VALUES[operation])
    return result.fill_(_FIXED_VALUES[operation]) if operation in _FIXED_VALUES else result


def _storage_key(tensor: Tensor) -> int:
    return private.storage_id(tensor) if tensor.layout is torch.strided else id(tensor)
