"""The one exact digest, which decides whether something is unchanged. Every byte counts.

On the host it is XXH3 of 128 bits. What lives on an accelerator is hashed there, so its digests are other ones.
"""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from dtrain.state import arrays
from dtrain.state.kinds import PLAIN_VALUES, Kind, described, kind_of
from dtrain.state.walker import Graph, Group, Rules, Table
from dtrain.utils import private

BLOCK = 1 << 21  # bytes that have one digest, and that are stored again if any of them changes
SMALL = 1 << 18  # bytes up to which arrays are joined, and hashed together
_THREADED = 32  # blocks from which on a second thread pays
_SLAB = 16  # blocks that a device works on at once
_LANES = 4


class CannotTell(Exception):
    """Something holds what cannot be seen. The message names it."""


def of_bytes(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def of_blocks(content: arrays.Bytes) -> list[str]:
    """A digest for each BLOCK."""
    if isinstance(content, Tensor):
        return on_device(content)
    blocks = [content[start : start + BLOCK] for start in range(0, len(content), BLOCK)]
    if len(blocks) < _THREADED or torch.get_num_threads() == 1:
        return list(map(of_bytes, blocks))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(_unlocked, blocks))


def _unlocked(block: Any) -> str:
    """As `of_bytes`, but other threads run meanwhile."""
    hasher = xxhash.xxh3_128()
    hasher.update(block)
    return hasher.hexdigest()


def on_device(content: Tensor) -> list[str]:
    """Multilinear hashing: each lane sums a block's 32-bit words times random 64-bit keys, modulo 2**64.

    Two blocks that differ agree in a lane with a chance of 2**-33 at most. Only the sums are read back.
    """
    keys, sums = _keys().to(content.device), []
    for slab in content.split(_SLAB * BLOCK):
        padded = slab.new_zeros(-(-len(slab) // BLOCK) * BLOCK)
        padded[: len(slab)] = slab
        words = padded.view(torch.int32).view(-1, BLOCK // 4).long()
        sums.append(torch.stack([(words * lane).sum(1) for lane in keys], 1))
    rows = torch.cat(sums).tolist() if len(content) else []
    return [of_bytes(repr((row, min(BLOCK, len(content) - i * BLOCK))).encode()) for i, row in enumerate(rows)]


@cache
def _keys() -> Tensor:
    """numpy promises that a bit generator's raw stream never changes."""
    return torch.from_numpy(np.random.PCG64(0).random_raw((_LANES, BLOCK // 4)).view(np.int64))


def of_array(array: arrays.Array) -> str:
    """Of its dtype, its shape and its numbers in C order."""
    form = arrays.plain_form(array)
    blocks = of_blocks(arrays.bytes_of(array, form))
    return of_bytes(repr((str(form.dtype), form.shape, blocks)).encode())


def of(value: Any, rules: Rules | None = None, name: str = "it") -> str:
    """Of all that an object holds, the same in every process. Raises CannotTell, which calls the object `name`.

    Functions and classes count by their names. Files, locks and the like do not count.
    """
    graph, hasher = Graph({name: value}, rules), xxhash.xxh3_128()
    for hidden, what in graph.opaque:
        raise CannotTell(f"{graph.name(hidden)} is {what}")
    hasher.update(_pickled(_numbered([value], graph)))
    for group in graph.groups:
        contents = [_table(table, graph) for table in group.tables]
        hasher.update(_pickled([group.cls.__qualname__, _identities(group), contents]))
    return hasher.hexdigest()


def _identities(group: Group) -> list[Any]:
    """What sets a group's objects apart, besides the objects that they hold."""
    if group.has_memory:
        shapes = [str(group.objects[0].dtype), *(tuple(array.shape) for array in group.objects)]
        small = [array for array in group.objects if array.nbytes <= SMALL]
        large = [of_array(array) for array in group.objects if array.nbytes > SMALL]
        return [shapes, small and of_bytes(arrays.joined_bytes(small)), large]
    if kind_of(group.cls) in (Kind.NAMED, Kind.FUNCTION, Kind.METHOD):
        return list(map(_name, group.objects))
    if kind_of(group.cls) is Kind.CONSTANT and group.cls.__module__ not in (private.ABC_MODULE, "typing"):
        return list(map(_of_constant, group.objects))
    if kind_of(group.cls) is Kind.ARRAY:
        return [(tuple(array.shape), str(getattr(array, "filename", ""))) for array in group.objects]
    return []


def _of_constant(constant: Any) -> list[str]:
    """By its pickle, whose large buffers are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = pickle.dumps(constant, 5, buffer_callback=buffers.append)
    except TypeError:
        raise CannotTell(f"{described(constant)} cannot be read") from None
    return [of_bytes(part) for part in (pickled, *(buffer.raw() for buffer in buffers))]


def _name(named: Any) -> str:
    if isinstance(named, ModuleType):  # which may answer to any attribute
        return str(vars(named).get("__name__"))
    if isinstance(named, Enum) or not hasattr(named, "__name__"):
        return str(named) if not isinstance(named, property) else ""
    return str(getattr(named, "__qualname__", named.__name__))


def _table(table: Table, graph: Graph) -> Any:
    if table.facet.name != "member":
        return table.sizes, _numbered(table.items, graph)
    rows = map(table.row, range(len(table.sizes)))
    return [sorted(of(member, graph.rules) if member in graph else repr(member) for member in row) for row in rows]


def _numbered(items: list[Any], graph: Graph) -> list[Any]:
    """With each object's number in its place."""
    if PLAIN_VALUES.issuperset(map(type, items)):
        return items
    numbers = graph.numbers
    return [
        item if type(item) in PLAIN_VALUES else (numbers[id(item)] if id(item) in numbers else str(item),)
        for item in items
    ]


def _pickled(plain: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), 4)
    pickler.fast = True  # or equal texts would differ by whether they are one object
    pickler.dump(plain)
    return file.getvalue()
