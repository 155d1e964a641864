"""Copies of arrays: taking them, comparing an array with one, and writing one back."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtrain.state import arrays, digest
from dtrain.state.arrays import Array, Form
from dtrain.state.blocks import Block, BlockStore


class NotKept(Exception):
    """An array is to go back to content of which there is no copy."""


class Copy(NamedTuple):
    """What an array was. A small one's content is its bytes in C order. A weight has none: it is saved as a weight."""

    array: Array
    form: Form
    content: bytes | list[Block] | None

    def write_back(self) -> None:
        """In place. Raises NotKept."""
        array, form, content = self
        _give_form(array, form, with_gradient=content is not None)
        if isinstance(content, bytes):
            arrays.write(array, form._replace(order=tuple(range(len(form.shape))), stored=form.shape), content)
        elif content is not None:
            _write_blocks(array, form, content)


def _give_form(array: Array, form: Form, with_gradient: bool) -> None:
    if isinstance(array, Tensor):
        if (array.shape, array.dtype) != (form.shape, form.dtype):
            array.data = arrays.empty(form, array.device)
        if with_gradient and array.is_leaf and array.requires_grad != form.requires_grad:
            array.requires_grad = form.requires_grad
    elif (array.shape, array.dtype) != (form.shape, form.dtype):
        if array.dtype != form.dtype or not (array.flags.owndata or array.size == np.prod(form.shape)):
            raise NotKept
        array.resize(form.shape, refcheck=False)


def _write_blocks(array: Array, form: Form, blocks: list[Block]) -> None:
    live = arrays.bytes_of(array, form)
    stale = [i for i, name in enumerate(digest.of_blocks(live)) if name != blocks[i].digest]
    if not all(blocks[i].is_kept for i in stale):
        raise NotKept
    if not stale:
        return
    in_place = isinstance(array, np.ndarray) and live.flags.writeable and np.may_share_memory(live, array)
    content = live if in_place else np.array(arrays.on_host(live))
    for i in stale:
        content[i * digest.BLOCK : (i + 1) * digest.BLOCK] = np.frombuffer(blocks[i].read(), np.uint8)
    if not in_place:
        arrays.write(array, form, content)


class Pack:
    """A copy of one large array, or of several small ones that are alike, which are read together."""

    def __init__(self, members: Sequence[Array], store: BlockStore, first: bool = False) -> None:
        self.members, self._forms = members, _forms(members)
        self._looks = _looks(members)
        self._shapes = set(self._looks[0])
        self._is_large = members[0].nbytes > digest.SMALL
        if self._is_large:
            self._blocks = store.keep_in_blocks(arrays.bytes_of(members[0], self._forms[0]), first)
        else:
            self._blocks = [store.keep(arrays.joined_bytes(members, self._shapes), first)]

    def copies(self) -> Iterator[Copy]:
        if self._is_large or not self._blocks[0].is_kept:
            yield from (Copy(array, form, self._blocks) for array, form in zip(self.members, self._forms, strict=True))
            return
        joined, start = self._blocks[0].read(), 0
        for array, form in zip(self.members, self._forms, strict=True):
            yield Copy(array, form, joined[start : (start := start + form.full_bytes)])

    def changed(self) -> list[Copy]:
        """The copies of those that are no longer as they were."""
        if self._is_large:
            array, form = self.members[0], self._forms[0]
            names = arrays.form_of(array) == form and digest.of_blocks(arrays.bytes_of(array, form))
            return [] if names == [block.digest for block in self._blocks] else list(self.copies())
        joined = arrays.joined_bytes(self.members, self._shapes) if _looks(self.members) == self._looks else None
        if joined is not None and digest.of_bytes(joined) == self._blocks[0].digest:
            return []
        return [
            copy
            for copy in self.copies()
            if arrays.form_of(copy.array) != copy.form or arrays.joined_bytes([copy.array]) != copy.content
        ]


def packed(alike: Sequence[Array]) -> Iterator[list[Array]]:
    """Arrays that are equal by `arrays.sort_key`, in the lots that make a Pack each."""
    lot, size = list[Array](), 0
    for array, nbytes in zip(alike, map(attrgetter("nbytes"), alike), strict=True):
        if nbytes > digest.SMALL:
            yield [array]
            continue
        lot.append(array)
        if (size := size + nbytes) >= digest.BLOCK:
            yield lot
            lot, size = [], 0
    if lot:
        yield lot


def _looks(alike: Sequence[Array]) -> list[Any]:
    """Each one's shape, and what they all have in common. It is quicker to get than their forms."""
    common = ("dtype",) if isinstance(alike[0], np.ndarray) else ("dtype", "is_cpu", "requires_grad")
    return [list(map(attrgetter("shape"), alike)), *(set(map(attrgetter(name), alike)) for name in common)]


def _forms(alike: Sequence[Array]) -> list[Form]:
    """Many small arrays have few forms between them, and each is worked out once."""
    looks: Any
    if isinstance(alike[0], np.ndarray):
        looks = map(attrgetter("shape", "strides", "dtype"), alike)
    else:
        details = map(attrgetter("shape", "dtype", "device", "requires_grad"), alike)
        looks = zip(details, map(torch.Tensor.stride, alike), strict=True)
    known: dict[Any, Form] = {}
    return [
        known.get(look) or known.setdefault(look, arrays.form_of(array))
        for look, array in zip(looks, alike, strict=True)
    ]
