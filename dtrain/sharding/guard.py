"""Errors in place of the things that go wrong silently when users' code meets sharded weights."""

from contextlib import ExitStack
from typing import Any, NoReturn

from torch import Tensor, nn

from dtrain.errors import ConfigError

ASSIGNED = "With shard, an assignment to a weight's .data would be lost. Change it in place, by copy_."
_PARTIAL = "{} would see only this rank's rows. Call .full_tensor() first, on every rank"
_REFUSED = dict.fromkeys(
    ("item", "__float__", "__int__", "__bool__"), _PARTIAL.format("a number that is read from one")
)
_REFUSED |= {
    "__reduce_ex__": _PARTIAL.format("saving one"),
    "__getitem__": "indexing one gives a copy. Read its .full_tensor(), on every rank, or edit it with a mask",
    "__setitem__": "indexing one gives a copy. To edit it use a mask, or copy_",
    "register_hook": "a hook on one is never called. Register it in build_model",
}


def guard_dtensors(undo: ExitStack) -> None:
    from torch.distributed.tensor import DTensor

    def refusing(method: Any, why: str) -> Any:
        def guarded(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not all(placement.is_replicate() for placement in tensor.placements):
                raise ConfigError(f"With shard the weights are DTensors, and {why}.")
            return method(tensor, *args, **kwargs)

        return guarded

    guards = {name: refusing(getattr(DTensor, name), why) for name, why in _REFUSED.items()}
    guards["data"] = property(vars(Tensor.__base__)["data"].__get__, _refuse_assignment)
    for name, guard in guards.items():
        own = vars(DTensor).get(name)
        undo.callback(setattr, DTensor, name, own) if own else undo.callback(delattr, DTensor, name)
        setattr(DTensor, name, guard)


def _refuse_assignment(tensor: Tensor, value: Tensor) -> NoReturn:
    raise ConfigError(ASSIGNED)


class Replaced(nn.Parameter):
    """The class of a parameter for as long as a sharded one has its place."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "With shard, the model has new parameters after build_model, and some code still uses one of the old. Look"
            " it up when it is needed, as in layer.weight."
        )
