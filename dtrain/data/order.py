"""Which samples make up each step, and which rank and pass takes each. All of it is arithmetic on a position."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Limit = int | str | None  # a count, or a share such as "10%"


def permutation(total: int, seed: int, epoch: int) -> Rows:
    return np.random.default_rng([seed, epoch]).permutation(total)


def limited(total: int, limit: Limit) -> int:
    """How many of `total` a limit leaves."""
    count = max(1, round(total * float(limit[:-1]) / 100)) if isinstance(limit, str) else limit
    return min(total, count or total)


def part(total: int, count: int) -> Rows:
    """The same `count` of `total` for every `random_seed`, so that runs compare. A larger part includes a smaller."""
    return np.sort(permutation(total, 0, 1 << 32)[:count])


def count_batches(total: int, size: int, join: bool) -> int:
    """With `join`, a last batch of one sample, on which BatchNorm cannot train, becomes part of the batch before it."""
    whole, left = divmod(total, size)
    return whole + (left > (1 if join and whole else 0))


@dataclass(frozen=True)
class Plan:
    """The steps of an epoch."""

    rows: Rows  # the samples, in order
    bounds: Rows  # where each step begins among them, and where the last ends
    usual: int  # the samples in a full step

    @classmethod
    def regular(cls, rows: Rows, size: int, join: bool) -> "Plan":
        return cls(rows, np.append(np.arange(count_batches(len(rows), size, join)) * size, len(rows)), size)

    @classmethod
    def of_batches(cls, batches: Sequence[Sequence[int] | Rows]) -> "Plan":
        sizes = [len(batch) for batch in batches]
        return cls(np.concatenate(batches).astype(np.int64), np.cumsum([0, *sizes]), max(sizes))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, step: int) -> Rows:
        return self.rows[self.bounds[step] : self.bounds[step + 1]]

    def step_at(self, position: int) -> int:
        """The step that follows so many samples."""
        return int(self.bounds.searchsorted(position, "right")) - 1


@lru_cache(maxsize=256)
def cuts(samples: int, usual: int, rank: int, ranks: int, passes: int) -> tuple[tuple[int, int], ...]:
    """One rank's passes over a batch, as ranges within it. There may be none.

    A short batch is cut into fewer pieces, rather than pieces of one sample, unless the `usual` batch has those too.
    """
    pieces = ranks * passes
    least = 2 if usual >= 2 * pieces else 1
    pieces = max(1, min(pieces, samples // least))
    return tuple((i * samples // pieces, (i + 1) * samples // pieces) for i in range(rank, pieces, ranks))


@dataclass(frozen=True)
class Share:
    """One rank's share of each step."""

    usual: int  # the samples in a full step
    rank: int = 0
    ranks: int = 1
    passes: int = 1
    on_cpu: bool = True

    def cuts(self, samples: int) -> tuple[tuple[int, int], ...]:
        return cuts(samples, self.usual, self.rank, self.ranks, self.passes)
