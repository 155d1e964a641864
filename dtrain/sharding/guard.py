"""Errors in place of the things that go wrong silently when users' code meets sharded weights."""

from contextlib import ExitStack
from typing import Any, NoReturn

from torch import Tensor, nn

from dtrain.errors import ConfigError

DATA_ASSIGNED_MESSAGE = "With shard, an assignment to a weight's .data would be lost. Change it in place, by copy_."

_ONLY_LOCAL_ROWS = "{} would see only this rank's rows. Call .full_tensor() first, on every rank"
_SCALAR_READ = _ONLY_LOCAL_ROWS.format("a number that is read from one")
_REFUSED_METHODS = {  # of a sharded DTensor, and why
    "item": _SCALAR_READ,
    "__float__": _SCALAR_READ,
    "__int__": _SCALAR_READ,
    "__bool__": _SCALAR_READ,
    "__reduce_ex__": _ONLY_LOCAL_ROWS.format("saving one"),
    "__getitem__": "indexing one gives a copy. Read its .full_tensor(), on every rank, or edit it with a mask",
    "__setitem__": "indexing one gives a copy. To edit it use a mask, or copy_",
    "register_hook": "a hook on one is never called. Register it in build_model",
}


def guard_dtensors(undo: ExitStack) -> None:
    """Until `undo` closes, make DTensor's refused methods, and assigning to its `.data`, raise ConfigError."""
    from torch.distributed.tensor import DTensor

    guards = {name: _refuse_if_sharded(getattr(DTensor, name), reason) for name, reason in _REFUSED_METHODS.items()}
    guards["data"] = property(vars(Tensor.__base__)["data"].__get__, _refuse_assignment)
    for name, guard in guards.items():
        if original := vars(DTensor).get(name):
            undo.callback(setattr, DTensor, name, original)
        else:  # inherited
            undo.callback(delattr, DTensor, name)
        setattr(DTensor, name, guard)


def _refuse_if_sharded(method: Any, reason: str) -> Any:
    """Wrap a method of DTensor so that it works only on a replicated one."""

    def guarded(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise ConfigError(f"With shard the weights are DTensors, and {reason}.")
        return method(tensor, *args, **kwargs)

    return guarded


def _refuse_assignment(tensor: Tensor, value: Tensor) -> NoReturn:
    raise ConfigError(DATA_ASSIGNED_MESSAGE)


class ReplacedParameter(nn.Parameter):
    """The class of a parameter while a sharded one has its place. Any use of it raises ConfigError."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "With shard, the model has new parameters after build_model, and some code still uses one of the old. Look"
            " it up when it is needed, as in layer.weight."
        )
