"""The arrays of a split as one epoch reads them. The user may edit their own at any time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from dtrain.data.datasets import unwrapped
from dtrain.data.order import Rows
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils import nests, seeding

COPIED_BYTES = 1 << 24  # an array up to this size is always copied, so that an edit waits for the next epoch
_ARRAYS: Any = Tensor, np.ndarray


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) or hasattr(value, "to_numpy")


def _is_column(value: Any) -> bool:
    return is_array(value) or (isinstance(value, Mapping) and all(map(is_array, value.values())))


def arrays_of(source: Any) -> tuple[Any, Rows | None]:
    """A nest of tensors and numpy arrays, or None for a source that is read by sample, and the rows that are in use."""
    inner, rows = unwrapped(source)
    return (_arrays(tuple(inner.tensors)), rows) if type(inner) is TensorDataset else (_arrays(source), None)


def _arrays(source: Any) -> Any:
    if isinstance(source, Tensor):
        return source.detach()
    if is_array(source):
        if (array := np.asarray(source)).dtype.kind not in "biufc":
            raise ConfigError(f"An array of type {array.dtype} cannot be a tensor; turn its values into numbers first.")
        return array
    if isinstance(source, Mapping) and source and all(map(_is_column, source.values())):
        return {key: _arrays(value) for key, value in source.items()}
    # A tuple holds columns. A list holds samples, unless it is an [inputs, targets] pair.
    columns = isinstance(source, tuple) or (isinstance(source, list) and len(source) == 2)
    if columns and source and (_is_column(source[0]) or (isinstance(source, tuple) and isinstance(source[0], list))):
        return tuple(_arrays(item if _is_column(item) else _as_column(item)) for item in source)
    return None


def _as_column(values: Any) -> Any:
    try:
        return torch.stack(values) if len(values) and isinstance(values[0], Tensor) else np.asarray(values)
    except (RuntimeError, ValueError):
        raise ConfigError(
            "The samples of a column differ in shape. Give a list of samples, and a collate function."
        ) from None


def _dtype_of(array: Any) -> torch.dtype:
    """numpy's float64 becomes torch's default type."""
    if isinstance(array, Tensor):
        return array.dtype
    return torch.get_default_dtype() if array.dtype == np.float64 else torch.from_numpy(np.empty(0, array.dtype)).dtype


def _as_tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(np.require(array, requirements=["C", "W"]))


@dataclass(frozen=True)
class _Column:
    tensor: Tensor
    dtype: torch.dtype  # of a batch
    rows: Tensor | None = None  # those of the tensor that are in use
    source_digest: str = ""  # of what it is a copy of; it is empty if this is the user's own memory

    def __getitem__(self, rows: Tensor) -> Tensor:
        block = self.tensor.index_select(0, rows if self.rows is None else self.rows[rows])
        return block if block.dtype == self.dtype else block.to(self.dtype)


def _source_digest(array: Any, rows: Rows | None) -> str:
    return digest.of_array(array) + ("" if rows is None else digest.of_array(rows))


def _can_stay(array: Any, home: torch.device) -> bool:
    """Whether it is read where it lies."""
    if isinstance(array, Tensor):
        usable = array.device.type == home.type and home.index in (None, array.device.index)
    else:
        usable = home.type == "cpu" and array.flags.c_contiguous and array.flags.writeable
    return usable and array.nbytes > COPIED_BYTES


def _column(array: Any, rows: Rows | None, home: torch.device, before: _Column | None) -> _Column:
    dtype = _dtype_of(array)
    if _can_stay(array, home):
        return _Column(_as_tensor(array), dtype, None if rows is None else torch.from_numpy(rows).to(home))
    source_digest = _source_digest(array, rows)
    if before is not None and (before.source_digest, before.dtype) == (source_digest, dtype):
        return replace(before, tensor=before.tensor.to(home))
    tensor = _as_tensor(array if rows is None else array[rows])
    return _Column(tensor.to(home, dtype, copy=True), dtype, None, source_digest)


class Columns:
    """A nest of arrays with a row for each sample, or of which some `rows` are the samples.

    On a CUDA `device` they move there if they fit with ease. `decode` turns some rows into a batch; with it they stay
    on the CPU, where a set would have computed them. Copies that were made `before` serve again if they are current.
    """

    def __init__(
        self,
        arrays: Any,
        rows: Rows | None = None,
        device: torch.device = seeding.CPU,
        decode: Callable[[Any], Any] | None = None,
        before: "Columns | None" = None,
    ) -> None:
        self._arrays, self._rows, self._decode = arrays, rows, decode
        leaves = nests.leaves(arrays)
        self.size = len(leaves[0] if rows is None else rows)
        self.sample_size = max(1, sum(int(np.prod(leaf.shape[1:])) for leaf in leaves))
        self.home: torch.device = leaves[0].device if isinstance(leaves[0], Tensor) else seeding.CPU
        if device.type == "cuda" and decode is None:
            needed = sum(leaf.nbytes for leaf in leaves) * self.size / max(1, len(leaves[0]))
            is_there = before is not None and before.home == device
            self.home = device if is_there or needed < torch.cuda.mem_get_info(device)[0] / 4 else self.home
        earlier = dict(enumerate(before._columns if before else ()))
        self._columns: list[_Column] = [_column(leaf, rows, self.home, earlier.get(i)) for i, leaf in enumerate(leaves)]
        self._block: tuple[Tensor, Any] | None = None  # the rows that were last read ahead, and their values then

    def __getitem__(self, rows: Tensor) -> Any:
        block = self._nested([column[rows] for column in self._columns])
        return block if self._decode is None else self._decode(block)

    def read_ahead(self, rows: Tensor, for_editing: bool) -> Any:
        """The rows of several steps. They are remembered if they come from the user's own memory."""
        if all(column.source_digest for column in self._columns):
            return self[rows]
        if self._block is None or not torch.equal(self._block[0], rows):
            self._block = rows, self[rows]
        return nests.map_tensors(Tensor.clone, self._block[1]) if for_editing else self._block[1]

    def _nested(self, tensors: list[Tensor]) -> Any:
        following = iter(tensors)
        return nests.map_instances(_ARRAYS, lambda _: next(following), self._arrays)

    def whole(self) -> Any:
        """All rows. Tensors that have stayed on their device are the user's own, so an edit to them counts."""
        tensors = []
        for array, column in zip(nests.leaves(self._arrays), self._columns, strict=True):
            if self._rows is None and isinstance(array, Tensor) and array.device == column.tensor.device:
                tensors.append(array)
            else:
                tensors.append((column.tensor if column.rows is None else column.tensor[column.rows]).to(column.dtype))
        return self._nested(tensors)

    def outdated(self, now: "Columns") -> dict[str, Any]:
        """What it has copied or read ahead, as far as the arrays have been edited since."""
        pairs, found = enumerate(zip(self._columns, now._columns, strict=False)), dict[str, Any]()
        if copies := {i: own.tensor for i, (own, new) in pairs if own.source_digest not in ("", new.source_digest)}:
            found["copies"] = copies
        if self._block is not None and digest.of(self._block[1]) != digest.of(self[self._block[0]]):
            found["block"] = self._block
        return found

    def put_back(self, outdated: Mapping[str, Any]) -> None:
        """Read these in place of the arrays' present contents."""
        for i, tensor in outdated.get("copies", {}).items():
            self._columns[i] = _Column(tensor.to(self.home), tensor.dtype, None, "outdated")
            self.size = len(tensor)
        self._block = nests.map_tensors(lambda tensor: tensor.to(self.home, copy=True), outdated.get("block"))


class ColumnRows(Dataset[Any]):
    """Columns, read by sample. Samples are copies, since a transform may work in place."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return self.columns.size

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[int]) -> list[Any]:
        return list(nests.unbind(self.columns[torch.tensor(rows, device=self.columns.home)]))
