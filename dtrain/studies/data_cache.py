"""A worker's cache of the data: it calls `build_data` again only when a setting that this reads has changed."""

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
from dtrain.errors import describe_error, join_names
from dtrain.estimator import Estimator
from dtrain.state import digest
from dtrain.state.walker import ObjectGraph, WalkRules

# Persistent ids in a snapshot's pickle. Each of the others is the `id` of a shared object.
_ESTIMATOR_ID = 0
_PROGRESS_ID = 1

_keys_read: set[str] = set()  # the settings that the running `build_data` has read


class _TrackedOpt(Opt):
    """Settings that add each key that is read to `_keys_read`. Iterating over them reads every key."""

    @classmethod
    def _nested(cls, value: Any) -> Any:
        return value

    def __getitem__(self, key: str) -> Any:
        _keys_read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        _keys_read.add(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        _keys_read.update(self.keys())
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def copy(self) -> Opt:
        return _TrackedOpt(Opt(dict.items(self)))

    def __mul__(self, other: Any) -> Opt:
        return _TrackedOpt(Opt(dict.items(self)) * other)


class _TrackedFrozenOpt(_TrackedOpt, Frozen):
    """Tracked settings that cannot be changed, as an estimator's `ctx` cannot."""


class _Snapshot(cloudpickle.Pickler):
    """A pickle from which each trial gets its own objects, so that none inherits another's state.

    Tensors, arrays, and global classes and functions are shared and not copied.
    """

    def __init__(self, content: Any, estimator: Estimator) -> None:
        file = io.BytesIO()
        super().__init__(file)
        self._estimator: Estimator | None = estimator
        self.shared: dict[int, Any] = {}  # by persistent id
        self.dump(content)
        self.clear_memo()
        self._pickled = file.getvalue()
        self._estimator = None

    def persistent_id(self, obj: Any) -> int | None:
        if obj is self._estimator:
            return _ESTIMATOR_ID
        if self._estimator and obj is self._estimator.progress:
            return _PROGRESS_ID
        if isinstance(obj, _TrackedOpt):
            raise pickle.PicklingError("it keeps the settings, and may read any of them later")
        is_global = isinstance(obj, type | FunctionType) and "<locals>" not in obj.__qualname__
        is_array = type(obj) is Tensor or (isinstance(obj, np.ndarray) and not obj.dtype.hasobject)
        if is_global or is_array:
            self.shared[id(obj)] = obj
            return id(obj)
        return None

    def restore(self, estimator: Estimator) -> Any:
        """Make a copy of the content that refers to `estimator` wherever the original referred to its own."""
        shared = self.shared | {_ESTIMATOR_ID: estimator, _PROGRESS_ID: estimator.progress}

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(shared.__getitem__)

        return Unpickler(io.BytesIO(self._pickled)).load()


class DataCache:
    """Caches the latest data that was built, with the attributes that building it gave the estimator."""

    def __init__(self) -> None:
        self._settings_read: dict[str, Any] = {}  # the settings that the data depends on, with their values
        self._snapshot: _Snapshot | None = None
        self._arrays: list[Any] = []  # the data's tensors and arrays
        self._arrays_digest: str | None = digest.of_object([])  # as they were built, or None if they cannot be digested

    def get_or_build(self, estimator: Estimator, build: Callable[[], Data]) -> Data:
        """Return a copy of the cached data if that suits the estimator's settings, or else call `build`."""
        miss_reason = self._miss_reason(estimator)
        if not miss_reason:
            assert self._snapshot
            try:
                data, attributes = self._snapshot.restore(estimator)
            except Exception as error:  # whatever the user's `__setstate__` raises
                miss_reason = f"the copy cannot be made ({describe_error(error)})"
            else:
                vars(estimator).update(attributes)
                return data
        log.data.debug("The data is built anew: %s.", miss_reason)
        return self._build_and_cache(estimator, build)

    def is_unmodified(self) -> bool:
        """Whether no trial has written to the data's arrays. Call this after each trial.

        If one has, building again may not restore them, since `build_data` may take them from a global or a cache.
        """
        return self._arrays_digest is not None and self._arrays_digest == _digest_arrays(self._arrays)

    def _miss_reason(self, estimator: Estimator) -> str:
        """Why the cached data cannot be used, or "" if it can."""
        if _overrides_init(estimator):
            return "the estimator has an __init__ of its own, so its attributes may hold any setting"
        if not self._snapshot:
            return "this process has no copy of it"
        changed = [key for key, value in self._settings_read.items() if estimator.ctx.get(key) != value]
        return f"{join_names(changed)} has changed" if changed else ""

    def _build_and_cache(self, estimator: Estimator, build: Callable[[], Data]) -> Data:
        attributes_before = dict(vars(estimator))
        self._snapshot = None
        self._arrays = []
        self._arrays_digest = digest.of_object([])

        data, self._settings_read = _build_with_tracking(estimator, build)
        new_attributes = {
            name: value
            for name, value in vars(estimator).items()
            if name not in attributes_before or attributes_before[name] is not value
        }
        if not _overrides_init(estimator):
            try:
                self._snapshot = _Snapshot((data, new_attributes), estimator)
            except Exception as error:  # whatever pickling the user's objects raises
                log.data.debug("The next trial cannot have a copy of the data: %s.", describe_error(error))

        outlives_trial = list(self._snapshot.shared.values()) if self._snapshot else data
        self._arrays = _find_arrays(outlives_trial, estimator)
        self._arrays_digest = _digest_arrays(self._arrays)
        return data


def _overrides_init(estimator: Estimator) -> bool:
    return type(estimator).__init__ is not Estimator.__init__


def _build_with_tracking(estimator: Estimator, build: Callable[[], Data]) -> tuple[Data, dict[str, Any]]:
    """Return the data, and the settings that it depends on: those that `build` has read, and the seed."""
    ctx = estimator.ctx
    _keys_read.clear()
    estimator.ctx = _TrackedFrozenOpt(ctx)
    with context.replace_ctx(_TrackedOpt(context.get_ctx())):
        data = build()
    estimator.ctx = ctx
    return data, {key: ctx.get(key) for key in {*_keys_read, "random_seed"}}


def _find_arrays(content: Any, estimator: Estimator) -> list[Any]:
    """Find the tensors and arrays in `content` that lie in this process's memory.

    A module's weights are left out, since they are meant to change. So are mapped files, which are not the process's.
    """
    graph = ObjectGraph(
        {"data": content}, WalkRules(stop=lambda cls: issubclass(cls, nn.Module)), outside={"self": estimator}
    )
    return [array for group in graph.groups if group.has_bytes for array in group.objects]


def _digest_arrays(arrays: list[Any]) -> str | None:
    try:
        return digest.of_object(arrays, name="the data")
    except digest.DigestError as error:
        log.data.debug("The next trial gets a new process, since %s.", error)
        return None
