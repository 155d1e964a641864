"""Timing the training loop: its speed, its waits, the time left, and the steps between two sync points."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

import psutil
import torch

from dtrain.data.splits.base import Batch
from dtrain.utils.regions import region

SYNC_SECONDS = 0.2  # the time to aim for between two sync points
LATE_SECONDS = 0.3  # after which the next one is late, since the steps have become slower than planned
MAX_GROWTH = 8  # of the steps between two sync points, from one to the next
REPORT_SECONDS = 1.0  # between two `sys` messages


def next_steps_per_sync(steps: int, seconds: float) -> int:
    """The number of steps that should take SYNC_SECONDS, given that `steps` took `seconds`.

    It grows gradually, in case the last ones were unusually quick.
    """
    return max(1, min(MAX_GROWTH * steps, int(steps * SYNC_SECONDS / max(seconds, 1e-9))))


class Interval(NamedTuple):
    """The work and time of one rank between two sync points."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    data_wait: float = 0.0  # the seconds of those that it waited for batches
    sync_wait: float = 0.0  # the seconds that it waited for other ranks

    def plus(self, other: "Interval") -> "Interval":
        return Interval(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type]


class _EtaOrigin(NamedTuple):
    """The step and the time from which the pace is measured."""

    step: int
    time: float


class StepTimer:
    """Measures the speed and the time left, and chooses how many steps lie between two sync points."""

    def __init__(self, device: torch.device) -> None:
        self.steps_per_sync = 1  # steps until the next sync point
        self.speed: float | None = None  # samples a second
        self._device = device
        self._process = psutil.Process()
        self._unreported: list[Interval] = []  # each rank's total since the last `sys` message
        self._eta_origins: list[_EtaOrigin] = []  # the first, and one each time that the steps since it have doubled
        self.start()
        psutil.cpu_percent()  # each call reports on the time since the one before

    def timed(self, batches: Iterator[Batch], on_late: Callable[[], None]) -> Iterator[Batch]:
        """Yield the batches, counting their samples and the time spent waiting for them.

        `on_late` is called before each step that begins when the sync point is late.
        """
        while True:
            wait_start = perf_counter()
            with region("data"):
                batch = next(batches, None)
            if batch is None:
                return
            now = perf_counter()
            if now - self._start_time > LATE_SECONDS:
                on_late()
            self._data_wait += now - wait_start
            self._samples += batch.samples
            yield batch

    def start(self) -> None:
        """Begin an interval."""
        self._samples = 0
        self._data_wait = 0.0
        self._start_time = perf_counter()

    def stop(self, steps: int, sync_wait: float) -> Interval:
        """End an interval of so many steps, and choose the length of the next."""
        interval = Interval(steps, self._samples, perf_counter() - self._start_time, self._data_wait, sync_wait)
        # An interval that something cut short is scaled up to its planned length, which says more about the next.
        self.steps_per_sync = next_steps_per_sync(
            max(steps, self.steps_per_sync), interval.seconds * max(1, self.steps_per_sync / steps)
        )
        return interval

    def reset_eta(self) -> None:
        """Measure the pace anew. After a pause or a rollback, the time so far says nothing of the time left."""
        self._eta_origins = []

    def eta(self, step: int, total: int | None) -> float | None:
        """The seconds left, at the pace of at least the later half of this start, validation and saving included.

        So a cost that is paid once, such as compiling or filling a cache, is soon forgotten.
        """
        if not self._eta_origins or total is None:
            return None
        origin = self._eta_origins[-2:][0]
        if step <= origin.step:
            return None
        return round(max(total - step, 0) * (perf_counter() - origin.time) / (step - origin.step), 1)

    def system_stats(self, step: int, intervals: list[Interval]) -> dict[str, Any] | None:
        """Add each rank's latest interval. About once a second, return the fields of a `sys` message."""
        if not self._eta_origins:  # the first interval is dropped, since it has the cost of starting in it
            self._eta_origins.append(_EtaOrigin(step, perf_counter()))
            self._unreported = []
            return None
        first_step = self._eta_origins[0].step
        if step - first_step > 2 * (self._eta_origins[-1].step - first_step):
            self._eta_origins.append(_EtaOrigin(step, perf_counter()))
        earlier = self._unreported or [Interval()] * len(intervals)
        self._unreported = [total.plus(interval) for total, interval in zip(earlier, intervals, strict=True)]
        chief = self._unreported[0]
        needed_seconds = SYNC_SECONDS / 2 if self.speed is None else REPORT_SECONDS  # the first report comes early
        if chief.seconds < needed_seconds:
            return None
        self.speed = round(chief.samples / chief.seconds, 2)
        fields = {"speed": self.speed, **_seconds_per_step(self._unreported), **self._resource_usage()}
        self._unreported = []
        return fields

    def _resource_usage(self) -> dict[str, float]:
        usage = {"cpu": psutil.cpu_percent(), "memory": self._process.memory_info().rss}
        if self._device.type != "cpu":
            with suppress(Exception):  # not all devices tell. CUDA's need nvidia-ml-py, which has errors of its own.
                usage["gpu"] = torch.get_device_module(self._device).utilization(self._device)
        return usage


def _seconds_per_step(intervals: list[Interval]) -> dict[str, Any]:
    """The chief's time for a step by phase, and under "ranks" each rank's time less its wait for the others."""
    chief = intervals[0]
    compute = chief.seconds - chief.data_wait - chief.sync_wait
    phases = {"data": chief.data_wait, "compute": compute, "sync": chief.sync_wait}
    return {
        **{name: round(seconds / chief.steps, 7) for name, seconds in phases.items()},
        "ranks": [round((interval.seconds - interval.sync_wait) / interval.steps, 7) for interval in intervals],
    }
