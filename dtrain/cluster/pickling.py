"""Pickling that leaves the tensors' memory out, so that it can be sent from where it lies to where it will stay."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain.utils import private

Devices = Mapping[torch.device, torch.device]


class _View(NamedTuple):
    """What stands for a tensor in the pickle: its number, its storage's, and its place in that."""

    number: int
    storage: int
    device: torch.device
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Pickler(pickle.Pickler):
    """Pickles a `_View` in place of each plain tensor, and collects the `storages`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.storages: list[Tensor] = []
        self._storage_numbers: dict[int, int] = {}  # by the storage's id
        self._views: dict[int, tuple[_View, Tensor]] = {}  # by id, with the tensor, which keeps that id in use

    def persistent_id(self, obj: Any) -> _View | None:
        if not _is_plain_tensor(obj):
            return None
        if id(obj) not in self._views:
            self._views[id(obj)] = self._describe(obj), obj
        return self._views[id(obj)][0]

    def _describe(self, tensor: Tensor) -> _View:
        storage = self._storage_numbers.setdefault(private.storage_id(tensor), len(self.storages))
        if storage == len(self.storages):
            self.storages.append(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).cpu())
        place = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return _View(len(self._views), storage, tensor.device, tensor.dtype, *place)


def dumps(value: Any, pickler_class: type[Pickler] = Pickler) -> tuple[bytes, list[Tensor]]:
    """Return the pickle, and the storages of its tensors as bytes on the CPU. Those that lie there are not copied."""
    file = io.BytesIO()
    pickler = pickler_class(file)
    pickler.dump(value)
    return file.getvalue(), pickler.storages


def loads(pickled: bytes, storages: Sequence[Tensor], devices: Devices) -> Any:
    """Rebuild a value around the storages. A tensor goes to its device, or to the one that `devices` gives for that."""
    return Unpickler(pickled, storages, devices).load()


class Unpickler(pickle.Unpickler):
    """Reads what `Pickler` has written. `loads` describes the arguments."""

    def __init__(self, pickled: bytes, storages: Sequence[Tensor], devices: Devices) -> None:
        super().__init__(io.BytesIO(pickled))
        self._storages = list(storages)
        self._devices = devices
        self._tensors: dict[int, Tensor] = {}  # by number

    def persistent_load(self, view: _View) -> Tensor:
        if view.number not in self._tensors:
            storage = self._storages[view.storage].to(self._devices.get(view.device, view.device))
            self._storages[view.storage] = storage
            tensor = storage.new_empty(0, dtype=view.dtype)
            self._tensors[view.number] = tensor.set_(storage.untyped_storage(), view.offset, view.shape, view.stride)
        return self._tensors[view.number]


def _is_plain_tensor(value: Any) -> bool:
    """Whether a value is a tensor that a `_View` describes in full. A parameter is pickled as one that is."""
    if type(value) is not Tensor or value.layout is not torch.strided:
        return False
    is_special = value.is_meta or value.is_nested or value.is_quantized or value.is_conj() or value.is_neg()
    return not (is_special or value.requires_grad or vars(value))
