"""The order of an epoch: which samples make up each step, and which rank and pass takes each.

All of it is arithmetic on a position, so that reading can begin anywhere.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]  # indices of samples in a dataset
Limit = int | str | None  # a count, or a share such as "10%"

_SUBSET_EPOCH = 1 << 32  # seeds `fixed_subset`; no run gets that far


class Piece(NamedTuple):
    """Samples that are loaded as one pass, for a mixture. Their random draws depend on their positions."""

    start: int  # the position of the first
    indices: Indices

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.indices))


def permutation(total: int, seed: int, epoch: int) -> Indices:
    """Return the shuffled indices of an epoch."""
    return np.random.default_rng([seed, epoch]).permutation(total)


def apply_limit(total: int, limit: Limit) -> int:
    """Return how many of `total` samples a limit leaves."""
    count = max(1, round(total * float(limit[:-1]) / 100)) if isinstance(limit, str) else limit
    return min(total, count or total)


def fixed_subset(total: int, count: int) -> Indices:
    """Choose `count` of `total` indices, the same for every `random_seed`, so that runs compare.

    A larger subset includes a smaller one.
    """
    return np.sort(permutation(total, 0, _SUBSET_EPOCH)[:count])


def count_batches(total: int, size: int, merge_single: bool) -> int:
    """Count the batches of `size` that `total` samples make.

    With `merge_single`, a last batch of one sample, on which BatchNorm cannot train, joins the batch before it.
    """
    full_batches, remainder = divmod(total, size)
    is_merged = merge_single and remainder == 1 and full_batches > 0
    return full_batches + 1 if remainder and not is_merged else full_batches


@dataclass(frozen=True)
class EpochPlan:
    """The indices of an epoch's samples, divided into steps. `plan[step]` has those of one step, over all ranks."""

    indices: Indices  # in the order in which they are read
    bounds: Indices  # where each step begins among them, and where the last ends
    full_size: int  # the samples in a full step

    @classmethod
    def from_indices(cls, indices: Indices, size: int, merge_single: bool) -> "EpochPlan":
        """Divide the indices into steps of `size`. See `count_batches` for `merge_single`."""
        starts = np.arange(count_batches(len(indices), size, merge_single)) * size
        return cls(indices, np.append(starts, len(indices)), size)

    @classmethod
    def from_batches(cls, batches: Sequence[Sequence[int] | Indices]) -> "EpochPlan":
        """Make a step of each batch of indices."""
        sizes = [len(batch) for batch in batches]
        return cls(np.concatenate(batches).astype(np.int64), np.cumsum([0, *sizes]), max(sizes))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "EpochPlan":
        return cls(state["rows"], state["bounds"], state["usual"])

    def to_state(self) -> dict[str, Any]:
        """Return the plan as checkpoints store it."""
        return {"rows": self.indices, "bounds": self.bounds, "usual": self.full_size}

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, step: int) -> Indices:
        return self.indices[self.bounds[step] : self.bounds[step + 1]]

    def step_at(self, position: int) -> int:
        """Return the step that follows the first `position` samples."""
        return int(self.bounds.searchsorted(position, "right")) - 1


@lru_cache(maxsize=256)
def pass_ranges(samples: int, full_size: int, rank: int, ranks: int, passes: int) -> tuple[tuple[int, int], ...]:
    """Return the (start, end) of each of one rank's passes within a step of so many `samples`. There may be none.

    A short step is cut into fewer pieces, rather than pieces of one sample, unless a full step has those too.
    """
    pieces = ranks * passes
    min_piece_size = 2 if full_size >= 2 * pieces else 1
    pieces = max(1, min(pieces, samples // min_piece_size))
    return tuple((i * samples // pieces, (i + 1) * samples // pieces) for i in range(rank, pieces, ranks))


@dataclass(frozen=True)
class RankShare:
    """One rank's share of each step."""

    full_size: int  # the samples in a full step, over all ranks
    rank: int = 0
    ranks: int = 1
    passes: int = 1
    on_cpu: bool = True

    def pass_ranges(self, samples: int) -> tuple[tuple[int, int], ...]:
        """Return the (start, end) of each of this rank's passes within a step of so many `samples`."""
        return pass_ranges(samples, self.full_size, self.rank, self.ranks, self.passes)
