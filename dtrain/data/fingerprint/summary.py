"""Summary: exact digests of a part of the data, and a sketch of its floats that rounding hardly moves."""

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

from dtrain.data.fingerprint import dataset_parts
from dtrain.state import digest
from dtrain.state.kinds import PRIMITIVE_TYPES
from dtrain.state.walker import ObjectGraph, WalkRules
from dtrain.utils import seeding

MAX_BYTES = 1 << 29  # the most that is read of a memory-mapped file
_MARSHAL_VERSION = 2  # the last in which equal values give equal bytes
_CHUNK_ELEMENTS = 1 << 16
_PROJECTIONS = 3
_FLOAT_TYPES = {float, np.float64, np.float32}
# The fraction of the norm by which another processor's arithmetic may move a sketch.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 1e-2


def _stops_walk(cls: type) -> bool:
    is_array = issubclass(cls, Tensor | np.ndarray) or dataset_parts.is_table(cls)
    return (
        is_array or dataset_parts.is_dtrain_class(cls) or issubclass(cls, seeding.GENERATOR_TYPES) or _is_transform(cls)
    )


def _is_transform(cls: type) -> bool:
    """Whether instances are callable and hold no data. A graph of PyTorch Geometric can be called too."""
    return dataset_parts.is_callable_object(cls) and not hasattr(cls, "__getitem__")


class Summary:
    """Summarizes any object, without the folder that its paths share. Raises DigestError, which calls it `name`."""

    def __init__(self, value: Any, name: str) -> None:
        self.names_files = False  # whether it holds paths of existing files
        self._name = name
        self._discrete: list[Any] = []
        self._floats: list[Tensor] = []
        self._add(value)

    def discrete_digest(self) -> str:
        """Return a digest of all but the floats."""
        return digest.of_bytes(repr(self._discrete).encode())

    def exact_digest(self) -> str:
        """Return a digest of everything."""
        return digest.of_bytes(repr([self._discrete, *map(digest.of_array, self._floats)]).encode())

    def sketch(self) -> list[float]:
        """Return the floats' norm, followed by a few randomly weighted sums of them."""
        sketches = [_sketch(floats.reshape(len(floats), -1), label) for label, floats in enumerate(self._floats)]
        norm = math.hypot(*(sketch[0] for sketch in sketches))
        projections = zip(*(sketch[1:] for sketch in sketches), strict=True)
        return [norm, *map(math.fsum, projections)]

    def tolerance(self) -> float:
        """Return the fraction of the norm by which another processor's arithmetic may move the sketch."""
        return _HALF_PRECISION_TOLERANCE if any(floats.itemsize <= 2 for floats in self._floats) else _TOLERANCE

    def _add(self, value: Any) -> None:
        graph = ObjectGraph({self._name: [value]}, WalkRules(stop=_stops_walk, closures=False))
        for unreadable, what in graph.opaque:
            verb = "is" if unreadable is value else "holds"
            raise digest.DigestError(f"{self._name} {verb} {what}")
        for group in graph.groups:
            if issubclass(group.cls, Tensor | np.ndarray):
                self._add_arrays(group.objects)
            elif dataset_parts.is_table(group.cls):
                for table in group.objects:
                    self._add(self._table_values(table))
            for table in group.tables:
                items = sorted(table.items, key=repr) if table.facet.name == "member" else table.items
                self._add_items(table.sizes, items, graph)

    def _add_items(self, sizes: list[int], items: list[Any], graph: ObjectGraph) -> None:
        """Add the items of several containers, which have these sizes."""
        kinds = set(map(type, items))
        if any(issubclass(kind, PurePath) for kind in kinds):
            items = [str(item) if isinstance(item, PurePath) else item for item in items]
            kinds.add(str)
        if kinds & _FLOAT_TYPES:
            self._floats.append(
                torch.tensor([item for item in items if type(item) in _FLOAT_TYPES], dtype=torch.float64)
            )
            items = [None if type(item) in _FLOAT_TYPES else item for item in items]
        if str in kinds:
            items = self._strip_common_folder(items)
        if not kinds <= PRIMITIVE_TYPES:
            items = [item if type(item) in PRIMITIVE_TYPES else _marshallable(item, graph) for item in items]
        self._discrete.append(digest.of_bytes(marshal.dumps((sizes, items), _MARSHAL_VERSION)))

    def _strip_common_folder(self, items: list[Any]) -> list[Any]:
        """Make any paths of existing files relative, so that the data can be moved."""
        paths = [item for item in items if type(item) is str and os.sep in item and "\n" not in item]
        if not paths or not os.path.lexists(paths[0]):
            return items
        self.names_files = True
        folder = _common_folder(min(paths), max(paths))
        return [item.removeprefix(folder) if type(item) is str else item for item in items]

    def _add_arrays(self, arrays: list[Any]) -> None:
        """Add arrays of one class and dtype. Small ones are concatenated first."""
        self._discrete.append(digest.of_bytes(repr([tuple(array.shape) for array in arrays]).encode()))
        if isinstance(arrays[0], np.memmap) and sum(array.nbytes for array in arrays) > MAX_BYTES:
            raise digest.DigestError(f"{self._name} is a file that is too large to read at each start")
        if isinstance(arrays[0], np.ndarray) and arrays[0].dtype.kind in "OUT":
            self._add([array.ravel().tolist() for array in arrays])
        elif isinstance(arrays[0], Tensor) and not _is_dense(arrays[0]):
            self._discrete.append(digest.of_object(arrays, name=self._name))
        else:
            if len(arrays) > 1 and all(array.nbytes <= digest.SMALL_ARRAY_BYTES for array in arrays):
                arrays = [_concatenate(arrays)]
            for array in arrays:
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

    def _table_values(self, table: Any) -> Any:
        """Return a table's values, since its inner form depends on how it was made and on the library's version."""
        if hasattr(table, "to_numpy"):
            return [(str(name), column.to_numpy()) for name, column in table.items()] if table.ndim > 1 else [*table]
        if table.data.nbytes > MAX_BYTES:
            raise digest.DigestError(f"{self._name} is a table that is too large to read at each start")
        arrow = table.with_format("arrow")[:]
        return [(name, _arrow_to_numpy(arrow[name])) for name in arrow.column_names]


def _common_folder(first: str, last: str) -> str:
    equal_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    shared = "".join(letter for letter, _ in equal_pairs)
    return shared[: shared.rfind(os.sep) + 1]


def _arrow_to_numpy(column: Any) -> Any:
    """Return an Arrow column as a numpy array, or as nested lists of them if it holds structs or lists."""
    pyarrow = sys.modules["pyarrow"]
    column = column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column
    column = getattr(column, "storage", column)
    if pyarrow.types.is_struct(column.type):
        return [_arrow_to_numpy(part) for part in column.flatten()]
    if hasattr(column, "value_lengths"):
        return [_arrow_to_numpy(column.value_lengths()), _arrow_to_numpy(column.flatten())]
    return column.to_numpy(zero_copy_only=False)


def _marshallable(item: Any, graph: ObjectGraph) -> Any:
    """Return a stand-in that marshal can write: the item's number in the graph, or else its text."""
    number = graph.numbers.get(id(item))
    return str(item) if number is None else (number,)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _concatenate(arrays: list[Any]) -> Any:
    if isinstance(arrays[0], np.ndarray):
        return np.concatenate(arrays, axis=None)
    return torch.cat([tensor.detach().reshape(-1) for tensor in arrays])


def _sketch(rows: Tensor, label: int) -> list[float]:
    """Return a matrix's norm, followed by its weighted sums. What is not finite counts as 0."""
    column_weights = _random_weights(rows.shape[1], _bit_generator("across"))
    row_bits = _bit_generator(label)
    sums = torch.zeros(_PROJECTIONS, dtype=torch.float64)
    squares = 0.0
    for chunk in rows.split(max(1, _CHUNK_ELEMENTS // rows.shape[1])):
        chunk = chunk.double()
        square = float(chunk.flatten() @ chunk.flatten())
        if not math.isfinite(square):
            chunk = chunk.nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
            square = float(chunk.square().sum())
        sums += (chunk @ column_weights * _random_weights(len(chunk), row_bits)).sum(0)
        squares += square
    return [math.sqrt(squares), *sums.tolist()]


def _bit_generator(label: int | str) -> np.random.PCG64:
    # numpy promises that a bit generator's raw stream never changes.
    return np.random.PCG64(seeding.derive_seed("sketch", label))


def _random_weights(count: int, bits: np.random.PCG64) -> Tensor:
    """Draw `count` weights for each projection, with a mean of 0 and a variance of 1."""
    return torch.from_numpy((bits.random_raw((count, _PROJECTIONS)) / 2**64 - 0.5) * math.sqrt(12))
