"""The lines and marks that the browser draws, at about one point a pixel. assets/chart.js fits the axes to them."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dtrain.link import display
from dtrain.link.messages import is_change
from dtrain.viz.parts.charts import GREY, PALETTE, RED, RunGroup, Trace
from dtrain.viz.runs.series import Array, Points, downsample, mean_and_band, slice_steps, smooth
from dtrain.viz.runs.timeline import Timeline
from dtrain.viz.view import ChartOptions

MAX_DOTS = 60  # a validation line with more points has no dots on them
MAX_MARKS = 200  # for each run
MARK_COLOR = PALETTE[4]  # for a lone group's commands
CLOCK_POINTS = 100  # in the table by which the browser converts a zoom between steps and seconds


class Line(NamedTuple):
    """One line on a chart. A trace has several, in different roles."""

    role: str  # main, dotted, raw, planned, abandoned or band; assets/chart.js gives each its style
    points: Points
    color: str
    label: str = ""  # a line without one is left out of the tooltip

    def encode(self, group_label: str) -> dict[str, str]:
        """Encode for JSON. The points are all x, then all y, as 8-byte floats: shorter than digits, and NaN fits."""
        points = base64.b64encode(self.points.astype("<f8").tobytes()).decode()
        return self._asdict() | {"run": group_label, "points": points}


class ChartMark(NamedTuple):
    """A vertical line for a command or an alert. assets/chart.js reads these fields."""

    x: float
    run: str  # a group's label; the mark is drawn on the charts that have a line of that group
    color: str
    label: str
    caption: bool  # whether the label is worth writing on a chart that has captions


def build_lines(trace: Trace, options: ChartOptions, buckets: int, single_group: bool) -> list[Line]:
    """Make a trace's lines. Several seeds give their mean, and a band from their lowest to their highest value.

    A page with a `single_group` has room for more in its tooltips.
    """
    group = trace.group
    lines_by_run = [
        list(_lines_of_run(trace, timeline, run.live, options, buckets, single_group))
        for run, timeline in zip(group.runs, group.timelines, strict=True)
    ]
    main_lines = [line for lines in lines_by_run for line in lines if line.role in ("main", "dotted")]
    if len(lines_by_run) == 1 or not main_lines:
        return lines_by_run[0]
    mean, band = mean_and_band([line.points for line in main_lines])
    return [Line("band", band, trace.color), main_lines[0]._replace(points=mean)]


def _lines_of_run(
    trace: Trace, timeline: Timeline, live: bool, options: ChartOptions, buckets: int, single_group: bool
) -> Iterator[Line]:
    """Yield one run's lines for a trace: the planned rate, the abandoned branches, and the values themselves."""
    first_step, last_step = _visible_steps(timeline, options)

    def to_chart_units(points: Points) -> Points:
        # Cut only now, so that a fork is smoothed as its parent is.
        points = slice_steps(points, trace.group.first_step, np.inf)
        return np.array([_steps_to_x(timeline, points[0], options), points[1] * trace.factor])

    is_learning_rate = (trace.kind, trace.name) == ("tb", "lr")
    if is_learning_rate and timeline.step < _last_planned_step(timeline, live):
        plan = _remaining_lr_plan(timeline, first_step, last_step)
        label = "planned" if single_group else f"{trace.label}, planned"
        yield Line("planned", to_chart_units(plan), trace.color, label)

    series = timeline.series.get((trace.kind, trace.name))
    if series is None:
        return
    if trace.kind != "sys":
        for branch in series.abandoned:
            if branch[0, 0] <= last_step and branch[0, -1] >= first_step:
                visible = slice_steps(branch, first_step, last_step)
                yield Line("abandoned", to_chart_units(downsample(visible, buckets)), GREY)

    points = slice_steps(series.points, first_step, last_step)
    point_count = points.shape[1]
    if not point_count:
        return
    unsmoothed = to_chart_units(downsample(points, buckets))
    is_validation = trace.kind == "tm"
    if options.smoothing and not is_validation and trace.name != "lr" and point_count > 2:
        label = f"{trace.label}, unsmoothed" if single_group and trace.kind == "tb" else ""
        yield Line("raw", unsmoothed, trace.color, label)
        yield Line("main", to_chart_units(smooth(points, buckets, options.smoothing)), trace.color, trace.label)
    else:
        role = "dotted" if is_validation and point_count <= MAX_DOTS else "main"
        yield Line(role, unsmoothed, trace.color, trace.label)


def _visible_steps(timeline: Timeline, options: ChartOptions) -> tuple[float, float]:
    """The first and the last step within the zoom."""
    if not options.zoom:
        return -np.inf, np.inf
    if not options.by_time:
        return options.zoom
    first_step, last_step = timeline.steps_at(options.zoom)
    return first_step, last_step


def _remaining_lr_plan(timeline: Timeline, first_step: float, last_step: float) -> Points:
    """The planned learning rates between two steps, beginning no earlier than the run's present step."""
    plan = slice_steps(timeline.lr_plan, max(timeline.step, first_step), last_step).copy()
    if plan.shape[1] > 1 and plan[0, 0] < timeline.step:
        plan[:, 0] = (timeline.step, np.interp(timeline.step, *timeline.lr_plan))
    return plan


def describe_x_axis(groups: Sequence[RunGroup], options: ChartOptions) -> dict[str, Any]:
    """Describe the x axis that all charts share, for assets/chart.js.

    `done` and `planned` are how far the runs have come and plan to go. `clock` is the first run's seconds by step.
    """
    done = 0.0
    planned = 0.0
    marks: list[ChartMark] = []
    for group in groups:
        for run, timeline in zip(group.runs, group.timelines, strict=True):
            branch_ends = [branch[0, -1] for series in timeline.series.values() for branch in series.abandoned]
            done = max(done, float(_steps_to_x(timeline, max([timeline.step, *branch_ends]), options)))
            planned = max(planned, done, float(_steps_to_x(timeline, _last_planned_step(timeline, run.live), options)))
        marks += _marks(group, group.color if len(groups) > 1 else MARK_COLOR, options)
    first_timeline = groups[0].timelines[0] if groups else Timeline()
    steps = np.linspace(0, max(first_timeline.step, 1), CLOCK_POINTS)
    clock = [steps.tolist(), first_timeline.seconds_at(steps).tolist()]
    return {"done": done, "planned": planned, "marks": [mark._asdict() for mark in sorted(marks)], "clock": clock}


def _marks(group: RunGroup, color: str, options: ChartOptions) -> Iterator[ChartMark]:
    """Yield a mark for each command and alert of a group's first run. A command that steers the run gets `color`."""
    summary = group.runs[0].summary
    timeline = group.timelines[0]
    accepted = [ack for ack in summary.acks if ack["ok"] and ack["s"] >= group.first_step]
    for ack in accepted[-MAX_MARKS:]:
        abandoned = ack.get("n") in summary.abandoned
        steers = (is_change(ack) or ack["a"] == "rollback") and not abandoned
        label = display.command(ack)
        if abandoned:
            label += " (abandoned)"
        x = float(_steps_to_x(timeline, ack["s"], options))
        yield ChartMark(x, group.label, color if steers else GREY, label, caption=steers)
    for alert in summary.alerts:
        x = float(_steps_to_x(timeline, alert.step, options))
        yield ChartMark(x, group.label, RED, alert.text, caption=False)


def _last_planned_step(timeline: Timeline, live: bool) -> float:
    return timeline.lr_plan[0].max(initial=0) if live else 0


def _steps_to_x(timeline: Timeline, steps: ArrayLike, options: ChartOptions) -> Array:
    return timeline.seconds_at(steps) if options.by_time else np.asarray(steps, dtype=float)
