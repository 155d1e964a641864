"""A part of the data in brief: exact digests, and a sketch of its floats that rounding hardly moves."""

import marshal
import math
import os
import sys
from itertools import takewhile
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.data.fingerprint import holdings
from dtrain.state import digest
from dtrain.state.kinds import PLAIN_VALUES
from dtrain.state.walker import Graph, Rules
from dtrain.utils import seeding

MAX_BYTES = 1 << 29  # that are read of a file which is mapped into memory
_MARSHAL_VERSION = 2  # the last in which equal values give equal bytes
_CHUNK = 1 << 16
_PROJECTIONS = 3
_FLOATS = {float, np.float64, np.float32}


def _stops(cls: type) -> bool:
    is_array = issubclass(cls, Tensor | np.ndarray) or holdings.is_table(cls)
    return is_array or holdings.is_ours(cls) or issubclass(cls, seeding.GENERATORS) or _is_transform(cls)


def _is_transform(cls: type) -> bool:
    """A graph of PyTorch Geometric can be called too."""
    return holdings.is_callable_object(cls) and not hasattr(cls, "__getitem__")


class Summary:
    """Of any object. The folder that its paths share does not count. Raises CannotTell, which calls it `name`."""

    def __init__(self, value: Any, name: str) -> None:
        self.names_files = False
        self._name = name
        self._discrete: list[Any] = []
        self._floats: list[Tensor] = []
        self._add(value)

    @property
    def discrete(self) -> str:
        """A digest of all but the floats."""
        return digest.of_bytes(repr(self._discrete).encode())

    def exact(self) -> str:
        return digest.of_bytes(repr([self._discrete, *map(digest.of_array, self._floats)]).encode())

    def sketch(self) -> list[float]:
        """The floats' norm, and a few randomly weighted sums of them."""
        sums = [_projected(floats.reshape(len(floats), -1), label) for label, floats in enumerate(self._floats)]
        return [math.hypot(*(own[0] for own in sums)), *map(math.fsum, list(zip(*sums, strict=True))[1:])]

    def rounding(self) -> float:
        """The share of the norm by which another processor's arithmetic may move the sketch."""
        return 1e-2 if any(floats.itemsize <= 2 for floats in self._floats) else 1e-4

    def _add(self, value: Any) -> None:
        graph = Graph({self._name: [value]}, Rules(stop=_stops, closures=False))
        for hidden, what in graph.opaque:
            raise digest.CannotTell(f"{self._name} holds {what}" if hidden is not value else f"{self._name} is {what}")
        for group in graph.groups:
            if issubclass(group.cls, Tensor | np.ndarray):
                self._add_arrays(group.objects)
            elif holdings.is_table(group.cls):
                for table in group.objects:
                    self._add(self._columns(table))
            for table in group.tables:
                items = sorted(table.items, key=repr) if table.facet.name == "member" else table.items
                self._add_items(table.sizes, items, graph)

    def _add_items(self, sizes: list[int], items: list[Any], graph: Graph) -> None:
        kinds = set(map(type, items))
        if any(issubclass(kind, PurePath) for kind in kinds):
            items = [str(item) if isinstance(item, PurePath) else item for item in items]
            kinds.add(str)
        if kinds & _FLOATS:
            self._floats.append(torch.tensor([item for item in items if type(item) in _FLOATS], dtype=torch.float64))
            items = [None if type(item) in _FLOATS else item for item in items]
        if str in kinds:
            items = self._without_folder(items)
        if not kinds <= PLAIN_VALUES:
            items = [item if type(item) in PLAIN_VALUES else _plain(item, graph) for item in items]
        self._discrete.append(digest.of_bytes(marshal.dumps((sizes, items), _MARSHAL_VERSION)))

    def _without_folder(self, items: list[Any]) -> list[Any]:
        paths = [item for item in items if type(item) is str and os.sep in item and "\n" not in item]
        if not paths or not os.path.lexists(paths[0]):
            return items
        self.names_files = True
        folder = _shared_folder(min(paths), max(paths))
        return [item.removeprefix(folder) if type(item) is str else item for item in items]

    def _add_arrays(self, alike: list[Any]) -> None:
        """Small ones are joined."""
        self._discrete.append(digest.of_bytes(repr([tuple(array.shape) for array in alike]).encode()))
        if isinstance(alike[0], np.memmap) and sum(array.nbytes for array in alike) > MAX_BYTES:
            raise digest.CannotTell(f"{self._name} is a file that is too large to read at each start")
        if isinstance(alike[0], np.ndarray) and alike[0].dtype.kind in "OUT":
            self._add([array.ravel().tolist() for array in alike])
        elif isinstance(alike[0], Tensor) and not _is_dense(alike[0]):
            self._discrete.append(digest.of(alike, name=self._name))
        else:
            small = len(alike) > 1 and all(array.nbytes <= digest.SMALL for array in alike)
            for array in [_joined(alike)] if small else alike:
                self._add_numbers(array)

    def _add_numbers(self, array: Any) -> None:
        if isinstance(array, np.ndarray) and array.dtype in (np.float16, np.float32, np.float64):
            array = torch.from_dlpack(np.require(array, requirements=["C", "W"]))
        if isinstance(array, Tensor):
            array = array.detach().as_subclass(Tensor).cpu()
            if array.is_floating_point() and array.numel():
                self._floats.append(torch.atleast_1d(array))
                return
        self._discrete.append(digest.of_array(array))

    def _columns(self, table: Any) -> Any:
        """By their values, since a table's inner form depends on how it was made and on the library's version."""
        if hasattr(table, "to_numpy"):
            return [(str(name), column.to_numpy()) for name, column in table.items()] if table.ndim > 1 else [*table]
        if table.data.nbytes > MAX_BYTES:
            raise digest.CannotTell(f"{self._name} is a table that is too large to read at each start")
        arrow = table.with_format("arrow")[:]
        return [(name, _of_arrow(arrow[name])) for name in arrow.column_names]


def _shared_folder(first: str, last: str) -> str:
    shared = "".join(own for own, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False)))
    return shared[: shared.rfind(os.sep) + 1]


def _of_arrow(column: Any) -> Any:
    pyarrow = sys.modules["pyarrow"]
    column = column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column
    column = getattr(column, "storage", column)
    if pyarrow.types.is_struct(column.type):
        return [_of_arrow(part) for part in column.flatten()]
    if hasattr(column, "value_lengths"):
        return [_of_arrow(column.value_lengths()), _of_arrow(column.flatten())]
    return column.to_numpy(zero_copy_only=False)


def _plain(item: Any, graph: Graph) -> Any:
    number = graph.numbers.get(id(item))
    return str(item) if number is None else (number,)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _joined(alike: list[Any]) -> Any:
    if isinstance(alike[0], np.ndarray):
        return np.concatenate(alike, axis=None)
    return torch.cat([tensor.detach().reshape(-1) for tensor in alike])


def _projected(rows: Tensor, label: int) -> list[float]:
    """The norm, and the weighted sums. What is not finite counts as 0."""
    across, down = _weights(rows.shape[1], _bits("across")), _bits(label)
    sums, squares = torch.zeros(_PROJECTIONS, dtype=torch.float64), 0.0
    for chunk in rows.split(max(1, _CHUNK // rows.shape[1])):
        chunk = chunk.double()
        if not math.isfinite(square := float(chunk.flatten() @ chunk.flatten())):
            chunk = chunk.nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
            square = float(chunk.square().sum())
        sums += (chunk @ across * _weights(len(chunk), down)).sum(0)
        squares += square
    return [math.sqrt(squares), *sums.tolist()]


def _bits(label: int | str) -> np.random.PCG64:
    """numpy promises that a bit generator's raw stream never changes."""
    return np.random.PCG64(seeding.derive("sketch", label))


def _weights(count: int, bits: np.random.PCG64) -> Tensor:
    """With a mean of 0 and a variance of 1."""
    return torch.from_numpy((bits.random_raw((count, _PROJECTIONS)) / 2**64 - 0.5) * math.sqrt(12))
