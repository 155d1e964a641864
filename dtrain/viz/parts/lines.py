"""The lines and marks that the browser draws, at about one point a pixel. assets/chart.js fits the axes to them."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dtrain.link import display
from dtrain.link.messages import is_change
from dtrain.viz.parts.charts import GREY, PALETTE, RED, Subject, Trace
from dtrain.viz.runs.series import Array, Points, between, mean_and_band, outline, smooth
from dtrain.viz.runs.timeline import Timeline
from dtrain.viz.view import Lens

MAX_DOTS = 60
MAX_MARKS = 200  # for each run
CLOCK_POINTS = 100


class Line(NamedTuple):
    role: str  # main, dotted, raw, planned, abandoned or band; assets/chart.js gives each its look
    points: Points
    color: str
    label: str = ""  # without one, hovering passes it over

    def encode(self, run: str) -> dict[str, str]:
        """The x, then the y, as 8-byte floats: shorter than digits, and with room for NaN."""
        return self._asdict() | {"run": run, "points": base64.b64encode(self.points.astype("<f8").tobytes()).decode()}


class ChartMark(NamedTuple):
    x: float
    run: str  # it is drawn on the charts that have a line of this subject
    color: str
    label: str
    caption: bool  # whether the label is worth writing on a chart that names commands


def lines(trace: Trace, lens: Lens, buckets: int, alone: bool) -> list[Line]:
    """`alone` says that the page has one subject, and so room for more in a tooltip."""
    subject = trace.subject
    each = [
        list(_lines_of_run(trace, timeline, run.live, lens, buckets, alone))
        for run, timeline in zip(subject.runs, subject.timelines, strict=True)
    ]
    mains = [line for lines in each for line in lines if line.role in ("main", "dotted")]
    if len(each) == 1 or not mains:
        return each[0]
    mean, band = mean_and_band([line.points for line in mains])
    return [Line("band", band, trace.color), mains[0]._replace(points=mean)]


def _lines_of_run(
    trace: Trace, timeline: Timeline, live: bool, lens: Lens, buckets: int, alone: bool
) -> Iterator[Line]:
    _, kind, name, label, color, factor = trace
    steps = (-np.inf, np.inf) if not lens.zoom else timeline.steps_at(lens.zoom) if lens.by_time else lens.zoom

    def place(points: Points) -> Points:
        return np.array([_x(timeline, points[0], lens), points[1] * factor])

    if (kind, name) == ("tb", "lr") and timeline.step < _last_planned(timeline, live):
        plan = between(timeline.plan, max(timeline.step, steps[0]), steps[1]).copy()
        if plan.shape[1] > 1 and plan[0, 0] < timeline.step:
            plan[:, 0] = timeline.step, np.interp(timeline.step, *timeline.plan)
        yield Line("planned", place(plan), color, "planned" if alone else f"{label}, planned")
    if (series := timeline.series.get((kind, name))) is None:
        return
    for branch in series.abandoned if kind != "sys" else ():
        if branch[0, 0] <= steps[1] and branch[0, -1] >= steps[0]:
            yield Line("abandoned", place(outline(between(branch, *steps), buckets)), GREY)
    if not (points := between(series.points, *steps)).size:
        return
    raw = place(outline(points, buckets))
    if lens.smoothing and kind != "tm" and name != "lr" and points.shape[1] > 2:
        yield Line("raw", raw, color, f"{label}, unsmoothed" if alone and kind == "tb" else "")
        yield Line("main", place(smooth(points, buckets, lens.smoothing)), color, label)
    else:
        yield Line("dotted" if kind == "tm" and points.shape[1] <= MAX_DOTS else "main", raw, color, label)


def x_axis(subjects: Sequence[Subject], lens: Lens) -> dict[str, Any]:
    """How far the runs have come and plan to go, their marks, and the first one's seconds by step."""
    done = planned = 0.0
    marks: list[ChartMark] = []
    for subject in subjects:
        for run, timeline in zip(subject.runs, subject.timelines, strict=True):
            tips = [branch[0, -1] for series in timeline.series.values() for branch in series.abandoned]
            done = max(done, float(_x(timeline, max([timeline.step, *tips]), lens)))
            planned = max(planned, done, float(_x(timeline, _last_planned(timeline, run.live), lens)))
        marks += _marks(subject, subject.color if len(subjects) > 1 else PALETTE[4], lens)
    first = subjects[0].timelines[0] if subjects else Timeline()
    steps = np.linspace(0, max(first.step, 1), CLOCK_POINTS)
    clock = [steps.tolist(), first.seconds_at(steps).tolist()]
    return {"done": done, "planned": planned, "marks": [mark._asdict() for mark in sorted(marks)], "clock": clock}


def _marks(subject: Subject, color: str, lens: Lens) -> Iterator[ChartMark]:
    summary, timeline = subject.runs[0].summary, subject.timelines[0]
    for ack in [ack for ack in summary.acks if ack["ok"]][-MAX_MARKS:]:
        abandoned = ack.get("n") in summary.abandoned
        steers = (is_change(ack) or ack["a"] == "rollback") and not abandoned
        label = display.command(ack) + (" (abandoned)" if abandoned else "")
        x = float(_x(timeline, ack["s"], lens))
        yield ChartMark(x, subject.label, color if steers else GREY, label, caption=steers)
    for alert in summary.alerts:
        yield ChartMark(float(_x(timeline, alert.step, lens)), subject.label, RED, alert.text, caption=False)


def _last_planned(timeline: Timeline, live: bool) -> float:
    return timeline.plan[0].max(initial=0) if live else 0


def _x(timeline: Timeline, steps: ArrayLike, lens: Lens) -> Array:
    return timeline.seconds_at(steps) if lens.by_time else np.asarray(steps, dtype=float)
