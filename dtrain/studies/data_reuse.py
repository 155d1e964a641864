"""A worker calls `build_data` again only when a setting that it reads has another value."""

import io
import pickle
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
from torch import Tensor, nn

from dtrain import log
from dtrain.config import context
from dtrain.config.opt import Frozen, Opt
from dtrain.data import Data
from dtrain.errors import reason_of, some_of
from dtrain.estimator import Estimator
from dtrain.state import digest
from dtrain.state.walker import Graph, Rules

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
        self.shared: dict[int, Any] = {}
        self.dump(content)
        self.clear_memo()
        self._pickled, self._estimator = file.getvalue(), None

    def persistent_id(self, thing: Any) -> int | None:
        if thing is self._estimator:
            return 0
        if self._estimator and thing is self._estimator.progress:
            return 1
        if isinstance(thing, _Watched):
            raise pickle.PicklingError("it keeps the settings, and may read any of them later")
        is_global = isinstance(thing, type | FunctionType) and "<locals>" not in thing.__qualname__
        if is_global or type(thing) is Tensor or (isinstance(thing, np.ndarray) and not thing.dtype.hasobject):
            self.shared[id(thing)] = thing
            return id(thing)
        return None

    def revived(self, estimator: Estimator) -> Any:
        """With this estimator wherever the content referred to the first."""
        shared = self.shared | {0: estimator, 1: estimator.progress}

        class Loader(pickle.Unpickler):
            persistent_load = staticmethod(shared.__getitem__)

        return Loader(io.BytesIO(self._pickled)).load()


class DataReuse:
    """Owns the latest data that was built, with the attributes that building it gave the estimator."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}  # those that it depends on
        self._snapshot: _Snapshot | None = None
        self._arrays: list[Any] = []  # its tensors and arrays
        self._digest: str | None = digest.of([])  # theirs as they were built, or None if it cannot be told

    def data(self, estimator: Estimator, build: Callable[[], Data]) -> Data:
        if not (obstacle := self._obstacle(estimator)):
            assert self._snapshot
            try:
                data, attributes = self._snapshot.revived(estimator)
            except Exception as error:  # whatever the user's `__setstate__` raises
                obstacle = f"the copy cannot be made ({reason_of(error)})"
            else:
                vars(estimator).update(attributes)
                return data
        log.data.debug("The data is built anew: %s.", obstacle)
        return self._built(estimator, build)

    def intact(self) -> bool:
        """Whether no trial has written to the data's arrays. Ask after each.

        If one has, building again may not mend them, since `build_data` may take them from a global or a cache.
        """
        return self._digest is not None and self._digest == _digest_of(self._arrays)

    def _obstacle(self, estimator: Estimator) -> str:
        """Why the latest data cannot be used again, or "" if it can."""
        if type(estimator).__init__ is not Estimator.__init__:
            return "the estimator has an __init__ of its own, so its attributes may hold any setting"
        if not self._snapshot:
            return "this process has no copy of it"
        changed = [key for key, value in self._settings.items() if estimator.ctx.get(key) != value]
        return f"{some_of(changed)} has changed" if changed else ""

    def _built(self, estimator: Estimator, build: Callable[[], Data]) -> Data:
        ctx, before = estimator.ctx, dict(vars(estimator))
        self._snapshot, self._arrays, self._digest = None, [], digest.of([])
        _read.clear()
        estimator.ctx = _WatchedFrozen(ctx)
        with context.replaced(_Watched(context.get_ctx())):
            data = build()
        estimator.ctx, self._settings = ctx, {key: ctx.get(key) for key in {*_read, "random_seed"}}
        attributes = {name: value for name, value in vars(estimator).items() if before.get(name, before) is not value}
        if type(estimator).__init__ is Estimator.__init__:
            try:
                self._snapshot = _Snapshot((data, attributes), estimator)
            except Exception as error:  # whatever pickling the user's objects raises
                log.data.debug("The next trial cannot have a copy of the data: %s.", reason_of(error))
        self._arrays = _arrays_in(list(self._snapshot.shared.values()) if self._snapshot else data, estimator)
        self._digest = _digest_of(self._arrays)
        return data


def _arrays_in(content: Any, estimator: Estimator) -> list[Any]:
    """Those that lie in this process's memory. A module's weights are meant to change, and a file is not its own."""
    graph = Graph({"data": content}, Rules(stop=lambda cls: issubclass(cls, nn.Module)), outside={"self": estimator})
    return [array for group in graph.groups if group.has_memory for array in group.objects]


def _digest_of(arrays: list[Any]) -> str | None:
    try:
        return digest.of(arrays, name="the data")
    except digest.CannotTell as error:
        log.data.debug("The next trial gets a new process, since %s.", error)
        return None
