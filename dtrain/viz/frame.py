"""What a page shows at one moment, as parts that are named for their places in assets/page.html."""

import json
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import NamedTuple

from dtrain.summaries.table import RunTable
from dtrain.viz import markup
from dtrain.viz.commands import CommandSender
from dtrain.viz.parts import charts, lines, panels, study, tree
from dtrain.viz.parts.charts import Subject, Trace
from dtrain.viz.runs import exhibits
from dtrain.viz.runs.index import RunIndex
from dtrain.viz.runs.sources import RunSource
from dtrain.viz.runs.timeline import Timeline
from dtrain.viz.view import Lens, View

MAX_PICKED = 50
BUCKETS = 512  # about one to a pixel
FILE_BUCKETS = 4096  # a file cannot fetch detail on a zoom, so it carries more
LOAD_SECONDS = 0.1  # how long a frame waits for a run that was just picked
LAGGING_BYTES = 2_000_000

Parts = dict[str, str]  # HTML, or JSON for the script


class Frame(NamedTuple):
    parts: Parts
    chart_count: int


def difference(old: Parts, new: Parts) -> dict[str, str | None]:
    """What turns `old` into `new`. None removes a part."""
    return dict.fromkeys(old.keys() - new.keys()) | {name: part for name, part in new.items() if old.get(name) != part}


class FrameBuilder:
    """Owns what one page keeps between frames: its runs' timelines and colours, and the parts that are dear to make.

    Without a `sender` the page is a file, and has only what works without a server.
    """

    def __init__(self, index: RunIndex, sender: CommandSender | None) -> None:
        self._index, self._sender = index, sender
        self._timelines: dict[RunSource, Timeline] = {}
        self._colors: dict[str, int] = {}  # a subject keeps its colour while it is drawn
        self._made: dict[Hashable, str] = {}
        self._made_before: dict[Hashable, str] = {}

    def build(self, view: View) -> Frame:
        self._made_before, self._made = self._made, {}
        runs = self._index.by_name
        foremost = [run.name for run in self._index.foremost()]
        focus_name = view.focus or next(iter(foremost), "")
        focus = runs.get(focus_name)
        wanted = view.picked if view.picked is not None else sorted({*foremost, focus_name})
        table = RunTable(list(runs.values()), view.mean_of_seeds)
        rows = {name: row for row in table.rows for name in row.names}
        picked_rows = list(dict.fromkeys(rows[name] for name in wanted if name in rows))
        groups = {row.label: [runs[name] for name in row.names] for row in picked_rows[:MAX_PICKED]}
        self._hold([*(run for group in groups.values() for run in group), *([focus] if focus else [])])
        subjects = self._subjects(groups)

        picked = [name for row in picked_rows for name in row.names]
        parts = {
            "choice": json.dumps({"focus": focus_name, "picked": picked}),
            "header": markup.render("layout.header", self._index.title, list(runs), focus_name),
            "legend": markup.render("layout.legend", subjects, len(picked_rows), len(runs), bool(self._sender)),
            "lagging": markup.render("layout.lagging", [r for r in self._timelines if r.unread_bytes > LAGGING_BYTES]),
        }
        if len(runs) > 1 or (runs and not (focus and subjects)):
            parts |= self._table_parts(table, view, subjects, focus_name)
        if focus:
            parts |= self._run_parts(focus) | self._exhibit_parts(focus, view)
        else:
            parts["summary"] = markup.render("run.missing", focus_name, self._index.roots)
        alone = Subject(focus.name, "", (focus,), (self._timelines[focus],)) if focus else None
        sections = charts.sections(subjects, alone)
        parts |= self._chart_parts(sections, subjects, view.lens)
        return Frame(parts, sum(map(len, sections.values())))

    def _reuse(self, make: Callable[..., str], *arguments: Hashable, version: Hashable = None) -> str:
        """`make(*arguments)`, unless the last frame had it."""
        key = make, arguments, version
        part = self._made[key] = self._made_before[key] if key in self._made_before else make(*arguments)
        return part

    def _hold(self, runs: Sequence[RunSource]) -> None:
        held, self._timelines = self._timelines, {run: run.timeline() for run in runs}
        if self._timelines.keys() - held.keys():
            self._index.catch_up(LOAD_SECONDS)

    def _subjects(self, groups: dict[str, list[RunSource]]) -> list[Subject]:
        kept = {label: index for label, index in self._colors.items() if label in groups}
        free = (index for index in count() if index not in kept.values())
        self._colors = {label: kept[label] if label in kept else next(free) for label in groups}
        return [
            Subject(label, charts.color(self._colors[label]), tuple(runs), tuple(self._timelines[run] for run in runs))
            for label, runs in groups.items()
        ]

    def _table_parts(self, table: RunTable, view: View, subjects: Sequence[Subject], focus: str) -> Parts:
        """Each row is a part of its own, so that a sort, or one live run, does not send them all again."""
        sort, served = view.sort or table.default_sort, bool(self._sender)
        listed = table.listed(sort, view.filter)
        colors = {subject.label: subject.color for subject in subjects}
        best = table.ranked[0] if table.ranked else None
        steered = any(row.steering for row in table.rows)
        states = tuple((run.name, run.state) for run in self._index.by_name.values())
        parts = {
            "table": markup.render("table.table", table, listed, sort, steered, served),
            "states": self._reuse(markup.render, "table.states", states),
        }
        for row in listed:
            marks = colors.get(row.label), row is best, focus in row.names
            arguments = row, table.metric, steered, served, *marks
            parts[f"row/{row.names[0]}"] = self._reuse(markup.render, "table.row", *arguments)
        passing = {row.label for row in listed}
        trials = tuple(study.StudyPoint.of(row) for row in table.ranked if row.label in passing)
        return parts | {"study": self._reuse(study.render, table.metric, trials)}

    def _run_parts(self, run: RunSource) -> Parts:
        timeline, summary, served = self._timelines[run], run.summary, bool(self._sender)
        title = run.name if len(self._index.by_name) > 1 else ""
        parts = {
            "summary": panels.overview(run, timeline, served),
            "alerts": markup.render("run.alerts", run),
            "tree": tree.render(run, timeline.step, self._index.by_name.values(), served),
            "commands": self._reuse(panels.commands, summary, title, version=summary.version),
            "settings": self._reuse(panels.settings, summary, timeline.step, title, served, version=summary.version),
        }
        if sender := self._sender:
            parts["controls"] = markup.render("run.controls", run, sender.latest(run), sender.results(run))
        return parts

    def _exhibit_parts(self, run: RunSource, view: View) -> Parts:
        gallery = self._timelines[run].gallery.by_name
        chosen = [exhibits.at_step(over_steps, view.exhibit_steps.get(name)) for name, over_steps in gallery.items()]
        parts = {f"exhibit/{one.name}": self._reuse(markup.render, "exhibits.exhibit", one) for one in chosen}
        parts |= {f"exhibit step/{one.name}": f"step {one.step:,}" for one in chosen}
        return parts | {"exhibits": markup.render("exhibits.gallery", gallery)}

    def _chart_parts(self, sections: dict[str, charts.Section], subjects: Sequence[Subject], lens: Lens) -> Parts:
        parts = {"x axis": json.dumps(lines.x_axis(subjects, lens))}
        buckets = (BUCKETS if self._sender else FILE_BUCKETS) // (1 + len(subjects) // 8)
        for name, section in sections.items():
            cards = []
            for spec, traces in section.items():
                keys = [f"trace/{name}/{spec.title}/{trace.label}" for trace in traces]
                for key, trace in zip(keys, traces, strict=True):
                    subject = trace.subject
                    version = *(timeline.version for timeline in subject.timelines), *(run.live for run in subject.runs)
                    parts[key] = self._reuse(_encode_lines, trace, lens, buckets, len(subjects) == 1, version=version)
                named = [trace for trace in traces if trace.label != trace.subject.label]  # runs have their own legend
                legend = named if len(traces) > 1 or any(trace.label != trace.name for trace in named) else []
                cards.append((spec, keys, legend))
            parts[name] = markup.render("layout.charts", name, cards)
        return parts


def _encode_lines(trace: Trace, lens: Lens, buckets: int, alone: bool) -> str:
    return json.dumps([line.encode(trace.subject.label) for line in lines.lines(trace, lens, buckets, alone)])
