"""Which charts a set of runs gets, and the lines and marks on each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import numpy as np

from dtrain.link import display
from dtrain.viz.chart import GREY, Line, Mark, Spec
from dtrain.viz.history import History
from dtrain.viz.runs import RunSource
from dtrain.viz.series import Array, Points, between, outline, smooth

PALETTE = ("#3e6ff4", "#f0801a", "#16a37f", "#d6409f", "#8e5ce6", "#0ea5c6", "#b59a0b", "#a1665e")
MAX_DOTS = 60
MAX_MARKS = 200
MAX_CHARTS = 24  # in one section

# The title of each system chart, its field in `sys` messages, and the factor to the title's unit.
LOADS = (
    ("throughput, samples/s", "speed", 1),
    ("CPU, %", "cpu", 1),
    ("memory, GB", "memory", 1e-9),
    ("GPU, %", "gpu", 1),
)


class Shown(NamedTuple):
    """A run on a page."""

    run: RunSource
    history: History
    color: str


class Trace(NamedTuple):
    label: str
    color: str
    history: History
    kind: str
    name: str
    factor: float = 1


Layout = dict[Spec, list[Trace]]


def metric_charts(shown: Sequence[Shown], log_loss: bool) -> Layout:
    """One run has training and validation on one chart. Several have a colour each, and two charts."""
    names = [name for _, history, _ in shown for kind in ("tb", "tm") for name in history.names(kind)]
    charts: Layout = {}
    for name in dict.fromkeys(["loss", *(name for name in names if name != "lr")]):
        for (kind, phase), phase_color in zip((("tb", "train"), ("tm", "valid")), PALETTE, strict=False):
            spec = Spec(name if len(shown) == 1 else f"{phase} {name}", log=log_loss and name == "loss")
            for run, history, run_color in shown:
                if (kind, name) in history.series:
                    label, color = (phase, phase_color) if len(shown) == 1 else (run.name, run_color)
                    charts.setdefault(spec, []).append(Trace(label, color, history, kind, name))
        if name == "loss" and shown:
            charts[Spec("learning rate", log=True, captions=True)] = _each_run(shown, "tb", "lr")
    return charts


def system_charts(shown: Sequence[Shown], focus: Shown) -> Layout:
    charts = [(Spec(title, from_zero=True), _each_run(shown, "sys", name, factor)) for title, name, factor in LOADS]
    split = [
        Trace(name, color, focus.history, "sys", name, 1000)
        for name, color in zip(("compute", "data", "sync"), PALETTE, strict=False)
    ]
    charts.insert(1, (Spec(_of("step, ms", shown, focus), from_zero=True), split))
    ranks = sorted((name for name in focus.history.names("sys") if name.startswith("rank ")), key=lambda n: (len(n), n))
    by_rank = [Trace(name, color, focus.history, "sys", name, 1000) for name, color in zip(ranks, cycle(PALETTE))]
    charts.insert(2, (Spec(_of("work by rank, ms", shown, focus), from_zero=True), by_rank))
    return {spec: curves for spec, curves in charts if any((c.kind, c.name) in c.history.series for c in curves)}


def monitor_charts(shown: Sequence[Shown], focus: Shown) -> Layout:
    """Series named group/member share their group's chart."""
    groups: dict[str, list[str]] = {}
    for name in focus.history.names("mon"):
        groups.setdefault(name.partition("/")[0], []).append(name)
    charts: Layout = {}
    for group, names in groups.items():
        positive = not any((focus.history.series["mon", name].points[1] < 0).any() for name in names)
        charts[Spec(_of(group, shown, focus), log=positive)] = [
            Trace(name.partition("/")[2] or name, color, focus.history, "mon", name)
            for name, color in zip(names, cycle(PALETTE))
        ]
    return charts


def _each_run(shown: Sequence[Shown], kind: str, name: str, factor: float = 1) -> list[Trace]:
    if len(shown) == 1:
        return [Trace(name, PALETTE[0], shown[0].history, kind, name, factor)]
    return [Trace(run.name, color, history, kind, name, factor) for run, history, color in shown]


def _of(title: str, shown: Sequence[Shown], focus: Shown) -> str:
    return title if len(shown) == 1 else f"{title} · {focus.run.name}"


@dataclass
class View:
    """How a page looks at its curves."""

    buckets: int
    smoothing: float = 0.6
    by_time: bool = False
    zoom: tuple[float, float] | None = None

    def x(self, history: History, steps: Array | float) -> Array:
        return history.seconds_at(steps) if self.by_time else np.asarray(steps, dtype=float)

    def lines(self, curve: Trace, alone: bool) -> Iterator[Line]:
        """`alone` says that the page has one run, and so room for more in a tooltip."""
        label, color, history, kind, name, factor = curve
        steps = (-np.inf, np.inf) if not self.zoom else history.steps_at(self.zoom) if self.by_time else self.zoom

        def place(points: Points) -> Points:
            return np.array([self.x(history, points[0]), points[1] * factor])

        if name == "lr" and kind == "tb" and history.plan.size and history.step < history.plan[0, -1]:
            plan = between(history.plan, max(history.step, steps[0]), steps[1]).copy()
            if plan.shape[1] > 1 and plan[0, 0] < history.step:
                plan[:, 0] = history.step, np.interp(history.step, *history.plan)
            yield Line(place(plan), color, "planned" if alone else f"{label}, planned", alpha=0.75, dashed=True)
        if (series := history.series.get((kind, name))) is None:
            return
        for branch in series.abandoned if kind != "sys" else ():
            if branch[0, 0] <= steps[1] and branch[0, -1] >= steps[0]:
                part = place(outline(between(branch, *steps), self.buckets))
                yield Line(part, GREY, width=1, alpha=0.6, abandoned=True)
        if not (points := between(series.points, *steps)).size:
            return
        raw = place(outline(points, self.buckets))
        if self.smoothing and kind != "tm" and name != "lr" and points.shape[1] > 2:
            yield Line(raw, color, f"{label}, unsmoothed" if alone and kind == "tb" else "", width=1, alpha=0.22)
            yield Line(place(smooth(points, self.buckets, self.smoothing)), color, label)
        else:
            yield Line(raw, color, label, dots=kind == "tm" and points.shape[1] <= MAX_DOTS)

    def marks(self, shown: Sequence[Shown]) -> Iterator[Mark]:
        for _, history, color in shown:
            for ack in [ack for ack in history.acks if ack.get("ok") and "s" in ack][-MAX_MARKS:]:
                dropped = ack.get("dropped_later")
                steers = ack.get("a") in ("set", "scale", "reset", "rollback") and not dropped
                label = display.command(ack) + (" (abandoned)" if dropped else "")
                shade = (PALETTE[4] if len(shown) == 1 else color) if steers else GREY
                yield Mark(float(self.x(history, ack["s"])), shade, label, caption=steers)
