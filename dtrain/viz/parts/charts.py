"""Which charts a page gets, and which series go on each.

A series is named by the kind of message that it comes from: "tb" for training batches, "tm" for validation metrics,
"mon" for monitors and "sys" for the system's load.
"""

import colorsys
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dtrain.viz.runs.sources import RunSource
from dtrain.viz.runs.timeline import Timeline

PALETTE = ("#3e6ff4", "#f0801a", "#16a37f", "#d6409f", "#8e5ce6", "#0ea5c6", "#b59a0b", "#a1665e")
GREY = "#8a92a3"  # a canvas cannot follow the page's colour scheme, so these suit both light and dark
RED = "#e5484d"
GOLDEN_ANGLE = 0.382  # as a fraction of the colour wheel; steps of it never come back to the same hue
MAX_CHARTS = 24  # in one section
MS_PER_SECOND = 1000

# The title of each system chart, its field in `sys` messages, and the factor to the title's unit.
SYSTEM_CHARTS = (
    ("throughput, samples/s", "speed", 1),
    ("CPU, %", "cpu", 1),
    ("memory, GB", "memory", 1e-9),
    ("GPU, %", "gpu", 1),
)

# The kind of message, the label and the colour of each phase's metrics.
PHASES = (("tb", "train", PALETTE[0]), ("tm", "valid", PALETTE[1]))


class RunGroup(NamedTuple):
    """The runs that are drawn as one, in one colour: a single run, or several that differ only in their seeds."""

    label: str
    color: str
    runs: tuple[RunSource, ...]
    timelines: tuple[Timeline, ...]  # one for each run
    first_step: int = 0  # from which it is drawn: a fork leaves the steps before its own to its parent

    @property
    def version(self) -> Hashable:
        """A value that changes whenever the group's lines may have."""
        return (*(timeline.version for timeline in self.timelines), *(run.live for run in self.runs))


class Trace(NamedTuple):
    """One series of a group, as a chart shows it."""

    group: RunGroup
    kind: str  # of message
    name: str
    label: str
    color: str
    factor: float = 1  # from the series' unit to the chart's

    @property
    def has_data(self) -> bool:
        return any((self.kind, self.name) in timeline.series for timeline in self.group.timelines)


class ChartSpec(NamedTuple):
    """How a chart is drawn. assets/chart.js reads these fields."""

    title: str
    scale: str = "linear"  # or "log", "from-zero", or "loss", which is linear or log as the user chooses
    planned: bool = False  # whether the chart reaches to the run's planned end, and has captions for the commands


Section = dict[ChartSpec, list[Trace]]


def color_at(index: int) -> str:
    """A distinct colour for each index: the palette's, and after those generated ones."""
    if index < len(PALETTE):
        return PALETTE[index]
    hue = (0.25 + GOLDEN_ANGLE * (index - len(PALETTE))) % 1
    lightness = (0.4, 0.62, 0.5)[index % 3]
    channels = colorsys.hls_to_rgb(hue, lightness, 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def build_sections(groups: Sequence[RunGroup], focus: RunGroup | None) -> dict[str, Section]:
    """Choose the page's charts, by the names of their sections in assets/page.html."""
    suffix = ""  # for the titles of the charts that show only the run in focus, where others show more
    if focus and [group.runs for group in groups] != [focus.runs]:
        suffix = f" · {focus.label}"
    sections = {
        "metrics": _metric_charts(groups),
        "monitors": _monitor_charts(focus, suffix) if focus else {},
        "system": _system_charts(groups, focus, suffix),
    }
    return {name: _drop_empty(section) for name, section in sections.items()}


def _drop_empty(section: Section) -> Section:
    """Leave out the traces and charts without data, and the charts beyond MAX_CHARTS."""
    charts: Section = {}
    for spec, traces in section.items():
        with_data = [trace for trace in traces if trace.has_data]
        if with_data and len(charts) < MAX_CHARTS:
            charts[spec] = with_data
    return charts


def _metric_charts(groups: Sequence[RunGroup]) -> Section:
    """One group has training and validation on one chart. Several have a colour each, and a chart for each phase."""
    charts: Section = {}
    by_source = _source_charts(groups[0]) if len(groups) == 1 else {}
    drawn_by_source = {trace.name for traces in by_source.values() for trace in traces}
    for name in _metric_names(groups):
        if name in drawn_by_source and not Trace(groups[0], "tm", name, "", "").has_data:
            continue
        scale = "loss" if name == "loss" else "linear"
        if len(groups) == 1:
            charts[ChartSpec(name, scale)] = [
                Trace(groups[0], kind, name, phase, color) for kind, phase, color in PHASES
            ]
        else:
            for kind, phase, _ in PHASES:
                charts[ChartSpec(f"{phase} {name}", scale)] = _trace_per_group(groups, kind, name)
        if name == "loss":
            charts[ChartSpec("learning rate", "log", planned=True)] = _trace_per_group(groups, "tb", "lr")
            charts |= by_source
    return charts


def _source_charts(group: RunGroup) -> Section:
    """The losses and the shares of the sources of a Mix, whose series are named as in web/loss and web/share."""
    sources = [name.removesuffix("/share") for name in group.timelines[0].names("tb") if name.endswith("/share")]
    return {
        ChartSpec(f"{metric} by source", scale): [
            Trace(group, "tb", f"{source}/{metric}", source, color_at(index)) for index, source in enumerate(sources)
        ]
        for metric, scale in (("loss", "loss"), ("share", "from-zero"))
    }


def _metric_names(groups: Sequence[RunGroup]) -> list[str]:
    """The metrics of all groups, with the loss first and gradient norms last."""
    timelines = [timeline for group in groups for timeline in group.timelines]
    names = [name for timeline in timelines for kind in ("tb", "tm") for name in timeline.names(kind) if name != "lr"]
    names.sort(key=lambda name: name.endswith("grad_norm"))
    return list(dict.fromkeys(["loss", *names]))


def _system_charts(groups: Sequence[RunGroup], focus: RunGroup | None, suffix: str) -> Section:
    """The throughput, then the step times of the run in focus, then the load on the machine."""
    throughput, *load = [
        (title, _trace_per_group(groups, "sys", name, factor)) for title, name, factor in SYSTEM_CHARTS
    ]
    timings = []
    if focus:
        ranks = [name for name in focus.timelines[0].names("sys") if name.startswith("rank ")]
        ranks.sort(key=lambda name: (len(name), name))  # so that "rank 2" comes before "rank 10"
        timings = [
            (f"step, ms{suffix}", _timing_traces(focus, ["compute", "data", "sync"])),
            (f"work by rank, ms{suffix}", _timing_traces(focus, ranks)),
        ]
    return {ChartSpec(title, "from-zero"): traces for title, traces in (throughput, *timings, *load)}


def _timing_traces(group: RunGroup, names: Sequence[str]) -> list[Trace]:
    return [Trace(group, "sys", name, name, color_at(index), MS_PER_SECOND) for index, name in enumerate(names)]


def _monitor_charts(focus: RunGroup, suffix: str) -> Section:
    """Series that are named prefix/label share their prefix's chart."""
    (timeline,) = focus.timelines
    names_by_prefix: dict[str, list[str]] = {}
    for name in timeline.names("mon"):
        names_by_prefix.setdefault(name.partition("/")[0], []).append(name)
    charts: Section = {}
    for prefix, names in names_by_prefix.items():
        has_negative = any((timeline.series["mon", name].points[1] < 0).any() for name in names)
        charts[ChartSpec(prefix + suffix, "linear" if has_negative else "log")] = [
            Trace(focus, "mon", name, name.partition("/")[2] or name, color_at(index))
            for index, name in enumerate(names)
        ]
    return charts


def _trace_per_group(groups: Sequence[RunGroup], kind: str, name: str, factor: float = 1) -> list[Trace]:
    if len(groups) == 1:
        return [Trace(groups[0], kind, name, name, PALETTE[0], factor)]
    return [Trace(group, kind, name, group.label, group.color, factor) for group in groups]
