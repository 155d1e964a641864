"""Which samples make up each step, and which rank and pass takes each. All of it is arithmetic on a position."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def permutation(total: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(total)


@dataclass(frozen=True)
class Batching:
    """Cuts `total` samples into batches of `size`.

    With `join`, a last batch of one sample, on which BatchNorm cannot train, becomes part of the batch before it.
    """

    total: int
    size: int
    join: bool = False

    def __len__(self) -> int:
        whole, left = divmod(self.total, self.size)
        return whole + (left > (1 if self.join and whole else 0))

    def span(self, index: int) -> tuple[int, int]:
        return index * self.size, self.total if index == len(self) - 1 else (index + 1) * self.size


@lru_cache(maxsize=64)
def cuts(samples: int, usual: int, rank: int, ranks: int, passes: int) -> tuple[tuple[int, int], ...]:
    """One rank's passes over a batch, as ranges within it. There may be none.

    A short batch is cut into fewer pieces, rather than pieces of one sample, unless the `usual` batch has those too.
    """
    pieces = ranks * passes
    least = 2 if usual >= 2 * pieces else 1
    pieces = max(1, min(pieces, samples // least))
    return tuple((i * samples // pieces, (i + 1) * samples // pieces) for i in range(rank, pieces, ranks))
