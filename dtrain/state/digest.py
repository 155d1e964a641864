"""The exact digest that decides whether something is unchanged. Every byte counts.

On the host it is XXH3 of 128 bits. Data on an accelerator is hashed there, and so gets different digests.
"""

import io
import math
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
from dtrain.state.kinds import PRIMITIVE_TYPES, Kind, describe_kind, kind_of
from dtrain.state.walker import Group, ObjectGraph, Table, WalkRules
from dtrain.utils import private

BLOCK_BYTES = 1 << 21  # bytes that have one digest, and that are stored again if any of them changes
SMALL_ARRAY_BYTES = 1 << 18  # bytes up to which arrays are joined, and hashed together
_MIN_BLOCKS_FOR_THREADS = 32  # with fewer, threads cost more than they save
_BLOCKS_PER_CHUNK = 4  # blocks that a device works on at once
_LANES = 4  # independent sums in a digest that is computed on a device


class DigestError(Exception):
    """An object has no digest, because it holds something that cannot be read. The message names that."""


def of_bytes(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def of_blocks(content: arrays.Bytes) -> list[str]:
    """Return a digest for each `BLOCK_BYTES` of the bytes."""
    if isinstance(content, Tensor):
        return on_device(content)
    blocks = [content[start : start + BLOCK_BYTES] for start in range(0, len(content), BLOCK_BYTES)]
    if len(blocks) < _MIN_BLOCKS_FOR_THREADS or torch.get_num_threads() == 1:
        return list(map(of_bytes, blocks))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(_of_bytes_without_gil, blocks))


def _of_bytes_without_gil(block: Any) -> str:
    """Return the same digest as `of_bytes`, but let other threads run meanwhile."""
    hasher = xxhash.xxh3_128()
    hasher.update(block)
    return hasher.hexdigest()


def on_device(content: Tensor) -> list[str]:
    """Return a digest for each `BLOCK_BYTES`, computed on the tensor's device. Of whole blocks only sums are read.

    This is multilinear hashing: each lane sums a block's 32-bit words times random 64-bit keys, modulo 2**64. Two
    blocks that differ agree in a lane with a chance of 2**-33 at most.
    """
    whole_bytes = len(content) - len(content) % BLOCK_BYTES
    rows = []
    if whole_bytes:
        keys = _lane_keys().to(content.device)
        chunks = content[:whole_bytes].split(_BLOCKS_PER_CHUNK * BLOCK_BYTES)
        rows += torch.cat([_lane_sums(chunk.view(-1, BLOCK_BYTES), keys) for chunk in chunks]).tolist()
    if whole_bytes < len(content):  # on the host, so that a small tensor takes none of the device's memory
        rows += _lane_sums(content[None, whole_bytes:].cpu(), _lane_keys()).tolist()
    return [
        of_bytes(repr((row, min(BLOCK_BYTES, len(content) - i * BLOCK_BYTES))).encode()) for i, row in enumerate(rows)
    ]


def _lane_sums(blocks: Tensor, keys: Tensor) -> Tensor:
    """Return each lane's sum for each row of bytes."""
    count, length = blocks.shape
    aligned = blocks.new_zeros(count, math.ceil(length / 4) * 4)
    aligned[:, :length] = blocks
    words = aligned.view(torch.int32)
    return torch.stack([(words * lane[: words.shape[1]]).sum(1) for lane in keys], 1)


@cache
def _lane_keys() -> Tensor:
    """Return the hash's random keys. They are stable, since numpy never changes a bit generator's raw stream."""
    return torch.from_numpy(np.random.PCG64(0).random_raw((_LANES, BLOCK_BYTES // 4)).view(np.int64))


def of_array(array: arrays.Array) -> str:
    """Return the digest of an array's dtype, shape and elements in C order."""
    spec = arrays.contiguous_spec(array)
    blocks = of_blocks(arrays.bytes_of(array, spec))
    return of_bytes(repr((str(spec.dtype), spec.shape, blocks)).encode())


def of_object(value: Any, rules: WalkRules | None = None, name: str = "it") -> str:
    """Return the digest of everything that an object holds. It is the same in every process.

    Functions and classes count by their names. Files, locks and the like do not count. Raises DigestError, whose
    message calls the object `name`.
    """
    graph = ObjectGraph({name: value}, rules)
    if graph.opaque:
        unreadable, what = graph.opaque[0]
        raise DigestError(f"{graph.name(unreadable)} is {what}")
    hasher = xxhash.xxh3_128()
    hasher.update(_pickle_by_value(_replace_objects_by_numbers([value], graph)))
    for group in graph.groups:
        contents = [_table_contents(table, graph) for table in group.tables]
        hasher.update(_pickle_by_value([group.cls.__qualname__, _identities(group), contents]))
    return hasher.hexdigest()


def _identities(group: Group) -> list[Any]:
    """Return what distinguishes a group's objects, apart from the objects that they hold."""
    if group.has_bytes:
        shapes = [str(group.objects[0].dtype), *(tuple(array.shape) for array in group.objects)]
        small = [array for array in group.objects if array.nbytes <= SMALL_ARRAY_BYTES]
        large = [of_array(array) for array in group.objects if array.nbytes > SMALL_ARRAY_BYTES]
        small_digest = of_bytes(arrays.joined_bytes(small)) if small else small
        return [shapes, small_digest, large]
    if kind_of(group.cls) in (Kind.NAMED, Kind.FUNCTION, Kind.METHOD):
        return list(map(_qualified_name, group.objects))
    if kind_of(group.cls) is Kind.CONSTANT and group.cls.__module__ not in (private.ABC_MODULE, "typing"):
        return list(map(_of_constant, group.objects))
    if kind_of(group.cls) is Kind.ARRAY:
        return [(tuple(array.shape), str(getattr(array, "filename", ""))) for array in group.objects]
    return []


def _of_constant(constant: Any) -> list[str]:
    """Return the digests of an object's pickle and of its large buffers, which are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = pickle.dumps(constant, 5, buffer_callback=buffers.append)
    except TypeError:
        raise DigestError(f"{describe_kind(constant)} cannot be read") from None
    return [of_bytes(part) for part in (pickled, *(buffer.raw() for buffer in buffers))]


def _qualified_name(named: Any) -> str:
    if isinstance(named, ModuleType):  # which may answer to any attribute
        return str(vars(named).get("__name__"))
    if isinstance(named, Enum) or not hasattr(named, "__name__"):
        return str(named) if not isinstance(named, property) else ""
    return str(getattr(named, "__qualname__", named.__name__))


def _table_contents(table: Table, graph: ObjectGraph) -> Any:
    """Return a table's contents in a form that can be pickled. A set's members are sorted, since they have no order."""
    if table.facet.name != "member":
        return table.sizes, _replace_objects_by_numbers(table.items, graph)
    rows = map(table.row, range(len(table.sizes)))
    return [
        sorted(of_object(member, graph.rules) if member in graph else repr(member) for member in row) for row in rows
    ]


def _replace_objects_by_numbers(items: list[Any], graph: ObjectGraph) -> list[Any]:
    """Replace each object by `(its number in the graph,)`. Primitives stay, and other values become `(text,)`."""
    if PRIMITIVE_TYPES.issuperset(map(type, items)):
        return items
    numbers = graph.numbers
    replaced = []
    for item in items:
        if type(item) in PRIMITIVE_TYPES:
            replaced.append(item)
        elif id(item) in numbers:
            replaced.append((numbers[id(item)],))
        else:
            replaced.append((str(item),))
    return replaced


def _pickle_by_value(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.fast = True  # no memo, or the result would depend on whether equal strings are one object
    pickler.dump(value)
    return file.getvalue()
