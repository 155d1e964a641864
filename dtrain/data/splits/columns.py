"""Columns: the arrays of a split as one epoch reads them. The user may edit their own at any time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from dtrain.cluster.devices import free_bytes
from dtrain.data.datasets import unwrap_subsets
from dtrain.data.order import Indices
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils import nests, seeding

MAX_COPIED_BYTES = 1 << 24  # an array up to this size is always copied, so that an edit waits for the next epoch
_MAX_GPU_FRACTION = 0.1  # of a GPU's free memory, that the arrays may take
_ARRAY_TYPES: Any = Tensor, np.ndarray


def is_array(value: Any) -> bool:
    """Whether a value is a tensor, a numpy array, or a table or series that can be turned into one."""
    return isinstance(value, Tensor | np.ndarray) or hasattr(value, "to_numpy")


def extract_arrays(source: Any) -> tuple[Any, Indices | None]:
    """Return a source's nest of tensors and numpy arrays, and the indices that are in use, or None for all.

    The nest is None for a source that has to be read sample by sample.
    """
    inner, indices = unwrap_subsets(source)
    if type(inner) is TensorDataset:
        return _as_arrays(tuple(inner.tensors)), indices
    return _as_arrays(source), None


def _as_arrays(source: Any) -> Any:
    if isinstance(source, Tensor):
        return source.detach()
    if is_array(source):
        array = np.asarray(source)
        if array.dtype.kind not in "biufc":
            raise ConfigError(f"An array of type {array.dtype} cannot be a tensor; turn its values into numbers first.")
        return array
    if isinstance(source, Mapping) and source and all(map(_is_column, source.values())):
        return {key: _as_arrays(value) for key, value in source.items()}
    if _is_sequence_of_columns(source):
        return tuple(_as_arrays(item if _is_column(item) else _stack_column(item)) for item in source)
    return None


def _is_column(value: Any) -> bool:
    return is_array(value) or (isinstance(value, Mapping) and all(map(is_array, value.values())))


def _is_sequence_of_columns(source: Any) -> bool:
    """Whether a source is a tuple of columns, or an [inputs, targets] pair. Any other list holds samples."""
    if isinstance(source, tuple):
        return bool(source) and (_is_column(source[0]) or isinstance(source[0], list))
    return isinstance(source, list) and len(source) == 2 and _is_column(source[0])


def _stack_column(values: Any) -> Any:
    try:
        return torch.stack(values) if len(values) and isinstance(values[0], Tensor) else np.asarray(values)
    except (RuntimeError, ValueError):
        raise ConfigError(
            "The samples of a column differ in shape. Give a list of samples, and a collate function."
        ) from None


@dataclass(frozen=True)
class _Column:
    """One array of a split: either a copy, or the user's own memory."""

    tensor: Tensor
    dtype: torch.dtype  # of a batch
    indices: Tensor | None = None  # the rows of the tensor that are in use
    source_digest: str = ""  # of what it is a copy of; it is empty if this is the user's own memory

    def __getitem__(self, indices: Tensor) -> Tensor:
        block = self.tensor.index_select(0, indices if self.indices is None else self.indices[indices])
        return block if block.dtype == self.dtype else block.to(self.dtype)


def _make_column(array: Any, indices: Indices | None, device: torch.device, previous: _Column | None) -> _Column:
    dtype = _batch_dtype(array)
    if _is_read_in_place(array, device):
        return _Column(_as_tensor(array), dtype, None if indices is None else torch.from_numpy(indices).to(device))
    source_digest = digest.of_array(array)
    if indices is not None:
        source_digest += digest.of_array(indices)
    if previous is not None and (previous.source_digest, previous.dtype) == (source_digest, dtype):
        return replace(previous, tensor=previous.tensor.to(device))
    tensor = _as_tensor(array if indices is None else array[indices])
    return _Column(tensor.to(device, dtype, copy=True), dtype, None, source_digest)


def _batch_dtype(array: Any) -> torch.dtype:
    """Return the dtype of an array's batches. numpy's float64 becomes torch's default dtype."""
    if isinstance(array, Tensor):
        return array.dtype
    return torch.get_default_dtype() if array.dtype == np.float64 else torch.from_numpy(np.empty(0, array.dtype)).dtype


def _as_tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _is_read_in_place(array: Any, device: torch.device) -> bool:
    """Whether an array is too large to copy, and can be read on the device as it is."""
    if isinstance(array, Tensor):
        is_usable = array.device.type == device.type and device.index in (None, array.device.index)
    else:
        is_usable = device.type == "cpu" and array.flags.c_contiguous and array.flags.writeable
    return is_usable and array.nbytes > MAX_COPIED_BYTES


class Columns:
    """A nest of arrays with a row for each sample. Indexing it with a tensor of indices gives a batch.

    Args:
        arrays: The nest.
        indices: The rows that are the samples, or None for all.
        device: Where the arrays move to, if that is an accelerator and they fit there with ease.
        decode: Turns rows into a batch. With it the arrays stay on the CPU, where a dataset would have computed it.
        previous: The columns of an earlier epoch, whose copies are used again if they are current.
    """

    def __init__(
        self,
        arrays: Any,
        indices: Indices | None = None,
        device: torch.device = seeding.CPU,
        decode: Callable[[Any], Any] | None = None,
        previous: "Columns | None" = None,
    ) -> None:
        self._arrays = arrays
        self._indices = indices
        self._decode = decode
        leaves = nests.leaves(arrays)
        self.size = len(leaves[0] if indices is None else indices)
        self.sample_elements = max(1, sum(int(np.prod(leaf.shape[1:])) for leaf in leaves))

        self.device: torch.device = leaves[0].device if isinstance(leaves[0], Tensor) else seeding.CPU
        if device.type != "cpu" and decode is None:
            needed_bytes = sum(leaf.nbytes for leaf in leaves) * self.size / max(1, len(leaves[0]))
            is_there_already = previous is not None and previous.device == device
            if is_there_already or needed_bytes < free_bytes(device) * _MAX_GPU_FRACTION:
                self.device = device

        reusable = dict(enumerate(previous.columns)) if previous else {}
        self.columns: list[_Column] = [
            _make_column(leaf, indices, self.device, reusable.get(number)) for number, leaf in enumerate(leaves)
        ]
        self._last_block: tuple[Tensor, Any] | None = None  # the last indices of `read_block`, and their values then

    def __getitem__(self, indices: Tensor) -> Any:
        block = self._nest_like_arrays([column[indices] for column in self.columns])
        return block if self._decode is None else self._decode(block)

    def read_block(self, indices: Tensor, for_editing: bool) -> Any:
        """Return the samples of several steps. If they come from the user's own memory, they are kept for a resume."""
        if all(column.source_digest for column in self.columns):
            return self[indices]
        if self._last_block is None or not torch.equal(self._last_block[0], indices):
            self._last_block = indices, self[indices]
        _, block = self._last_block
        return nests.map_tensors(Tensor.clone, block) if for_editing else block

    def all_samples(self) -> Any:
        """Return all samples. Tensors that stayed on their device are the user's own, so an edit to them counts."""
        tensors = []
        for array, column in zip(nests.leaves(self._arrays), self.columns, strict=True):
            if self._indices is None and isinstance(array, Tensor) and array.device == column.tensor.device:
                tensors.append(array)
            else:
                in_use = column.tensor if column.indices is None else column.tensor[column.indices]
                tensors.append(in_use.to(column.dtype))
        return self._nest_like_arrays(tensors)

    def _nest_like_arrays(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        return nests.map_instances(_ARRAY_TYPES, lambda _: next(remaining), self._arrays)

    def stale_contents(self, current: "Columns") -> dict[str, Any]:
        """Return the copies and the last block, as far as the user has edited the arrays since they were taken."""
        stale: dict[str, Any] = {}
        copies = {
            number: old.tensor
            for number, (old, new) in enumerate(zip(self.columns, current.columns, strict=False))
            if old.source_digest and old.source_digest != new.source_digest
        }
        if copies:
            stale["copies"] = copies
        if self._last_block is not None:
            indices, block = self._last_block
            if digest.of_object(block) != digest.of_object(self[indices]):
                stale["block"] = self._last_block
        return stale

    def restore_stale_contents(self, stale: Mapping[str, Any]) -> None:
        """Read the result of `stale_contents` in place of the arrays' current contents."""
        for number, tensor in stale.get("copies", {}).items():
            self.columns[number] = _Column(tensor.to(self.device), tensor.dtype, source_digest="outdated")
            self.size = len(tensor)
        self._last_block = nests.map_tensors(lambda tensor: tensor.to(self.device, copy=True), stale.get("block"))


class ColumnsDataset(Dataset[Any]):
    """Columns as a map-style Dataset. Its samples are copies, since a transform may work in place."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return self.columns.size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return list(nests.unbind(self.columns[torch.tensor(indices, device=self.columns.device)]))
