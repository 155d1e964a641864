"""Where the time goes, and how many steps lie between two sync points."""

from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

import psutil
import torch

from dtrain.data.splits.base import Batch
from dtrain.utils.regions import region

SYNC_SECONDS = 0.2


def next_stride(steps: int, seconds: float) -> int:
    """The steps that should take SYNC_SECONDS. It grows gradually, in case the last ones were unusually quick."""
    return max(1, min(8 * steps, int(steps * SYNC_SECONDS / max(seconds, 1e-9))))


class Interval(NamedTuple):
    """One rank's stretch of steps between two sync points."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    data: float = 0.0  # of those, spent waiting for batches
    sync: float = 0.0  # and waiting for other ranks

    def plus(self, other: "Interval") -> "Interval":
        return Interval(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type]


class StepTimer:
    """Owns the speed, the time left, and `stride`: the steps that should lie between two sync points."""

    def __init__(self, device: torch.device) -> None:
        self.stride = 1
        self.speed: float | None = None  # samples a second
        self._device, self._process = device, psutil.Process()
        self._samples, self._data, self._since = 0, 0.0, perf_counter()
        self._totals: list[Interval] = []
        self._origin: tuple[int, float] | None = None
        psutil.cpu_percent()

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            asked = perf_counter()
            with region("data"):
                batch = next(batches, None)
            if batch is None:
                return
            self._data += perf_counter() - asked
            self._samples += batch.samples
            yield batch

    def start(self) -> None:
        self._samples, self._data, self._since = 0, 0.0, perf_counter()

    def stop(self, steps: int, sync: float) -> Interval:
        interval = Interval(steps, self._samples, perf_counter() - self._since, self._data, sync)
        # An interval that something cut short says less about the next than the stride before it did.
        self.stride = next_stride(max(steps, self.stride), interval.seconds * max(1, self.stride / steps))
        return interval

    def forget(self) -> None:
        """After a pause or a rollback, the time so far says nothing of the time left."""
        self._origin = None

    def eta(self, step: int, total: int | None) -> float | None:
        """Seconds left, at the rate of this start so far, validation and saving included."""
        if self._origin is None or total is None or step <= self._origin[0]:
            return None
        return round(max(total - step, 0) * (perf_counter() - self._origin[1]) / (step - self._origin[0]), 1)

    def system(self, step: int, intervals: list[Interval]) -> dict[str, Any] | None:
        """Add each rank's interval. About once a second, returns the fields of a `sys` message."""
        first = self._origin is None
        self._origin = self._origin or (step, perf_counter())
        self._totals = [
            a.plus(b) for a, b in zip(self._totals or [Interval()] * len(intervals), intervals, strict=True)
        ]
        own = self._totals[0]
        if first:  # it has the cost of starting in it
            self._totals = []
        if first or (own.seconds < 1 and self.speed is not None) or own.seconds < SYNC_SECONDS / 2:
            return None
        self.speed = round(own.samples / own.seconds, 2)
        seconds = {"data": own.data, "compute": own.seconds - own.data - own.sync, "sync": own.sync}
        fields = {
            "speed": self.speed,
            **{name: round(value / own.steps, 7) for name, value in seconds.items()},
            "ranks": [round((interval.seconds - interval.sync) / interval.steps, 7) for interval in self._totals],
            "cpu": psutil.cpu_percent(),
            "memory": self._process.memory_info().rss,
        }
        if self._device.type == "cuda":
            with suppress(Exception):  # nvidia-ml-py may be missing, and has errors of its own for some GPUs
                fields["gpu"] = torch.cuda.utilization(self._device)
        self._totals = []
        return fields
