"""The tensors that a checkpoint's files name and do not hold: shared ones, which are stored once, and sharded ones."""

import mmap
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster import shards
from dtrain.state import digest
from dtrain.storage import serialization
from dtrain.storage.tree import FROZEN, frozen_name

LEAST_SHARED = 1 << 14  # bytes; less is not worth a file
_FROZEN, _SHARDS = "__frozen__", "__shards__"


def to_frozen(shared: Iterable[tuple[Tensor, str]]) -> dict[Any, Any]:
    """The `copies` with which a snapshot names these tensors by their digests, and does not copy them."""
    return {serialization.identity(tensor): (to_shared(name), tensor) for tensor, name in shared}


def to_shared(name: str) -> dict[str, str]:
    """Stands for the tensor that is stored once, under this digest."""
    return {_FROZEN: name}


def to_shards(folder: str, key: str) -> dict[str, Any]:
    """`folder` is relative to the checkpoint's."""
    return {_SHARDS: (folder, key)}


def map_values(function: Callable[[Any], Any], state: Any) -> Any:
    """Over dicts within dicts. A reference counts as a value."""
    if not isinstance(state, dict) or _FROZEN in state or _SHARDS in state:
        return function(state)
    return {key: map_values(function, value) for key, value in state.items()}


class Reader:
    """Reads the files of one checkpoint, with what they refer to. Raises ValueError, with the cause, for damage.

    A `lazy` one leaves the tensors on the disk until `sharded_like` takes the rows that it needs.
    """

    def __init__(self, folder: Path, lazy: bool = False, verify: bool = True) -> None:
        self._folder, self._lazy, self._verify = folder, lazy, verify
        self._frozen, self._shards, self._sharded = cache(self._load), cache(self._open), cache(self._from_shards)

    def read(self, name: str) -> Any:
        return map_values(self._filled, self._load(self._folder / name))

    def _filled(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if _FROZEN in value:
            return self._frozen(self._folder.parent / FROZEN / frozen_name(value[_FROZEN]))
        return self._sharded(*value[_SHARDS])

    def _load(self, path: Path) -> Any:
        return serialization.read(path, mmap=self._lazy, verify=self._verify)

    def _open(self, name: str) -> Any:
        from dtrain.storage.sharded import Folder

        folder = Folder(self._folder / name)
        if self._verify:
            folder.verify()
        return folder

    def _from_shards(self, folder: str, key: str) -> Any:
        from dtrain.storage.sharded import StoredTensor

        stored = StoredTensor(self._shards(folder), key)
        return stored if self._lazy else stored.read()


def is_unread(value: Any) -> bool:
    """Whether it is a sharded tensor as a lazy reader leaves it."""
    return hasattr(value, "read")


def same(first: Any, second: Any) -> bool:
    """Whether what two lazy readers gave is equal to the bit. One sharded tensor is in memory at a time."""

    def digest_of(value: Any) -> Any:
        return digest.of(value.read() if is_unread(value) else value)

    return bool(map_values(digest_of, first) == map_values(digest_of, second))


def write_whole(state: Any, path: Path) -> None:
    """What a lazy reader gave, as one plain file. One sharded tensor is in memory at a time, the rest in a spool."""
    offsets: dict[Any, int] = {}

    def spool_away(value: Any) -> None:
        if is_unread(value) and value not in offsets:
            offsets[value] = spool.tell()
            spool.write(value.read().view(-1).view(torch.uint8).numpy().data)

    with TemporaryFile(dir=path.parent) as spool:
        spool.write(bytes(mmap.PAGESIZE))  # an empty file cannot be mapped
        map_values(spool_away, state)
        spool.flush()
        pages = mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_COPY)
    mapped = {
        stored: torch.frombuffer(pages, dtype=stored.dtype, count=stored.shape.numel(), offset=at).view(stored.shape)
        for stored, at in offsets.items()
    }
    whole = map_values(lambda value: mapped[value] if is_unread(value) else value, state)
    serialization.write(whole, path, after_each_part=lambda: pages.madvise(mmap.MADV_DONTNEED))


def sharded_like(saved: Any, live: Any, overwrite: bool = True) -> Any:
    """A saved value, sharded if `live` is, and in that one's memory if it may be overwritten.

    A tensor on `meta` stands for `live` as it is.
    """
    if getattr(saved, "is_meta", False):
        return live
    if shards.is_sharded(saved) or not (shards.is_sharded(live) and getattr(saved, "shape", None) == live.shape):
        return saved.read() if is_unread(saved) else saved
    target = live.detach() if overwrite else torch.empty_like(live.detach(), dtype=saved.dtype)
    saved.read(target) if is_unread(saved) else shards.local(target).detach().copy_(shards.own_rows(saved, live))
    return target
