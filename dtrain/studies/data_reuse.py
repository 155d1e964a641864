"""A worker calls `build_data` again only when a setting that it reads has another value."""

import io
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
from torch import Tensor

from dtrain.config import context
from dtrain.config.opt import Frozen, Opt
from dtrain.data import Data
from dtrain.estimator import Estimator

_read: set[str] = set()  # the settings that the present `build_data` has looked at


class _Watched(Opt):
    """Notes which settings are read. Going through them reads them all."""

    @classmethod
    def _nested(cls, value: Any) -> Any:
        return value

    def __getitem__(self, key: str) -> Any:
        _read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        _read.add(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        _read.update(self.keys())
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def copy(self) -> Opt:
        return _Watched(Opt(dict.items(self)))

    def __mul__(self, other: Any) -> Opt:
        return _Watched(Opt(dict.items(self)) * other)


class _WatchedFrozen(_Watched, Frozen):
    pass


class _Snapshot(cloudpickle.Pickler):
    """Gives each trial objects of its own, so that none inherits another's state. Tensors and arrays are shared."""

    def __init__(self, content: Any, estimator: Estimator) -> None:
        super().__init__(file := io.BytesIO())
        self._estimator: Estimator | None = estimator
        self._shared: dict[int, Any] = {}
        self.dump(content)
        self.clear_memo()
        self._pickled, self._estimator, self._versions = file.getvalue(), None, self._present_versions()

    def persistent_id(self, thing: Any) -> int | None:
        if thing is self._estimator:
            return 0
        if self._estimator and thing is self._estimator.progress:
            return 1
        if isinstance(thing, _Watched):
            raise pickle.PicklingError("the data may read any setting later")
        is_global = isinstance(thing, type | FunctionType) and "<locals>" not in thing.__qualname__
        if is_global or type(thing) is Tensor or (isinstance(thing, np.ndarray) and not thing.dtype.hasobject):
            self._shared[id(thing)] = thing
            return id(thing)
        return None

    def _present_versions(self) -> list[int]:
        """numpy does not count its changes."""
        shared = self._shared.values()
        arrays = (thing for thing in shared if isinstance(thing, np.ndarray) and thing.flags.writeable)
        checksums = [zlib.crc32(array.ravel("K").view(np.uint8).data) for array in arrays]
        return checksums + [thing._version for thing in shared if type(thing) is Tensor]

    @property
    def intact(self) -> bool:
        """Whether no trial has written to a shared tensor or array."""
        return self._versions == self._present_versions()

    def revived(self, estimator: Estimator) -> Any:
        """With this estimator wherever the content referred to the first."""
        shared = self._shared | {0: estimator, 1: estimator.progress}

        class Loader(pickle.Unpickler):
            persistent_load = staticmethod(shared.__getitem__)

        return Loader(io.BytesIO(self._pickled)).load()


class DataReuse:
    """Owns the latest data that was built, with the attributes that building it gave the estimator."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}  # those that it depends on
        self._snapshot: _Snapshot | None = None

    def data(self, estimator: Estimator, build: Callable[[], Data]) -> Data:
        ctx, before = estimator.ctx, dict(vars(estimator))
        if type(estimator).__init__ is not Estimator.__init__:  # its attributes may hold any setting
            return build()
        if self._snapshot and self._snapshot.intact and all(ctx.get(k) == v for k, v in self._settings.items()):
            data, attributes = self._snapshot.revived(estimator)
            vars(estimator).update(attributes)
            return data
        self._snapshot = None
        _read.clear()
        estimator.ctx = _WatchedFrozen(ctx)
        with context.replaced(_Watched(context.get_ctx())):
            data = build()
        estimator.ctx, self._settings = ctx, {key: ctx.get(key) for key in {*_read, "random_seed"}}
        attributes = {name: value for name, value in vars(estimator).items() if before.get(name, before) is not value}
        with suppress(Exception):  # whatever cannot be copied, such as an open file, is built for each trial
            self._snapshot = _Snapshot((data, attributes), estimator)
        return data
