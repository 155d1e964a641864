"""Copies of arrays: taking them, comparing an array with one, and writing one back."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtrain.state import arrays, digest
from dtrain.state.arrays import Array, ArraySpec
from dtrain.state.blocks import Block, BlockStore


class ContentNotStored(Exception):
    """An array cannot be restored, because its earlier content was not stored."""


class ArrayCopy(NamedTuple):
    """An array with the spec and the content that it had at one time.

    A small array's content is its bytes in C order, and a large one's is blocks. A weight's is None, since weights are
    saved separately.
    """

    array: Array
    spec: ArraySpec
    content: bytes | list[Block] | None

    def write_back(self) -> None:
        """Restore the array in place. Raises ContentNotStored."""
        array, spec, content = self
        _restore_spec(array, spec, restore_requires_grad=content is not None)
        if isinstance(content, bytes):
            arrays.write(array, spec._replace(order=tuple(range(len(spec.shape))), stored_shape=spec.shape), content)
        elif content is not None:
            _write_blocks(array, spec, content)


def _restore_spec(array: Array, spec: ArraySpec, restore_requires_grad: bool) -> None:
    """Give the array the spec's shape and dtype again, in place."""
    if isinstance(array, Tensor):
        if (array.shape, array.dtype) != (spec.shape, spec.dtype):
            array.data = arrays.empty(spec, array.device)
        if restore_requires_grad and array.is_leaf and array.requires_grad != spec.requires_grad:
            array.requires_grad = spec.requires_grad
    elif (array.shape, array.dtype) != (spec.shape, spec.dtype):
        if array.dtype != spec.dtype or not (array.flags.owndata or array.size == np.prod(spec.shape)):
            raise ContentNotStored
        array.resize(spec.shape, refcheck=False)


def _write_blocks(array: Array, spec: ArraySpec, blocks: list[Block]) -> None:
    """Overwrite only those blocks of the array that differ from `blocks`."""
    live = arrays.bytes_of(array, spec)
    stale = [i for i, name in enumerate(digest.of_blocks(live)) if name != blocks[i].digest]
    if not all(blocks[i].is_stored for i in stale):
        raise ContentNotStored
    if not stale:
        return
    in_place = isinstance(array, np.ndarray) and live.flags.writeable and np.may_share_memory(live, array)
    content = live if in_place else np.array(arrays.to_host(live))
    for i in stale:
        content[i * digest.BLOCK_BYTES : (i + 1) * digest.BLOCK_BYTES] = np.frombuffer(blocks[i].read(), np.uint8)
    if not in_place:
        arrays.write(array, spec, content)


class Pack:
    """A copy of one large array, or of several small arrays with the same `group_key`, which are read together."""

    def __init__(self, members: Sequence[Array], store: BlockStore, initial: bool = False) -> None:
        self.members = members
        self._specs = _specs(members)
        self._metadata = _metadata(members)
        self._shapes = set(self._metadata[0])
        self._is_large = members[0].nbytes > digest.SMALL_ARRAY_BYTES
        if self._is_large:
            self._blocks = store.add_in_blocks(arrays.bytes_of(members[0], self._specs[0]), initial)
        else:
            self._blocks = [store.add(arrays.joined_bytes(members, self._shapes), initial)]

    def copies(self) -> Iterator[ArrayCopy]:
        if self._is_large or not self._blocks[0].is_stored:
            yield from (
                ArrayCopy(array, spec, self._blocks) for array, spec in zip(self.members, self._specs, strict=True)
            )
            return
        joined = self._blocks[0].read()
        start = 0
        for array, spec in zip(self.members, self._specs, strict=True):
            end = start + spec.expanded_nbytes
            yield ArrayCopy(array, spec, joined[start:end])
            start = end

    def changed(self) -> list[ArrayCopy]:
        """Return the copies of the arrays that have changed since the pack was made."""
        if self._is_large:
            return [] if self._is_large_array_unchanged() else list(self.copies())
        if _metadata(self.members) == self._metadata:
            joined = arrays.joined_bytes(self.members, self._shapes)
            if digest.of_bytes(joined) == self._blocks[0].digest:
                return []
        return [
            copy
            for copy in self.copies()
            if arrays.spec_of(copy.array) != copy.spec or arrays.joined_bytes([copy.array]) != copy.content
        ]

    def _is_large_array_unchanged(self) -> bool:
        array = self.members[0]
        spec = self._specs[0]
        if arrays.spec_of(array) != spec:
            return False
        return digest.of_blocks(arrays.bytes_of(array, spec)) == [block.digest for block in self._blocks]


def split_into_packs(group: Sequence[Array]) -> Iterator[list[Array]]:
    """Split arrays with the same `group_key` into the members of each Pack: a large one alone, small ones together."""
    pack: list[Array] = []
    size = 0
    for array, nbytes in zip(group, map(attrgetter("nbytes"), group), strict=True):
        if nbytes > digest.SMALL_ARRAY_BYTES:
            yield [array]
            continue
        pack.append(array)
        size += nbytes
        if size >= digest.BLOCK_BYTES:
            yield pack
            pack = []
            size = 0
    if pack:
        yield pack


def _metadata(group: Sequence[Array]) -> list[Any]:
    """Return each array's shape, and the attributes that all of them share. That is quicker to get than their specs."""
    common = ("dtype",) if isinstance(group[0], np.ndarray) else ("dtype", "is_cpu", "requires_grad")
    return [list(map(attrgetter("shape"), group)), *(set(map(attrgetter(name), group)) for name in common)]


def _specs(group: Sequence[Array]) -> list[ArraySpec]:
    """Return each array's spec. Many small arrays share a few specs, so each distinct one is computed once."""
    layouts: Any
    if isinstance(group[0], np.ndarray):
        layouts = map(attrgetter("shape", "strides", "dtype"), group)
    else:
        details = map(attrgetter("shape", "dtype", "device", "requires_grad"), group)
        layouts = zip(details, map(torch.Tensor.stride, group), strict=True)
    by_layout: dict[Any, ArraySpec] = {}
    return [
        by_layout.get(layout) or by_layout.setdefault(layout, arrays.spec_of(array))
        for layout, array in zip(layouts, group, strict=True)
    ]
