"""A seed for each position in an epoch, whichever rank, loader worker or pass comes to read the sample there."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dtrain.utils import seeding

_BLOCK_SIZE = 1024  # positions whose seeds are made at once


class Seeds(NamedTuple):
    """The seeds of `size` consecutive positions in an epoch.

    A sample that a sampler gives twice is at two positions, and so has two seeds.
    """

    epoch_key: int
    start: int
    size: int

    def slice(self, start: int, end: int) -> "Seeds":
        """Return the seeds from `start` to `end`, both counted from this range's start."""
        return Seeds(self.epoch_key, self.start + start, end - start)

    def for_rng(self, rng_name: str) -> list[int]:
        """Return a 64-bit seed for each position. The seeds for different RNGs have nothing in common."""
        seeds: list[int] = []
        while len(seeds) < self.size:
            block, offset = divmod(self.start + len(seeds), _BLOCK_SIZE)
            missing = self.size - len(seeds)
            seeds += _seed_block(self.epoch_key, rng_name, block)[offset : offset + missing]
        return seeds


@lru_cache(maxsize=64)
def _seed_block(epoch_key: int, rng_name: str, block: int) -> list[int]:
    # numpy promises that a bit generator's raw stream never changes.
    bit_generator = np.random.PCG64(seeding.derive_seed(epoch_key, rng_name, block))
    return list(bit_generator.random_raw(_BLOCK_SIZE).tolist())
