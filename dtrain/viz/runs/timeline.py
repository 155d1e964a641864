"""A run's curves and exhibits, in bounded memory."""

from collections import defaultdict
from contextlib import suppress
from itertools import chain
from operator import itemgetter

import numpy as np
from numpy.typing import ArrayLike

from dtrain.link.messages import RESERVED, Message
from dtrain.link.view import MALFORMED_ERRORS, View
from dtrain.viz.runs import exhibits
from dtrain.viz.runs.branching import Lines, last_shared_step
from dtrain.viz.runs.series import Array, Series

MAX_POINTS = 5_000_000  # over all series of a run, at 16 bytes each; beyond it the longest is thinned
MAX_SERIES = 256
MAX_MONITOR_SERIES = MAX_SERIES * 3 // 4  # layer norms, which can be thousands, must leave room for the metrics
MAX_RANKS = 64
PACE_POINTS = 50  # the recent pace is measured over so many of the clock's points

# The kinds of message that hold numbers: training batches, validation metrics, the system's load, and monitors.
MEASUREMENTS = frozenset({"tb", "tm", "sys", "mon"})
NON_SERIES_FIELDS = (RESERVED - {"lr"}) | {"ranks"}


class Timeline(View):
    """All that a run measured or showed, step by step. It is kept only while somebody looks at the run."""

    IGNORED = ("save", "alert", "row", "notice")

    def clear(self) -> None:
        super().clear()
        self.series: dict[tuple[str, str], Series] = {}  # by kind of message and name
        self.gallery = exhibits.Gallery()
        self.lr_plan = np.empty((2, 0))  # the planned steps, and their learning rates
        self.step = 0
        self.total: int | None = None  # the steps of the whole run, which a command may change
        self.lr: float | None = None
        self.loss: float | None = None
        self.lines = Lines()
        self._clock = Series()  # seconds of training by step, without pauses, downtime and abandoned branches
        self._clock_time: float | None = None  # the timestamp from which the next steps' time is counted

    def last_value(self, kind: str, name: str) -> float | None:
        series = self.series.get((kind, name))
        return float(series.points[1, -1]) if series else None

    def names(self, kind: str) -> list[str]:
        """The names of the series that come from one kind of message."""
        return [name for series_kind, name in self.series if series_kind == kind]

    def seconds_at(self, steps: ArrayLike) -> Array:
        """The time spent training up to each step, and at the recent pace for those still to come."""
        known_steps, seconds = self._clock.points
        return _interpolate(steps, known_steps, seconds)

    def steps_at(self, seconds: ArrayLike) -> Array:
        """The inverse of `seconds_at`."""
        steps, known_seconds = self._clock.points
        return _interpolate(seconds, known_seconds, steps)

    def _add(self, messages: list[Message]) -> None:
        # Measurements are taken in bulk, which is what lets a million of them load in a second or two.
        pending: defaultdict[str, list[Message]] = defaultdict(list)
        for message in messages:
            kind = message["t"]
            if kind in MEASUREMENTS:
                pending[kind].append(message)
                continue
            with suppress(*MALFORMED_ERRORS):
                if kind in exhibits.KINDS:
                    self.gallery.add(message)
                elif kind in ("start", "plan", "state", "clock"):
                    self._flush(pending)
                    self._add_event(kind, message)
        self._flush(pending)
        all_series = [self._clock, *self.series.values()]
        while sum(map(len, all_series)) > MAX_POINTS:
            max(all_series, key=len).thin()

    def _add_event(self, kind: str, message: Message) -> None:
        if kind in ("start", "plan"):
            self.total = int(message["total"]) if message.get("total") else None
        if kind == "plan":
            self.lr_plan = np.array([message["steps"], message["lr"]], dtype=float).reshape(2, -1)
            if self.lr_plan.size:
                self.lr = float(self.lr_plan[1, 0])
        elif message.get("state", "running") == "running":
            self._restart_clock(message)

    def _rewind(self, step: int, cause: Message) -> None:
        left_line = None if cause["t"] == "start" else self.lines.head  # what a kill has lost cannot be returned to
        for series in (self._clock, *self.series.values()):
            series.rewind(step, left_line)
        if cause["t"] == "ack":
            self.lines.add_rollback(cause)
            here = self.lines.route(self.lines.head, step)
            for series in self.series.values():
                series.reclaim(lambda line: last_shared_step(here, self.lines.route(line)))
        self.gallery.rewind(step)
        if step != self.step:
            self.step = step
            self.lr = self.last_value("tb", "lr")
            self.loss = self.last_value("tb", "loss")
        self._restart_clock(cause)

    def _restart_clock(self, message: Message) -> None:
        """Count the next steps' time from a message on."""
        if not len(self._clock):
            self._clock.extend(self.step, 0)
        self._clock_time = float(message["ts"])

    def _advance_clock(self, steps: Array, times: Array) -> None:
        start_time = times[0] if self._clock_time is None else self._clock_time
        durations = np.diff(times, prepend=start_time).clip(0)
        self._clock.extend(steps, self.seconds_at(self.step) + durations.cumsum())
        self._clock_time = times[-1]

    def _flush(self, pending: dict[str, list[Message]]) -> None:
        for kind, batch in pending.items():
            self._add_measurements(kind, batch)
        pending.clear()

    def _add_measurements(self, kind: str, batch: list[Message]) -> None:
        """Add messages of one kind in bulk. A malformed message loses only itself."""
        try:
            steps = _column(batch, "s")
            times = _column(batch, "ts")
            if not np.isfinite(steps + times).all():
                raise ValueError
            rows = _value_rows(kind, batch)
        except MALFORMED_ERRORS:
            if len(batch) > 1:
                for message in batch:
                    self._add_measurements(kind, [message])
            return
        names = set().union(*rows)
        if kind == "tb":
            self._advance_clock(steps, times)
            self.step = int(steps[-1])
            self.lr = batch[-1].get("lr")
            self.loss = batch[-1].get("loss")
            if "losses" in names:
                names.discard("loss")
                with suppress(*MALFORMED_ERRORS):
                    self._extend(kind, "loss", *_step_losses(batch, steps))
        if kind != "mon":
            names -= NON_SERIES_FIELDS
        for name in sorted(names):
            with suppress(*MALFORMED_ERRORS):
                self._add_column(kind, name, steps, rows)

    def _add_column(self, kind: str, name: str, steps: Array, rows: list[Message]) -> None:
        try:
            self._extend(kind, name, steps, _column(rows, name))
        except KeyError:  # only some of the rows have it
            indices = [index for index, row in enumerate(rows) if name in row]
            self._extend(kind, name, steps[indices], _column([rows[index] for index in indices], name))

    def _extend(self, kind: str, name: str, steps: Array, values: Array) -> None:
        if (kind, name) not in self.series:
            if len(self.series) >= (MAX_MONITOR_SERIES if kind == "mon" else MAX_SERIES):
                return
            self.series[kind, name] = Series()
        self.series[kind, name].extend(steps, values)


def _value_rows(kind: str, batch: list[Message]) -> list[Message]:
    """For each message, a flat dict that holds its values by the names of their series."""
    if kind == "mon":
        return [dict(message["values"]) for message in batch]
    if kind == "sys":
        return [_expand_ranks(message) for message in batch]
    return batch


def _expand_ranks(message: Message) -> Message:
    """Add a field for the time of each of several ranks. Beyond MAX_RANKS, the slowest stands for the rest."""
    ranks = list(message.get("ranks", ()))
    if len(ranks) < 2:
        return message
    fields = {f"rank {rank}": seconds for rank, seconds in enumerate(ranks[:MAX_RANKS])}
    if len(ranks) > MAX_RANKS:
        fields[f"rank {MAX_RANKS} and up, slowest"] = max(ranks[MAX_RANKS:])
    return message | fields


def _column(rows: list[Message], name: str) -> Array:
    return np.fromiter(map(itemgetter(name), rows), float, len(rows))


def _step_losses(batch: list[Message], last_steps: Array) -> tuple[Array, Array]:
    """Unpack training messages into steps and losses, one point a step. A message's `losses` end at its step."""
    losses = [message.get("losses") or [message.get("loss")] for message in batch]
    counts = np.fromiter(map(len, losses), int, len(losses))
    steps = np.repeat(last_steps - counts.cumsum(), counts) + np.arange(1, counts.sum() + 1)
    return steps, np.fromiter(chain.from_iterable(losses), float, len(steps))


def _interpolate(at: ArrayLike, x: Array, y: Array) -> Array:
    """Interpolate linearly, and beyond the last point extrapolate at the slope of the last PACE_POINTS."""
    at = np.asarray(at, dtype=float)
    if not len(x):
        return np.zeros_like(at)
    recent = max(len(x) - PACE_POINTS, 0)
    slope = (y[-1] - y[recent]) / (x[-1] - x[recent]) if x[-1] > x[recent] else 0
    return np.interp(at, x, y) + np.maximum(at - x[-1], 0) * slope
