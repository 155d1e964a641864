"""Sending a call to a process that has not run the program: its objects, its own classes, and torch's global flags."""

import copyreg
import io
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer

from dtrain.cluster import pickling
from dtrain.cluster.nproc import module_variables
from dtrain.config import context
from dtrain.config.opt import Opt
from dtrain.errors import ConfigError, describe_error

_BACKEND_FLAGS = ("cudnn.benchmark", "cudnn.deterministic", "cudnn.enabled")  # under torch.backends


class _Surroundings(NamedTuple):
    """What a program may have set for its whole process."""

    argv: list[str]
    ctx: Opt
    dtype: torch.dtype
    deterministic: bool
    warn_only: bool
    tf32: bool
    backend_flags: dict[str, bool]
    variables: dict[str, module_variables.Variables]

    @classmethod
    def here(cls) -> "_Surroundings":
        return cls(
            sys.argv,
            context.get_ctx(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.backends.cuda.matmul.fp32_precision == "tf32",
            {name: reduce(getattr, name.split("."), torch.backends) for name in _BACKEND_FLAGS},  # type: ignore[misc]
            module_variables.collect(),
        )

    def adopt(self) -> None:
        """Set all but `ctx` in this process."""
        sys.argv = self.argv
        torch.set_default_dtype(self.dtype)
        torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
        if self.tf32:
            torch.backends.cuda.matmul.allow_tf32 = True
        for name, value in self.backend_flags.items():
            backend, flag = name.split(".")
            setattr(getattr(torch.backends, backend), flag, value)
        module_variables.assign(self.variables)


class _Pickler(pickling.Pickler, cloudpickle.Pickler):
    """Pickles by value what cannot be imported, and notes the program's `definitions`, with their names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[tuple[Any, str]] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and obj.__module__ == "__main__":
            self.definitions.append((obj, obj.__qualname__))
        if isinstance(obj, Optimizer):  # whose own `__getstate__` drops a subclass's attributes, and the hooks
            state = {name: value for name, value in vars(obj).items() if name != "step"}  # a scheduler's wrapper
            return copyreg.__newobj__, (type(obj),), state  # type: ignore[attr-defined]
        return super().reducer_override(obj)


def pack(call: Callable[..., Any]) -> tuple[bytes, list[Tensor]]:
    """Pickle a call for `unpack`. Raises ConfigError if something that it refers to cannot be pickled."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump((call, _Surroundings.here()))
        pickler.dump(pickler.definitions.copy())
    except Exception as error:
        raise ConfigError(
            f"With nproc, the other ranks are sent the estimator and all that it refers to, and a part of that cannot"
            f" be pickled ({describe_error(error)}). Make that part in a build method of an estimator, or in a module"
            " that the program imports. Or start the program with torchrun."
        ) from None
    return file.getvalue(), pickler.storages


def unpack(pickled: bytes, storages: Sequence[Tensor], devices: pickling.Devices) -> tuple[Callable[..., Any], Opt]:
    """Return the call and its `dt.ctx`, and make this process like the program's."""
    unpickler = pickling.Unpickler(pickled, storages, devices)
    call, surroundings = unpickler.load()
    surroundings.adopt()
    for definition, name in unpickler.load():  # checkpoints and the ranks' messages refer to these by name
        definition.__qualname__ = name
        if name.isidentifier():
            setattr(sys.modules["__main__"], name, definition)
    return call, surroundings.ctx
