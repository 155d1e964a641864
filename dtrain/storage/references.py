"""References in a checkpoint's files to tensors that are stored elsewhere.

A shared tensor is stored once for all checkpoints, and a sharded one in a folder that every rank writes to.
"""

import mmap
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster import shards
from dtrain.remote.working_copy import fetch
from dtrain.state import digest
from dtrain.storage import serialization
from dtrain.storage.tree import FROZEN, frozen_name

MIN_SHARED_BYTES = 1 << 14  # a smaller tensor is not worth a file of its own; in bytes
# A reference is a dict with one of these keys.
_SHARED_KEY = "__frozen__"
_SHARDS_KEY = "__shards__"


def reference_memo(shared: Iterable[tuple[Tensor, str]]) -> dict[Any, Any]:
    """The `copies` for `snapshot` that replace each (tensor, digest) with a reference, so that it is not copied."""
    return {serialization.tensor_key(tensor): (shared_reference(name), tensor) for tensor, name in shared}


def shared_reference(name: str) -> dict[str, str]:
    """A reference to the tensor that is stored once, under the digest `name`."""
    return {_SHARED_KEY: name}


def shard_reference(folder: str, key: str) -> dict[str, Any]:
    """A reference to the sharded tensor `key` in `folder`, which is relative to the checkpoint's folder."""
    return {_SHARDS_KEY: (folder, key)}


def map_values(function: Callable[[Any], Any], state: Any) -> Any:
    """Apply a function to each value in nested dicts. A reference counts as a value."""
    if not isinstance(state, dict) or _SHARED_KEY in state or _SHARDS_KEY in state:
        return function(state)
    return {key: map_values(function, value) for key, value in state.items()}


class Reader:
    """Reads the files of one checkpoint, and resolves references. Raises ValueError, with the cause, for damage.

    A `lazy` reader leaves the tensors on the disk until `sharded_like` takes the rows that it needs.
    """

    def __init__(self, folder: Path, lazy: bool = False, verify: bool = True) -> None:
        self._folder = folder
        self._lazy = lazy
        self._verify = verify
        # Cached, so that each file is read once and tied tensors stay tied.
        self._shared_tensor = cache(self._read_file)
        self._shard_folder = cache(self._open_shard_folder)
        self._sharded_tensor = cache(self._read_sharded)

    def read(self, name: str) -> Any:
        return map_values(self._resolve, self._read_file(self._folder / name))

    def _resolve(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if _SHARED_KEY in value:
            return self._shared_tensor(self._folder.parent / FROZEN / frozen_name(value[_SHARED_KEY]))
        return self._sharded_tensor(*value[_SHARDS_KEY])

    def _read_file(self, path: Path) -> Any:
        fetch(path)
        return serialization.read(path, mmap=self._lazy, verify=self._verify)

    def _open_shard_folder(self, name: str) -> Any:
        from dtrain.storage.sharded import ShardFolder

        folder = ShardFolder(self._folder / name)
        if self._verify:
            folder.verify()
        return folder

    def _read_sharded(self, folder: str, key: str) -> Any:
        from dtrain.storage.sharded import LazyTensor

        stored = LazyTensor(self._shard_folder(folder), key)
        return stored if self._lazy else stored.read()


def _is_lazy_tensor(value: Any) -> bool:
    """Whether a value is a sharded tensor that a lazy reader has left on the disk."""
    return hasattr(value, "read")


def bitwise_equal(first: Any, second: Any) -> bool:
    """Whether two lazily read states are equal to the bit. One sharded tensor is in memory at a time."""

    def digest_of(value: Any) -> Any:
        return digest.of_object(value.read() if _is_lazy_tensor(value) else value)

    return bool(map_values(digest_of, first) == map_values(digest_of, second))


def write_consolidated(state: Any, path: Path) -> None:
    """Write a lazily read state as one file without references.

    One sharded tensor is in memory at a time. The others wait in a temporary spool file, which is memory-mapped.
    """
    offsets: dict[Any, int] = {}

    def append_to_spool(value: Any) -> None:
        if _is_lazy_tensor(value) and value not in offsets:
            offsets[value] = spool.tell()
            spool.write(value.read().view(-1).view(torch.uint8).numpy().data)

    with TemporaryFile(dir=path.parent) as spool:
        spool.write(bytes(mmap.PAGESIZE))  # an empty file cannot be mapped
        map_values(append_to_spool, state)
        spool.flush()
        pages = mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_COPY)
    mapped = {
        lazy: torch.frombuffer(pages, dtype=lazy.dtype, count=lazy.shape.numel(), offset=offset).view(lazy.shape)
        for lazy, offset in offsets.items()
    }
    consolidated = map_values(lambda value: mapped[value] if _is_lazy_tensor(value) else value, state)
    serialization.write(consolidated, path, after_each_chunk=lambda: pages.madvise(mmap.MADV_DONTNEED))


def sharded_like(saved: Any, live: Any, overwrite: bool = True) -> Any:
    """Return a saved value in the form of `live`: if that is sharded, with only this rank's rows.

    With `overwrite`, those go into the memory of `live`. A saved tensor on `meta` stands for `live` as it is.
    """
    if getattr(saved, "is_meta", False):
        return live
    if not _needs_sharding(saved, live):
        return saved.read() if _is_lazy_tensor(saved) else saved
    target = live.detach() if overwrite else torch.empty_like(live.detach(), dtype=saved.dtype)
    if _is_lazy_tensor(saved):
        saved.read(target)
    else:
        shards.local(target).detach().copy_(shards.local_rows(saved, live))
    return target


def _needs_sharding(saved: Any, live: Any) -> bool:
    """Whether `live` is sharded, and `saved` is an unsharded tensor of the same shape."""
    return not shards.is_sharded(saved) and shards.is_sharded(live) and getattr(saved, "shape", None) == live.shape
