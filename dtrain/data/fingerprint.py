"""Digests of data: exact ones to compare two readings, and fingerprints that hold from one machine to another."""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain import nests, seeding
from dtrain.data import generators

SAMPLES = 16  # that stand for a set which is read sample by sample
SECONDS = 2  # after which reading them is given up
WHOLE = 1 << 26  # numbers up to which a tensor is read in full
PART = 1 << 22  # numbers that stand for a larger one
_CHUNK = 1 << 16
_PROJECTIONS = 3


def digest(value: Any) -> bytes:
    """Equal for equal contents, to the bit."""
    hashed = hashlib.sha256()
    for leaf in _leaves(value):
        if isinstance(leaf, Tensor):
            dense = leaf if leaf.layout is torch.strided else leaf.to_dense()
            hashed.update(dense.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(leaf, np.ndarray) and leaf.dtype == object:
            hashed.update(digest(leaf.tolist()))
        elif hasattr(leaf, "tobytes"):
            hashed.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            hashed.update(repr(leaf).encode())
    return hashed.digest()


def _leaves(nest: Any) -> Iterator[Any]:
    """Also those inside an object that has `to_dict`, as a graph of PyTorch Geometric has."""
    for leaf in nests.leaves(nest):
        yield from _leaves(leaf.to_dict()) if callable(getattr(leaf, "to_dict", None)) else [leaf]


def of_parts(*parts: Any) -> str:
    return digest(parts).hex()[:16]


def of_tensors(nest: Any) -> str:
    return of_parts(*map(_summary, nests.tensors(nest)))


def of_files(listing: Any) -> str:
    """Of (path, label) pairs. The contents are left out, so that a broken file can be replaced."""
    pairs = (listing[row] for row in spread(len(listing), 4096))
    return of_parts([(str(path).rpartition("/")[2], label) for path, label in pairs])


def spread(total: int, count: int = SAMPLES) -> list[int]:
    """Up to `count` rows from the first to the last."""
    return np.linspace(0, total - 1, min(total, count)).astype(int).tolist()


def of_samples(read: Callable[[], Iterable[Any]]) -> str:
    """Of the first samples that `read` gives. It is empty if they vary, take long or cannot be read."""
    readings, deadline = [], monotonic() + SECONDS
    try:
        for seed in range(2):
            with generators.Private(seed), generators.Watch() as drawn:
                samples = []
                for _, sample in zip(range(SAMPLES), read(), strict=False):
                    if monotonic() > deadline:
                        return ""
                    samples.append(sample)
                readings.append((digest(samples), _lasting(samples)))
            if drawn:
                return ""
    except Exception:  # training reports it, if it meets it too
        return ""
    return readings[0][1] if readings[0] == readings[1] else ""


def _lasting(samples: list[Any]) -> str:
    """Pictures are left out, as decoders differ, and so are the folders of paths."""
    exact, floats = list[Any](), list[Tensor]()
    for leaf in _leaves(samples):
        if isinstance(leaf, str):
            exact.append(leaf.rpartition("/")[2])
        elif isinstance(leaf, int):
            exact.append(leaf)
        elif isinstance(leaf, float | Tensor | np.ndarray | np.number) and np.ndim(leaf) < 3:
            tensor = leaf.detach().cpu() if isinstance(leaf, Tensor) else torch.from_numpy(np.array(leaf))
            if tensor.is_floating_point():
                floats.append(tensor.flatten())
            else:
                exact.append(tensor)
    if not exact and not floats:
        return ""
    # Features that were computed from a file can differ in more than their last bit.
    return of_parts(exact, _projected(torch.cat(floats)[:, None], steps=20) if floats else ())


def _summary(tensor: Tensor) -> Any:
    shape = list(tensor.shape)
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_complex() or not tensor.numel():
        return shape
    if tensor.numel() > WHOLE:
        tensor = tensor[:: math.ceil(tensor.numel() / PART)]
    rows = tensor.reshape(len(tensor), -1)
    if rows.is_floating_point():
        return shape, _projected(rows, steps=1000 if rows.element_size() > 2 else 20)
    return shape, zlib.crc32(rows.cpu().contiguous().numpy().data)


def _projected(rows: Tensor, steps: int) -> list[int]:
    """The norm, and a few randomly weighted sums over the norm, rounded to one part in `steps`.

    A hash would change with the last bit of any number, which differs by CPU and by the number of threads. These change
    with a row among a million, and with rounding about once in some thousands of sets.
    """
    down, across = (_weights(count, label) for label, count in enumerate(rows.shape))
    down -= down.mean(0)  # so that an error common to a column, as in its mean, cancels
    sums, squares, height = torch.zeros(_PROJECTIONS, dtype=torch.float64), 0.0, max(1, _CHUNK // rows.shape[1])
    for chunk, weights in zip(rows.split(height), down.split(height), strict=True):
        chunk = chunk.cpu().double()
        if not math.isfinite(square := float(chunk.flatten() @ chunk.flatten())):
            chunk = chunk.nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
            square = float(chunk.square().sum())
        sums += (chunk @ across * weights).sum(0)
        squares += square
    norm = math.sqrt(squares) or 1
    return [round(steps * value) for value in (math.log(norm) / 10, *(sums / norm).tolist())]


def _weights(count: int, label: int) -> Tensor:
    """With a mean of 0 and a variance of 1. numpy promises that a bit generator's raw stream never changes."""
    bits = np.random.PCG64(seeding.derive("fingerprint", label)).random_raw((count, _PROJECTIONS))
    return torch.from_numpy((bits / 2**64 - 0.5) * math.sqrt(12))
