"""What a run's journal amounts to: its curves, commands and latest figures, in bounded memory."""

import base64
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dtrain.link.messages import RESERVED, Message
from dtrain.viz.series import Array, Series

MAX_POINTS = 5_000_000  # over all series of a run, at 16 bytes each; beyond it the longest is thinned
MAX_SERIES = 256
MAX_ACKS = 1000
MAX_RANKS = 64
MAX_IMAGES = 12

MEASUREMENTS = frozenset({"tb", "tm", "sys", "mon"})
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


class History:
    """Takes messages in the journal's order. Unknown and malformed ones are passed over."""

    def __init__(self) -> None:
        self.version = 0  # rises with every change
        self.clear()

    def clear(self) -> None:
        self.version += 1
        self.series: dict[tuple[str, str], Series] = {}  # by kind of message and name
        self.latest: defaultdict[str, Message] = defaultdict(dict)  # by kind
        self.acks: deque[Message] = deque(maxlen=MAX_ACKS)
        self.bests: list[Message] = []
        self.images: dict[str, Message] = {}
        self.plan = np.empty((2, 0))
        self.step = 0
        self.lr: Any = None
        self._clock = Series()  # seconds of training by step, without pauses, downtime and abandoned branches
        self._clock_origin: float | None = None

    def add(self, messages: Iterable[Message]) -> None:
        # Measurements are taken in bulk, which is what lets a million of them load in a second or two.
        waiting: defaultdict[str, list[Message]] = defaultdict(list)
        for message in messages:
            kind = message.get("t") if type(message) is dict else None
            if type(kind) is not str:
                continue
            if kind in MEASUREMENTS:
                waiting[kind].append(message)
            else:
                self._flush(waiting)
                with suppress(*MALFORMED):
                    self._add_event(kind, message)
        self._flush(waiting)
        every = [self._clock, *self.series.values()]
        while sum(map(len, every)) > MAX_POINTS:
            max(every, key=len).thin()
        self.version += 1

    def names(self, kind: str) -> list[str]:
        return [name for series_kind, name in self.series if series_kind == kind]

    def seconds_at(self, steps: ArrayLike) -> Array:
        """The time spent training up to each step, and at the recent pace for those still to come."""
        known_steps, seconds = self._clock.points
        return _interpolate(steps, known_steps, seconds)

    def steps_at(self, seconds: ArrayLike) -> Array:
        steps, known_seconds = self._clock.points
        return _interpolate(seconds, known_seconds, steps)

    def _add_event(self, kind: str, message: Message) -> None:
        if kind == "start":
            self._rewind(message)
            self.latest["start"] = message
            self.latest["state"] = {"state": "running"}
        elif kind == "rewind":
            self._rewind(message)
        elif kind == "ack":
            self.acks.append(message)
            if message["ok"] and message["a"] == "rollback":
                self._rewind(message)
                for ack in self.acks:
                    ack["dropped_later"] = ack.get("dropped_later") or ack.get("n") in message.get("dropped", ())
        elif kind == "plan":
            self.plan = np.array([message["steps"], message["lr"]], dtype=float).reshape(2, -1)
            if self.plan.size:
                self.lr = self.plan[1, 0]
        elif kind == "state":
            self.latest["state"] = message
            if message["state"] == "running":
                self._restart_clock(message)
        elif kind == "save":
            self.latest["save"] = message
        elif kind == "image" and (message["name"] in self.images or len(self.images) < MAX_IMAGES):
            base64.b64decode(message["png"], validate=True)
            self.images[message["name"]] = message

    def _rewind(self, message: Message) -> None:
        self.step = int(message["s"])
        for series in (self._clock, *self.series.values()):
            series.rewind(self.step)
        self.images = {name: image for name, image in self.images.items() if image.get("s", 0) <= self.step}
        self.bests = [best for best in self.bests if best["s"] <= self.step]
        if not len(self._clock):
            self._clock.extend(self.step, 0)
        self._restart_clock(message)

    def _restart_clock(self, message: Message) -> None:
        self._clock_origin = message["ts"] - float(self.seconds_at(self.step))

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
        self.latest[kind] = batch[-1]
        names = set().union(*rows)
        if kind == "tb":
            if self._clock_origin is None:
                self._clock_origin = times[0]
            self._clock.extend(steps, times - self._clock_origin)
            self.step, self.lr = int(steps[-1]), batch[-1].get("lr")
            if "losses" in names:
                names.discard("loss")
                with suppress(*MALFORMED):
                    self._extend(kind, "loss", *_step_losses(batch, steps))
        elif kind == "tm":
            self.bests += [message for message in batch if message.get("best")]
        for name in sorted(names - (set() if kind == "mon" else RESERVED - {"lr"})):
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
    ranks = list(message.get("ranks", ()))
    each = {f"rank {rank}": seconds for rank, seconds in enumerate(ranks[:MAX_RANKS]) if len(ranks) > 1}
    rest = {f"rank {MAX_RANKS} and up, slowest": max(ranks[MAX_RANKS:])} if len(ranks) > MAX_RANKS else {}
    return {key: value for key, value in message.items() if key != "ranks"} | each | rest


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
