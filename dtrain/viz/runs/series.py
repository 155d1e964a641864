"""A value by step, and ways to draw a million of them with a thousand points."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Points = NDArray[np.float64]  # two rows: rising steps, and their values

MAX_BRANCHES = 20
BRANCH_BUCKETS = 512
SMOOTHING_SPANS = 150
SPIKE_FACTOR = 100


class Series:
    """The points of a run's surviving line, and outlines of the latest branches that it abandoned."""

    def __init__(self) -> None:
        self._buffer = np.empty((2, 0))
        self._size = 0
        self.abandoned: deque[Points] = deque(maxlen=MAX_BRANCHES)

    def __len__(self) -> int:
        return self._size

    @property
    def points(self) -> Points:
        return self._buffer[:, : self._size]

    def extend(self, steps: ArrayLike, values: ArrayLike) -> None:
        end = self._size + np.size(steps)
        if end > self._buffer.shape[1]:
            old, self._buffer = self.points, np.empty((2, 2 * end))
            self.points[:] = old
        self._buffer[0, self._size : end] = steps
        self._buffer[1, self._size : end] = values
        self._size = end

    def rewind(self, step: float) -> None:
        """Set the points beyond `step` apart, joined to the last one that survives."""
        keep = int(np.searchsorted(self.points[0], step, side="right"))
        if keep < self._size:
            self.abandoned.append(outline(self.points[:, max(keep - 1, 0) :], BRANCH_BUCKETS).copy())
            self._size = keep

    def thin(self) -> None:
        """Drop at least a quarter of the points, but no spike."""
        self._buffer = outline(self.points, self._size // 5).copy()
        self._size = self._buffer.shape[1]


def between(points: Points, first: float, last: float) -> Points:
    """With one neighbour on each side, so that a line reaches the edges of its plot."""
    start, end = np.searchsorted(points[0], [first, last])
    return points[:, max(start - 1, 0) : end + 1]


def outline(points: Points, buckets: int) -> Points:
    """The two ends, and the lowest, the highest and the first non-finite point of each bucket."""
    steps, values = points
    if len(steps) <= 2 * buckets:
        return points
    starts = _bucket_starts(steps, buckets)
    counts = np.diff(starts, append=len(steps))
    bad = ~np.isfinite(values)
    finite = np.where(bad, np.nan, values) if bad.any() else values
    masks = [bad, *(finite == np.repeat(pick.reduceat(finite, starts), counts) for pick in (np.fmin, np.fmax))]
    chosen = np.zeros(len(steps), dtype=bool)
    chosen[[0, -1]] = True
    for mask in masks:
        hits = np.flatnonzero(mask)
        firsts = np.searchsorted(hits, starts)
        chosen[hits[firsts[firsts < len(hits)]]] = True
    return points[:, chosen]


def smooth(points: Points, buckets: int, weight: float) -> Points:
    """An exponential moving average over the buckets' means. A bucket with nothing finite stays a gap.

    The past fades by `weight` for each SMOOTHING_SPANS-th of the steps, so a curve of few points does not lag.
    A spike far above the recent average is drawn, but left out of it, or one 1e20 would hide the rest of the run.
    """
    steps, values = points
    starts = _bucket_starts(steps, buckets)
    finite = np.isfinite(values)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(np.where(finite, values, 0), starts) / np.add.reduceat(finite, starts, dtype=int)
    middles = (steps[starts] + steps[np.append(starts[1:], len(steps)) - 1]) / 2
    fades = weight ** (np.diff(middles, prepend=middles[0]).clip(0) * SMOOTHING_SPANS / max(steps[-1] - steps[0], 1))
    total = mass = 0.0
    for index, (mean, fade) in enumerate(zip(means.tolist(), fades.tolist(), strict=True)):
        total, mass = total * fade, mass * fade
        spike = mass > 0.05 and abs(mean) * mass > SPIKE_FACTOR * abs(total)
        if math.isfinite(mean) and not spike:
            total, mass = total + mean, mass + 1
            means[index] = total / mass
    return np.array([middles, means])


def mean_and_band(lines: Sequence[Points]) -> tuple[Points, Points]:
    """The mean of the lines that reach each step, and the way around their range: out on top, and back below."""
    steps = np.unique(np.concatenate([line[0] for line in lines]))
    steps = np.append(steps[: -1 : max(len(steps) // max(line.shape[1] for line in lines), 1)], steps[-1])
    values = np.array([np.interp(steps, line[0], line[1], left=np.nan, right=np.nan) for line in lines])
    present = np.isfinite(values)
    values[~present] = np.nan
    with np.errstate(all="ignore"):
        mean = np.nansum(values, axis=0) / present.sum(axis=0)
    highest, lowest = (np.array([steps, pick.reduce(values)])[:, present.any(axis=0)] for pick in (np.fmax, np.fmin))
    return np.array([steps, mean]), np.hstack([highest, lowest[:, ::-1]])


def _bucket_starts(steps: Array, buckets: int) -> NDArray[np.intp]:
    # Widths are powers of two on a fixed grid, so that a growing curve does not shimmer.
    width = 2.0 ** math.ceil(math.log2(max((steps[-1] - steps[0]) / buckets, 1)))
    edges = np.arange(steps[0] // width + 1, steps[-1] // width + 1) * width
    starts = np.append(0, np.searchsorted(steps, edges))
    return starts[np.diff(starts, append=len(steps)) > 0]
