"""Which charts a page gets, and which series go on each."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

from dtrain.viz.runs.sources import RunSource
from dtrain.viz.runs.timeline import Timeline

PALETTE = ("#3e6ff4", "#f0801a", "#16a37f", "#d6409f", "#8e5ce6", "#0ea5c6", "#b59a0b", "#a1665e")
GREY = "#8a92a3"  # a canvas cannot follow the page's colour scheme, so these suit both
RED = "#e5484d"
MAX_CHARTS = 24  # in one section

# The title of each system chart, its field in `sys` messages, and the factor to the title's unit.
LOADS = (
    ("throughput, samples/s", "speed", 1),
    ("CPU, %", "cpu", 1),
    ("memory, GB", "memory", 1e-9),
    ("GPU, %", "gpu", 1),
)


class Subject(NamedTuple):
    """What has one colour on the charts: a run, or the seeds of one."""

    label: str
    color: str
    runs: tuple[RunSource, ...]
    timelines: tuple[Timeline, ...]


class Trace(NamedTuple):
    """One series of a subject."""

    subject: Subject
    kind: str
    name: str
    label: str
    color: str
    factor: float = 1

    @property
    def exists(self) -> bool:
        return any((self.kind, self.name) in timeline.series for timeline in self.subject.timelines)


class ChartSpec(NamedTuple):
    title: str
    scale: str = "linear"  # or log; from-zero; or loss, which is whichever the user chose
    planned: bool = False  # whether it reaches to the run's end, and names the commands


Section = dict[ChartSpec, list[Trace]]


def color(index: int) -> str:
    """A different one for each index."""
    if index < len(PALETTE):
        return PALETTE[index]
    channels = colorsys.hls_to_rgb((0.25 + 0.382 * (index - len(PALETTE))) % 1, (0.4, 0.62, 0.5)[index % 3], 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def sections(subjects: Sequence[Subject], focus: Subject | None) -> dict[str, Section]:
    """By their names in page.html."""
    suffix = f" · {focus.label}" if focus and [subject.runs for subject in subjects] != [focus.runs] else ""
    every = {
        "metrics": _metrics(subjects),
        "monitors": _monitors(focus, suffix) if focus else {},
        "system": _system(subjects, focus, suffix),
    }
    return {name: _existing(section) for name, section in every.items()}


def _existing(section: Section) -> Section:
    charts = [(spec, [trace for trace in traces if trace.exists]) for spec, traces in section.items()]
    return dict([(spec, traces) for spec, traces in charts if traces][:MAX_CHARTS])


def _metrics(subjects: Sequence[Subject]) -> Section:
    """One subject has training and validation on one chart. Several have a colour each, and two charts."""
    timelines = [timeline for subject in subjects for timeline in subject.timelines]
    names = [name for timeline in timelines for kind in ("tb", "tm") for name in timeline.names(kind) if name != "lr"]
    phases = (("tb", "train", PALETTE[0]), ("tm", "valid", PALETTE[1]))
    charts: Section = {}
    for name in dict.fromkeys(["loss", *sorted(names, key=lambda name: name.endswith("grad_norm"))]):
        scale = "loss" if name == "loss" else "linear"
        if len(subjects) == 1:
            charts[ChartSpec(name, scale)] = [Trace(subjects[0], kind, name, phase, hue) for kind, phase, hue in phases]
        else:
            charts |= {ChartSpec(f"{phase} {name}", scale): _each(subjects, kind, name) for kind, phase, _ in phases}
        if name == "loss":
            charts[ChartSpec("learning rate", "log", planned=True)] = _each(subjects, "tb", "lr")
    return charts


def _system(subjects: Sequence[Subject], focus: Subject | None, suffix: str) -> Section:
    charts = [(title, _each(subjects, "sys", name, factor)) for title, name, factor in LOADS]
    if focus:
        ranks = sorted((n for n in focus.timelines[0].names("sys") if n.startswith("rank ")), key=lambda n: (len(n), n))
        charts[1:1] = [
            (title + suffix, [Trace(focus, "sys", name, name, color(index), 1000) for index, name in enumerate(names)])
            for title, names in (("step, ms", ["compute", "data", "sync"]), ("work by rank, ms", ranks))
        ]
    return {ChartSpec(title, "from-zero"): traces for title, traces in charts}


def _monitors(focus: Subject, suffix: str) -> Section:
    """Series named group/member share their group's chart."""
    (timeline,) = focus.timelines
    groups: dict[str, list[str]] = {}
    for name in timeline.names("mon"):
        groups.setdefault(name.partition("/")[0], []).append(name)
    charts: Section = {}
    for group, names in groups.items():
        negative = any((timeline.series["mon", name].points[1] < 0).any() for name in names)
        charts[ChartSpec(group + suffix, "linear" if negative else "log")] = [
            Trace(focus, "mon", name, name.partition("/")[2] or name, color(index)) for index, name in enumerate(names)
        ]
    return charts


def _each(subjects: Sequence[Subject], kind: str, name: str, factor: float = 1) -> list[Trace]:
    if len(subjects) == 1:
        return [Trace(subjects[0], kind, name, name, PALETTE[0], factor)]
    return [Trace(subject, kind, name, subject.label, subject.color, factor) for subject in subjects]
