"""Noticing that a run mostly waits for its data."""

from dtrain import log
from dtrain.data import Data
from dtrain.reporting.timer import Interval

PATIENCE_SECONDS = 10.0  # of training, before the waiting is held to be typical


class DataWatch:
    """Says once, in each start, what would help."""

    def __init__(self, data: Data) -> None:
        self._data, self._total, self._said = data, Interval(), False

    def add(self, interval: Interval) -> None:
        self._total = total = self._total.plus(interval)
        if total.seconds >= PATIENCE_SECONDS:
            self._total = Interval()
            if not self._said and total.data > total.seconds / 2 and (advice := self._data.advice()):
                self._said = True
                log.data.warning(
                    "The run waits for its data %.0f%% of the time. %s", 100 * total.data / total.seconds, advice
                )
