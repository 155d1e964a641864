"""Running the user's step as in training, but without its randomness and without a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dtrain import nests
from dtrain.cluster import batchnorm, shards
from dtrain.engine.preserving import preserved
from dtrain.engine.process import without_tf32
from dtrain.estimator import Estimator, all_layers

# What stands for every number that these operations would draw.
_DRAWS = {"rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5, "exponential": 1, "bernoulli": 1}


class NeedsAllRanks(Exception):
    """The step talks to the other ranks itself, so one rank cannot run it alone."""


@contextmanager
def derandomized(estimator: Estimator) -> Iterator[None]:
    """Inside, torch draws the same for every sample, and BatchNorm is in eval mode, so a batch is like its parts.

    Afterwards the parameters are as they were, and so is all that `preserved` puts back.
    """
    own = estimator.named_parameters().values()
    params = {param: param.data for param in map(shards.local, own)}
    mode = _FixedDraws(list(params.values()), alone=not any(map(shards.is_sharded, own)))
    try:
        with preserved(estimator), torch.compiler.set_stance("force_eager"), without_tf32(), mode:
            for layer in all_layers(estimator):
                layer.training &= not isinstance(layer, batchnorm.KINDS)
            yield
    finally:
        for tensor, first in mode.overwritten:
            tensor.copy_(first)
        for param, data in params.items():
            param.data, param.grad = data, None


class _FixedDraws(TorchDispatchMode):
    """Fixes the draws, and copies each of the `guarded` tensors before anything writes to it."""

    def __init__(self, guarded: list[Tensor], alone: bool) -> None:
        super().__init__()
        self._alone = alone
        self._guarded: dict[int, list[Tensor]] = {}
        for tensor in guarded:
            self._guarded.setdefault(_storage(tensor), []).append(tensor)
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._alone and "c10d" in func.namespace:
            raise NeedsAllRanks
        formal = func._schema.arguments
        given = dict(zip((argument.name for argument in formal), args, strict=False)) | (kwargs or {})
        written = [given.get(argument.name) for argument in formal if argument.is_write]
        for tensor in nests.tensors(written):
            self.overwritten += [(own, own.clone()) for own in self._guarded.pop(_storage(shards.local(tensor)), ())]
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        return _fixed(func.overloadpacket.__name__.removesuffix("_like").rstrip("_"), given, result)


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
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)
