"""Random bits for each place in an epoch, whichever rank, loader worker or pass comes to read the sample there."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dtrain.utils import seeding

Make = Callable[[np.random.PCG64, int], list[Any]]  # so many seeds, from a bit generator's raw stream

_BLOCK = 1024  # places whose seeds are made at once


def numbers(bits: np.random.PCG64, count: int) -> list[int]:
    return list(bits.random_raw(count).tolist())


class Seeds(NamedTuple):
    """Those of `size` places in a row. A sample that a sampler gives twice is at two places, and so has two."""

    key: int  # of the epoch
    place: int
    size: int

    def part(self, start: int, end: int) -> "Seeds":
        return Seeds(self.key, self.place + start, end - start)

    def each(self, purpose: str, make: Make = numbers) -> list[Any]:
        """One for each place, by default a number of 64 bits. Those for another purpose have nothing in common."""
        seeds: list[Any] = []
        while len(seeds) < self.size:
            block, start = divmod(self.place + len(seeds), _BLOCK)
            seeds += _block(self.key, purpose, block, make)[start : start + self.size - len(seeds)]
        return seeds


@lru_cache(maxsize=64)
def _block(key: int, purpose: str, block: int, make: Make) -> list[Any]:
    """numpy promises that a bit generator's raw stream never changes."""
    return make(np.random.PCG64(seeding.derive(key, purpose, block)), _BLOCK)
