"""Letting users' code compute with a sharded model's weights and gradients as it would with whole ones."""

from typing import Any

from torch.overrides import TorchFunctionMode

from dtrain.cluster.shards import is_sharded
from dtrain.utils import nests


class WholeTensorArithmetic(TorchFunctionMode):
    """Inside, a norm or a sum of a sharded tensor is a plain tensor of the whole, and plain ones mix with sharded ones.

    Only matrices are sharded, so code that works on all of a model's parameters meets both kinds.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        if not any(map(is_sharded, nests.tensors([args, kwargs]))):
            return func(*args, **(kwargs or {}))
        with implicit_replication():
            result = func(*args, **(kwargs or {}))
        if type(result) in (list, tuple):
            return type(result)(map(_plain_unless_divided, result))
        return _plain_unless_divided(result)


def _plain_unless_divided(value: Any) -> Any:
    if is_sharded(value) and not any(placement.is_shard() for placement in value.placements):
        return value.full_tensor()
    return value
