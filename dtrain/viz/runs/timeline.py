"""A run's curves and exhibits, in bounded memory."""

from collections import defaultdict
from contextlib import suppress
from itertools import chain
from operator import itemgetter

import numpy as np
from numpy.typing import ArrayLike

from dtrain.link.messages import RESERVED, Message
from dtrain.link.view import MALFORMED, View
from dtrain.viz.runs import exhibits
from dtrain.viz.runs.series import Array, Series

MAX_POINTS = 5_000_000  # over all series of a run, at 16 bytes each; beyond it the longest is thinned
MAX_SERIES = 256
MAX_RANKS = 64

MEASUREMENTS = frozenset({"tb", "tm", "sys", "mon"})


class Timeline(View):
    """Owns all that a run measured or showed, step by step. Kept only while somebody looks at the run."""

    IGNORED = ("save", "alert", "row")

    def clear(self) -> None:
        super().clear()
        self.series: dict[tuple[str, str], Series] = {}  # by kind of message and name
        self.gallery = exhibits.Gallery()
        self.plan = np.empty((2, 0))
        self.step = 0
        self.lr: float | None = None
        self.loss: float | None = None
        self._clock = Series()  # seconds of training by step, without pauses, downtime and abandoned branches
        self._clock_time: float | None = None  # since when the steps to come have been running

    def last(self, kind: str, name: str) -> float | None:
        series = self.series.get((kind, name))
        return float(series.points[1, -1]) if series else None

    def names(self, kind: str) -> list[str]:
        return [name for series_kind, name in self.series if series_kind == kind]

    def seconds_at(self, steps: ArrayLike) -> Array:
        """The time spent training up to each step, and at the recent pace for those still to come."""
        known_steps, seconds = self._clock.points
        return _interpolate(steps, known_steps, seconds)

    def steps_at(self, seconds: ArrayLike) -> Array:
        steps, known_seconds = self._clock.points
        return _interpolate(seconds, known_seconds, steps)

    def _add(self, messages: list[Message]) -> None:
        # Measurements are taken in bulk, which is what lets a million of them load in a second or two.
        waiting: defaultdict[str, list[Message]] = defaultdict(list)
        for message in messages:
            if (kind := message["t"]) in MEASUREMENTS:
                waiting[kind].append(message)
                continue
            with suppress(*MALFORMED):
                if kind in exhibits.KINDS:
                    self.gallery.add(message)
                elif kind in ("plan", "state"):
                    self._flush(waiting)
                    self._add_event(kind, message)
        self._flush(waiting)
        every = [self._clock, *self.series.values()]
        while sum(map(len, every)) > MAX_POINTS:
            max(every, key=len).thin()

    def _add_event(self, kind: str, message: Message) -> None:
        if kind == "plan":
            self.plan = np.array([message["steps"], message["lr"]], dtype=float).reshape(2, -1)
            if self.plan.size:
                self.lr = float(self.plan[1, 0])
        elif message.get("state", "running") == "running":
            self._clock_time = float(message["ts"])

    def _rewind(self, step: int, cause: Message) -> None:
        for series in (self._clock, *self.series.values()):
            series.rewind(step)
        self.gallery.rewind(step)
        if step != self.step:
            self.step, self.lr, self.loss = step, self.last("tb", "lr"), self.last("tb", "loss")
        if not len(self._clock):
            self._clock.extend(step, 0)
        self._clock_time = float(cause["ts"])

    def _advance_clock(self, steps: Array, times: Array) -> None:
        # A branch that is written again has its old times, which lie before the clock's.
        spans = np.diff(times, prepend=times[0] if self._clock_time is None else self._clock_time).clip(0)
        self._clock.extend(steps, self.seconds_at(self.step) + spans.cumsum())
        self._clock_time = times[-1]

    def _flush(self, waiting: dict[str, list[Message]]) -> None:
        for kind, batch in waiting.items():
            self._add_measurements(kind, batch)
        waiting.clear()

    def _add_measurements(self, kind: str, batch: list[Message]) -> None:
        try:
            steps, times = _column(batch, "s"), _column(batch, "ts")
            if not np.isfinite(steps + times).all():
                raise ValueError
            rows = [dict(message["values"]) for message in batch] if kind == "mon" else batch
            rows = [_with_ranks(message) for message in batch] if kind == "sys" else rows
        except MALFORMED:
            for message in batch if len(batch) > 1 else ():
                self._add_measurements(kind, [message])
            return
        names = set().union(*rows)
        if kind == "tb":
            self._advance_clock(steps, times)
            self.step, self.lr, self.loss = int(steps[-1]), batch[-1].get("lr"), batch[-1].get("loss")
            if "losses" in names:
                names.discard("loss")
                with suppress(*MALFORMED):
                    self._extend(kind, "loss", *_step_losses(batch, steps))
        for name in sorted(names - (set() if kind == "mon" else RESERVED - {"lr"} | {"ranks"})):
            with suppress(*MALFORMED):
                try:
                    self._extend(kind, name, steps, _column(rows, name))
                except KeyError:
                    having = [index for index, row in enumerate(rows) if name in row]
                    self._extend(kind, name, steps[having], _column([rows[index] for index in having], name))

    def _extend(self, kind: str, name: str, steps: Array, values: Array) -> None:
        if (kind, name) not in self.series:
            # Layer norms, of which there can be thousands, must leave room for the metrics.
            if len(self.series) >= (MAX_SERIES * 3 // 4 if kind == "mon" else MAX_SERIES):
                return
            self.series[kind, name] = Series()
        self.series[kind, name].extend(steps, values)


def _with_ranks(message: Message) -> Message:
    """A series for each of several ranks. Of very many, the slowest stands for those left out."""
    if len(ranks := list(message.get("ranks", ()))) < 2:
        return message
    each = {f"rank {rank}": seconds for rank, seconds in enumerate(ranks[:MAX_RANKS])}
    rest = {f"rank {MAX_RANKS} and up, slowest": max(ranks[MAX_RANKS:])} if len(ranks) > MAX_RANKS else {}
    return message | each | rest


def _column(rows: list[Message], name: str) -> Array:
    return np.fromiter(map(itemgetter(name), rows), float, len(rows))


def _step_losses(batch: list[Message], last_steps: Array) -> tuple[Array, Array]:
    """One point a step: a message's `losses` end at its step."""
    losses = [message.get("losses") or [message.get("loss")] for message in batch]
    counts = np.fromiter(map(len, losses), int, len(losses))
    steps = np.repeat(last_steps - counts.cumsum(), counts) + np.arange(1, counts.sum() + 1)
    return steps, np.fromiter(chain.from_iterable(losses), float, len(steps))


def _interpolate(at: ArrayLike, x: Array, y: Array) -> Array:
    """Beyond the last point, continues at the slope of the last fifty."""
    at = np.asarray(at, dtype=float)
    if not len(x):
        return np.zeros_like(at)
    recent = max(len(x) - 50, 0)
    slope = (y[-1] - y[recent]) / (x[-1] - x[recent]) if x[-1] > x[recent] else 0
    return np.interp(at, x, y) + np.maximum(at - x[-1], 0) * slope
