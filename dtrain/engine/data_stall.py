"""Noticing that a run mostly waits for its data."""

from dtrain import log
from dtrain.data import Data
from dtrain.reporting.timer import Interval

WINDOW_SECONDS = 10.0  # of training, before the waiting is held to be typical


class DataStallDetector:
    """Warns, once in each start, if over half of the time goes to waiting for batches, and says what would help."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._window = Interval()
        self._has_warned = False

    def add(self, interval: Interval) -> None:
        """Count the time between two sync points, and judge the window once it is full."""
        self._window = self._window.plus(interval)
        if self._window.seconds < WINDOW_SECONDS:
            return
        window = self._window
        self._window = Interval()
        if self._has_warned or window.data_wait <= window.seconds / 2:
            return
        if advice := self._data.speed_advice():
            self._has_warned = True
            percent = 100 * window.data_wait / window.seconds
            log.data.warning("The run waits for its data %.0f%% of the time. %s", percent, advice)
