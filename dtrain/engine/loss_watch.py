"""The latest training losses: their usual level, and spikes above it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dtrain.metrics.named import Sums

WINDOW = 512  # steps that a loss is compared with
LEVEL_STEPS = 20  # whose median is the loss's level
MIN_KNOWN = 5  # losses that must come before a spike


class LossWatch:
    """Finds spikes in the last WINDOW losses. The result does not depend on how many are added at a time."""

    def __init__(self) -> None:
        self._recent = np.full(WINDOW, np.nan)

    def add(self, losses: Sums) -> int | None:
        """Add losses, and return the index of the first that is far above all before it. A step without one has NaN."""
        every = np.concatenate([self._recent, losses])
        self._recent = every[-WINDOW:]
        before = sliding_window_view(every[:-1], WINDOW)
        top = np.fmax.reduce(before, 1)
        bottom = np.fmin.reduce(before, 1)
        known = np.cumsum(~np.isnan(every))[WINDOW - 1 : -1].clip(1, WINDOW)
        spread = np.maximum(top - bottom, abs(top) / 4)
        threshold = top + (4 + 100 / known) * spread  # the fewer losses are known, the further it must be
        spikes = np.flatnonzero((known >= MIN_KNOWN) & (spread > 0) & (losses > threshold))
        return int(spikes[0]) if spikes.size else None

    def level(self, steps: int = LEVEL_STEPS, ago: int = 0) -> float | None:
        """The median of the last so many losses, but at most LEVEL_STEPS, as it was some steps ago."""
        losses = self._last(min(steps, LEVEL_STEPS), ago)
        return float(np.median(losses)) if losses.size else None

    def ceiling(self) -> float | None:
        """A level that would be clearly worse than the present one."""
        level = self.level()
        if level is None:
            return None
        losses = self._last(5 * LEVEL_STEPS)
        noise = max(3 * np.median(abs(losses - level)), np.percentile(self._last(2 * LEVEL_STEPS), 90) - level)
        return level + float(noise) + abs(level) / 2

    def peak(self) -> float | None:
        """The highest of the recent losses."""
        losses = self._last(5 * LEVEL_STEPS)
        return float(losses.max()) if losses.size else None

    def _last(self, steps: int, ago: int = 0) -> Sums:
        losses = self._recent[: max(0, WINDOW - ago)][-steps:]
        return losses[~np.isnan(losses)]

    def state_dict(self) -> Sums:
        return self._recent

    def load_state_dict(self, recent: Sums | None) -> None:
        self._recent = np.full(WINDOW, np.nan) if recent is None else recent
