"""Users' values as plain data: telling whether one has changed, writing it down, and putting it back in place."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from copy import copy
from enum import Enum
from io import IOBase
from itertools import islice
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtrain import seeding
from dtrain.cluster import shards
from dtrain.libraries import is_library

LARGE_BYTES = 1 << 20
COPIED_BYTES = 1 << 25
LARGE_ITEMS = 1000
MAX_DEPTH = 6

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, PurePath, Enum, torch.dtype, torch.device)
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_MADE: dict[str, Any] = {kind.__name__: kind for kind in (defaultdict, Counter, OrderedDict, *_CONTAINERS)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict, Counter)}


class Unsavable(Exception):
    """The message says what kind of thing it is."""


class Values:
    """`others` are the ids of objects that something else saves, or that are no state at all.

    Owns the large arrays and containers that `note` was shown. While one is unchanged, it is named, not copied.
    """

    def __init__(self, others: set[int]) -> None:
        self._others = others
        self._large: dict[str, tuple[Any, Any]] = {}  # by place: the value, and its mark at first
        self._copies: dict[str, Any] = {}  # for a rollback to before one of them changed
        self._places: dict[Any, str] = {}
        self._noted: dict[Any, Tensor] = {}  # the tensors that were there at first, by address
        self.generators: dict[str, Any] = {}  # the random ones that were there at first, by place

    def mark(self, value: Any, depth: int = 0) -> Any:
        """Something small that is equal for as long as the value is."""
        if isinstance(value, SCALARS):
            return repr(value) if isinstance(value, float | np.generic) else value
        if id(value) in self._others or depth > MAX_DEPTH:
            return id(value)
        if isinstance(value, Tensor | np.ndarray):
            return _array_mark(value)
        if isinstance(value, _CONTAINERS) and len(value) > LARGE_ITEMS:
            items = [*value, *value.values()] if isinstance(value, dict) else value
            some = [self.mark(item, depth + 1) for item in islice(items, 0, None, max(1, len(items) // 16))]
            return len(value), hash(tuple(map(_glance, items))), some
        parts = _parts(value)
        return (
            id(value) if parts is None else [type(value), *((key, self.mark(item, depth + 1)) for key, item in parts)]
        )

    def note(self, place: str, value: Any, depth: int = 0) -> None:
        if id(value) in self._others:
            return
        if isinstance(value, Tensor):
            self._noted[_address(value)] = value
        if _is_generator(value):
            self.generators[place] = value
        if _is_large(value):
            self._large[place], self._places[_address(value)] = (value, self.mark(value)), place
            if getattr(value, "nbytes", 0) <= COPIED_BYTES:
                self._copies[place] = _copy(value)
        elif not isinstance(value, SCALARS) and depth <= MAX_DEPTH:
            for key, item in _parts(value) or ():
                self.note(f"{place}/{key}", item, depth + 1)

    def encode(self, value: Any, first: Any, depth: int = 0) -> Any:
        """`first` is what a new start has in the value's place: only such an object can be given its state back."""
        if isinstance(value, Enum):
            return "enum", value.name
        if isinstance(value, SCALARS):
            return "path" if isinstance(value, PurePath) else "is", value
        if _is_large(value) and (place := self._places.get(_address(value))) and self._is_unchanged(place):
            return "large", place
        if id(value) in self._others or depth > MAX_DEPTH:
            return "same", None
        if isinstance(value, Tensor):
            return "tensor", (value, str(value.device.type), value.is_leaf and value.requires_grad)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return "array", value
        if isinstance(value, _CONTAINERS):
            kind: Any = _kind(value, first)
        elif _parts(value) is None or type(value) is not type(first):
            if value is first:
                return "same", None
            raise Unsavable(f"a {type(value).__name__}" + " that was made in mid-run" * (_parts(value) is not None))
        else:
            kind = "object"
        firsts = dict(_parts(first) or ()) if type(first) is type(value) and not _is_large(first) else {}
        parts = [(key, self.encode(item, firsts.get(key), depth + 1)) for key, item in _parts(value) or ()]
        if not all(
            isinstance(key, SCALARS) or (type(key) is tuple and all(isinstance(k, SCALARS) for k in key))
            for key, _ in parts
        ):
            raise Unsavable("a dict whose keys are objects")
        return kind, parts

    def _is_unchanged(self, place: str) -> bool:
        value, mark = self._large[place]
        return bool(self.mark(value) == mark)

    def _as_at_first(self, place: str) -> Any:
        if place not in self._large:
            raise Unsavable("no longer made as it was")
        value, first = self._large[place][0], self._copies.get(place)
        if not self._is_unchanged(place):
            if first is None:
                raise Unsavable("too large to have been copied before it changed")
            if isinstance(value, Tensor | np.ndarray):
                (value.detach() if isinstance(value, Tensor) else value)[...] = first
            else:
                value = _filled(_kind(value, value), value, _copy(first))
            self._large[place] = value, self.mark(value)
        return value

    def decode(self, encoded: Any, now: Any, device: torch.device) -> Any:
        """The value to put in `now`'s place. Where it can, that is `now` itself, changed, so that aliases follow."""
        kind, content = encoded
        if kind == "large":
            return self._as_at_first(content)
        if kind == "tensor":
            tensor, where, needs_grad = content
            if (
                isinstance(now, Tensor)
                and (now.shape, now.dtype) == (tensor.shape, tensor.dtype)
                and _address(now) in self._noted
                and _is_own(now)
            ):
                now.detach().copy_(tensor)
                return now
            return tensor.to("cpu" if where == "cpu" else device, copy=True).requires_grad_(needs_grad)
        own = isinstance(now, np.ndarray) and now.flags.writeable and now.base is None
        if kind == "array" and own and (now.shape, now.dtype) == (content.shape, content.dtype):
            now[...] = content
            return now
        if kind in ("is", "array", "path", "enum", "same"):
            return _scalar(kind, content, now)
        present = dict(_parts(now) or ())
        return _filled(kind, now, {key: self.decode(item, present.get(key), device) for key, item in content})


def _kind(container: Any, first: Any) -> tuple[str, Any]:
    """The name of its type, and what it takes to make one where a new start has none."""
    name = next(kind for kind in _MADE.values() if isinstance(container, kind)).__name__
    if isinstance(container, defaultdict):
        factory = next((name for name, kind in _FACTORIES.items() if kind is container.default_factory), None)
        if factory is None and not isinstance(first, defaultdict):
            raise Unsavable("a defaultdict that was made in mid-run, with a function of its own")
        return name, factory
    return name, getattr(container, "maxlen", None)


def _glance(item: Any) -> Any:
    """Of an item in a large container: itself if it is a number, or else which it is and what it directly holds."""
    if type(item) in (int, float):
        return item
    if type(item) in (list, dict, set) and len(item) <= 16:
        return tuple(map(id, item.values() if type(item) is dict else item))
    return id(item), len(item) if type(item) in (list, dict, set) else 0


def _copy(value: Any) -> Any:
    """Of a container, also the plain ones directly in it."""
    if isinstance(value, Tensor | np.ndarray):
        return value.detach().clone() if isinstance(value, Tensor) else value.copy()
    return {key: copy(item) if type(item) in (list, dict, set) else item for key, item in _parts(value) or ()}


def _scalar(kind: str, content: Any, now: Any) -> Any:
    if kind == "enum":
        return type(now)[content] if isinstance(now, Enum) else now
    return now if kind == "same" else Path(content) if kind == "path" else content


def _is_own(tensor: Tensor) -> bool:
    """Whether writing into it changes nothing else, as it would in a view of a batch."""
    return tensor.is_leaf and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """What a value is made of, by key. None if that cannot be seen."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, set | frozenset):
        return enumerate(sorted(value, key=repr))
    if isinstance(value, _CONTAINERS):
        return enumerate(value)
    if _is_generator(value):
        return [("state", seeding.state_of(value))]
    if _is_stateful(value):
        return [("state", value.state_dict())]
    if isinstance(value, SimpleNamespace) or (_is_users(type(value)) and hasattr(value, "__dict__")):
        return vars(value).items()
    return None


def _filled(kind: Any, now: Any, parts: dict[Any, Any]) -> Any:
    items = list(parts.values())
    if kind == "object":
        if _is_generator(now):
            seeding.restore(now, parts["state"])
        elif _is_stateful(now):
            now.load_state_dict(parts["state"])
        elif _parts(now) is not None:
            vars(now).clear()
            vars(now).update(parts)
        return now
    container, detail = _MADE[kind[0]], kind[1]
    if container in (tuple, frozenset):
        return type(now)(*items) if len(getattr(now, "_fields", ())) == len(items) > 0 else container(items)
    if not isinstance(now, container) or getattr(now, "maxlen", detail) != detail:
        now = deque(maxlen=detail) if container is deque else container(*[_FACTORIES.get(detail)] * bool(detail))
    now.clear()
    if isinstance(now, dict):
        for key, item in parts.items():
            now[key] = item
    else:
        (now.update if container is set else now.extend)(items)
    return now


def _is_stateful(value: Any) -> bool:
    return callable(getattr(type(value), "state_dict", None)) and callable(
        getattr(type(value), "load_state_dict", None)
    )


def _is_users(kind: type) -> bool:
    """A library's object, such as a tokenizer or a file writer, keeps its insides to itself."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return not (is_library(kind.__module__, file) or issubclass(kind, torch.utils.data.Dataset | type))


def _is_generator(value: Any) -> bool:
    return type(value) in seeding.GENERATORS


def is_hidden_state(value: Any) -> bool:
    """Whether it moves on as it is used, in a way that can be neither seen nor saved."""
    return isinstance(value, Iterator) and _parts(value) is None and not isinstance(value, IOBase)


def _is_large(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not nn.parameter.is_lazy(value) and value.nbytes > LARGE_BYTES
    return (
        value.nbytes > LARGE_BYTES
        if isinstance(value, np.ndarray)
        else isinstance(value, _CONTAINERS) and len(value) > LARGE_ITEMS
    )


def _address(value: Any) -> Any:
    dense = isinstance(value, Tensor) and value.layout is torch.strided and not nn.parameter.is_lazy(value)
    return (value.data_ptr(), value.shape, value.stride()) if dense else id(value)


def _array_mark(array: Any) -> Any:
    """All of a small array. Of a large one, a sample, with torch's count of its changes or with its sum."""
    if isinstance(array, np.ndarray):
        if not _is_large(array):
            return array.shape, array.tobytes()
        summed = (
            array.flags.writeable
            and array.flags.c_contiguous
            and array.dtype.kind in "biufc"
            and array.nbytes < 1 << 30
        )
        return id(array), summed and _sum_of(array.reshape(-1).view(np.uint8))
    if array.layout is not torch.strided or array.is_meta or nn.parameter.is_lazy(array):
        return id(array), array._version
    shards.refuse_as_state(array, "an attribute")
    large = _is_large(array)
    sample = array.detach()[tuple(slice(None, None, max(1, n // 8)) for n in array.shape)] if large else array.detach()
    content = sample.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes() if sample.numel() else b""
    summed = large and array.nbytes <= COPIED_BYTES  # an edit through `.data` is not counted
    total = summed and _sum_of(array.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
    return array.shape, array.dtype, content, total, large and (array.data_ptr(), array._version)


def _sum_of(raw: np.ndarray) -> tuple[int, bytes]:
    """With some of the bytes, since a shuffle leaves the sum as it is."""
    total = int(raw[: len(raw) // 8 * 8].view(np.int64).sum())
    return total, raw[:: len(raw) // 4096 | 1].tobytes() + raw[-8:].tobytes()
