"""A series of values by step, and the downsampling and smoothing that draw a million values as a thousand points."""

import math
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Points = NDArray[np.float64]  # two rows: rising steps, and their values

MAX_BRANCHES = 20  # the abandoned ones that a series keeps
BRANCH_BUCKETS = 512  # into which each of those is downsampled
SMOOTHING_SPANS = 150  # the moving average decays by its weight this many times over a curve
SPIKE_FACTOR = 100  # a spike is this many times the size of the moving average
MIN_WEIGHT_FOR_SPIKE = 0.05  # an average that has decayed further is too old to tell a spike by


class Series:
    """The points of a run's surviving line, and the latest branches that it abandoned, downsampled."""

    def __init__(self) -> None:
        self._buffer = np.empty((2, 0))
        self._size = 0
        self._branches: deque[tuple[int | None, Points]] = deque(maxlen=MAX_BRANCHES)  # each with its line

    def __len__(self) -> int:
        return self._size

    @property
    def points(self) -> Points:
        return self._buffer[:, : self._size]

    @property
    def abandoned(self) -> list[Points]:
        return [points for _, points in self._branches]

    def extend(self, steps: ArrayLike, values: ArrayLike) -> None:
        end = self._size + np.size(steps)
        if end > self._buffer.shape[1]:
            grown = np.empty((2, 2 * end))
            grown[:, : self._size] = self.points
            self._buffer = grown
        self._buffer[0, self._size : end] = steps
        self._buffer[1, self._size : end] = values
        self._size = end

    def rewind(self, step: float, line: int | None = None) -> None:
        """Move the points beyond `step` to an abandoned branch, which starts at the last point that survives.

        `line` is the one that they were on, if the run can return to it.
        """
        keep = int(np.searchsorted(self.points[0], step, side="right"))
        if keep < self._size:
            self._branches.append((line, downsample(self.points[:, max(keep - 1, 0) :], BRANCH_BUCKETS).copy()))
            self._size = keep

    def reclaim(self, last_shared_step: Callable[[int], float]) -> None:
        """Cut from each branch the steps that its line has in common with the one that the run has returned to."""
        branches = list(self._branches)
        self._branches.clear()
        for line, points in branches:
            shared = 0 if line is None else int(np.searchsorted(points[0], last_shared_step(line), side="right"))
            if shared < points.shape[1]:
                self._branches.append((line, points[:, max(shared - 1, 0) :]))

    def thin(self) -> None:
        """Drop at least a quarter of the points, but no spike."""
        self._buffer = downsample(self.points, self._size // 5).copy()
        self._size = self._buffer.shape[1]


def slice_steps(points: Points, first: float, last: float) -> Points:
    """The points from step `first` to `last`, and a neighbour on each side, so that a line reaches its plot's edges."""
    start, end = np.searchsorted(points[0], [first, last])
    return points[:, max(start - 1, 0) : end + 1]


def downsample(points: Points, buckets: int) -> Points:
    """Downsample to the two ends, and the lowest, the highest and the first non-finite point of each bucket."""
    steps, values = points
    if len(steps) <= 2 * buckets:
        return points
    starts = _bucket_starts(steps, buckets)
    counts = np.diff(starts, append=len(steps))
    is_non_finite = ~np.isfinite(values)
    finite_or_nan = np.where(is_non_finite, np.nan, values) if is_non_finite.any() else values
    is_lowest = finite_or_nan == np.repeat(np.fmin.reduceat(finite_or_nan, starts), counts)
    is_highest = finite_or_nan == np.repeat(np.fmax.reduceat(finite_or_nan, starts), counts)
    keep = np.zeros(len(steps), dtype=bool)
    keep[[0, -1]] = True
    for mask in (is_non_finite, is_lowest, is_highest):
        hits = np.flatnonzero(mask)
        first_hits = np.searchsorted(hits, starts)  # from the start of each bucket on
        keep[hits[first_hits[first_hits < len(hits)]]] = True
    return points[:, keep]


def smooth(points: Points, buckets: int, weight: float) -> Points:
    """An exponential moving average over the buckets' means. A bucket with nothing finite stays a gap.

    The past decays by `weight` for each SMOOTHING_SPANS-th of the steps, so a curve of few points does not lag.
    A spike far above the recent average is drawn, but left out of it, or one 1e20 would hide the rest of the run.
    """
    steps, values = points
    starts = _bucket_starts(steps, buckets)
    finite = np.isfinite(values)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(np.where(finite, values, 0), starts) / np.add.reduceat(finite, starts, dtype=int)
    lasts = np.append(starts[1:], len(steps)) - 1
    centers = (steps[starts] + steps[lasts]) / 2
    gaps = np.diff(centers, prepend=centers[0]).clip(0)
    decays = weight ** (gaps * SMOOTHING_SPANS / max(steps[-1] - steps[0], 1))
    weighted_sum = 0.0
    total_weight = 0.0
    for index, (mean, decay) in enumerate(zip(means.tolist(), decays.tolist(), strict=True)):
        weighted_sum *= decay
        total_weight *= decay
        is_spike = total_weight > MIN_WEIGHT_FOR_SPIKE and abs(mean) * total_weight > SPIKE_FACTOR * abs(weighted_sum)
        if math.isfinite(mean) and not is_spike:
            weighted_sum += mean
            total_weight += 1
            means[index] = weighted_sum / total_weight
    return np.array([centers, means])


def mean_and_band(lines: Sequence[Points]) -> tuple[Points, Points]:
    """The mean of the lines that reach each step, and a polygon around their range: out on top, and back below."""
    all_steps = np.unique(np.concatenate([line[0] for line in lines]))
    stride = max(len(all_steps) // max(line.shape[1] for line in lines), 1)  # to about as many as the longest line has
    steps = np.append(all_steps[:-1:stride], all_steps[-1])
    values = np.array([np.interp(steps, line[0], line[1], left=np.nan, right=np.nan) for line in lines])
    present = np.isfinite(values)
    values[~present] = np.nan
    with np.errstate(all="ignore"):
        mean = np.nansum(values, axis=0) / present.sum(axis=0)
    has_value = present.any(axis=0)
    highest = np.array([steps, np.fmax.reduce(values)])[:, has_value]
    lowest = np.array([steps, np.fmin.reduce(values)])[:, has_value]
    return np.array([steps, mean]), np.hstack([highest, lowest[:, ::-1]])


def _bucket_starts(steps: Array, buckets: int) -> NDArray[np.intp]:
    """Divide the steps into about `buckets` buckets, and return the first index of each that is not empty."""
    # Widths are powers of two on a fixed grid, so that a growing curve does not flicker.
    width = 2.0 ** math.ceil(math.log2(max((steps[-1] - steps[0]) / buckets, 1)))
    edges = np.arange(steps[0] // width + 1, steps[-1] // width + 1) * width
    starts = np.append(0, np.searchsorted(steps, edges))
    return starts[np.diff(starts, append=len(steps)) > 0]
