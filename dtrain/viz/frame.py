"""A frame: what a page shows at one moment, as parts that are named for their slots in assets/page.html."""

import json
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeVar

from dtrain.summaries import study_index
from dtrain.summaries.ranking import Ranking
from dtrain.summaries.table import RunRow, RunTable
from dtrain.viz import templates
from dtrain.viz.commands import CommandSender
from dtrain.viz.parts import charts, forks, lines, notices, panels, settings_forms, study, study_card, tree
from dtrain.viz.parts.charts import RunGroup, Trace
from dtrain.viz.runs import exhibits
from dtrain.viz.runs.index import RunIndex
from dtrain.viz.runs.sources import RunSource
from dtrain.viz.runs.timeline import Timeline
from dtrain.viz.view import ChartOptions, View

MAX_PICKED = 50  # the rows of the table that are drawn
BUCKETS = 512  # into which a line is downsampled: about one to a pixel
FILE_BUCKETS = 4096  # a file cannot fetch detail on a zoom, so it carries more
GROUPS_AT_FULL_DETAIL = 8  # from so many groups on, each line gets fewer buckets
LOAD_SECONDS = 0.1  # how long a frame waits for a run that was just picked
LAGGING_BYTES = 2_000_000  # with more of a journal unread, the page says that it is still reading

T = TypeVar("T")
Parts = dict[str, str]  # by name: HTML, or JSON for the page's scripts
PartChanges = dict[str, str | None]  # None removes a part


class Frame(NamedTuple):
    """All the parts of a page, and the number of Bokeh plots that they need."""

    parts: Parts
    chart_count: int


def diff_parts(old: Parts, new: Parts) -> PartChanges:
    """The changes that turn `old` into `new`."""
    removed: PartChanges = dict.fromkeys(old.keys() - new.keys())
    return removed | {name: part for name, part in new.items() if old.get(name) != part}


class FrameBuilder:
    """Builds one page's frames. Between frames it keeps the runs' timelines and colours, and caches costly parts.

    Without a `sender` the page is a static file, and has only what works without a server.
    """

    def __init__(self, index: RunIndex, sender: CommandSender | None) -> None:
        self._index = index
        self._sender = sender
        self._served = sender is not None
        self._timelines: dict[RunSource, Timeline] = {}
        self._color_indices: dict[str, int] = {}  # by the group's label
        self._cache: dict[Hashable, Any] = {}
        self._previous_cache: dict[Hashable, Any] = {}

    def build(self, view: View) -> Frame:
        self._previous_cache = self._cache
        self._cache = {}
        runs = self._index.by_name
        default_names = [run.name for run in self._index.default_runs()]
        focus_name = view.focus or next(iter(default_names), "")
        focus = runs.get(focus_name)
        picked_names = view.picked if view.picked is not None else sorted({*default_names, focus_name})
        table = RunTable(self._index.ranking(), view.mean_of_seeds)
        picked_rows = _rows_of_runs(table, picked_names)

        runs_by_label = {row.label: [runs[name] for name in row.names] for row in picked_rows[:MAX_PICKED]}
        shown_runs = [run for group_runs in runs_by_label.values() for run in group_runs]
        if focus:
            shown_runs.append(focus)
        self._load_timelines(shown_runs)
        groups = self._make_groups(runs_by_label, view.colors)

        parts = self._layout_parts(focus_name, picked_rows, groups)
        shows_the_only_run = len(runs) == 1 and focus and groups
        if runs and not shows_the_only_run:
            parts |= self._table_parts(table, view, groups, focus_name)
        parts |= self._study_parts(table.ranking)
        focus_group = None
        if focus:
            parts |= self._run_parts(focus) | self._form_parts(focus, view) | self._exhibit_parts(focus, view)
            focus_group = RunGroup(focus.name, "", (focus,), (self._timelines[focus],))
        else:
            parts["summary"] = templates.render("run.missing", focus_name, self._index.roots)
        sections = charts.build_sections(groups, focus_group)
        parts |= self._chart_parts(sections, groups, view.chart_options)
        return Frame(parts, chart_count=sum(map(len, sections.values())))

    def _cached(self, render: Callable[..., T], *arguments: Hashable, version: Hashable = None) -> T:
        """Return `render(*arguments)`, from the last frame if that had the same arguments and `version`."""
        key = (render, arguments, version)
        part: T = self._previous_cache[key] if key in self._previous_cache else render(*arguments)
        self._cache[key] = part
        return part

    def _load_timelines(self, runs: Sequence[RunSource]) -> None:
        """Keep the timelines of these runs in memory, and release the others."""
        previous = self._timelines
        self._timelines = {run: run.timeline() for run in runs}
        if self._timelines.keys() - previous.keys():
            self._index.catch_up(LOAD_SECONDS)

    def _make_groups(self, runs_by_label: dict[str, list[RunSource]], in_address: list[int]) -> list[RunGroup]:
        """Give each group a colour, which it keeps for as long as it is drawn. A new page has those of its address."""
        known = self._color_indices
        if not known and len(set(in_address)) == len(in_address):
            known = dict(zip(runs_by_label, in_address, strict=False))
        kept = {label: index for label, index in known.items() if label in runs_by_label and self._served}
        free = (index for index in count() if index not in kept.values())
        self._color_indices = {label: kept[label] if label in kept else next(free) for label in runs_by_label}
        drawn = [run for runs in runs_by_label.values() for run in runs]
        groups = []
        for label, runs in runs_by_label.items():
            timelines = tuple(self._timelines[run] for run in runs)
            color = charts.color_at(self._color_indices[label])
            first_step = min(forks.first_own_step(run, drawn) for run in runs)
            groups.append(RunGroup(label, color, tuple(runs), timelines, first_step))
        return groups

    def _layout_parts(self, focus_name: str, picked_rows: Sequence[RunRow], groups: Sequence[RunGroup]) -> Parts:
        run_names = list(self._index.by_name)
        picked_names = [name for row in picked_rows for name in row.names]
        lagging_runs = [run for run in self._timelines if run.unread_bytes > LAGGING_BYTES]
        indices = list(self._color_indices.values())
        colors = "" if indices == list(range(len(indices))) else ".".join(map(str, indices))
        return {
            "choice": json.dumps({"focus": focus_name, "picked": picked_names, "colors": colors}),
            "header": templates.render("layout.header", self._index.title, run_names, focus_name),
            "legend": templates.render("layout.legend", groups, len(picked_rows), len(run_names), self._served),
            "lagging": templates.render("layout.lagging", lagging_runs),
        }

    def _table_parts(self, table: RunTable, view: View, groups: Sequence[RunGroup], focus_name: str) -> Parts:
        """The table of runs and the study's charts.

        Each row is a part of its own, so that a sort, or one live run, does not send them all again.
        """
        sort = view.sort or table.default_sort
        listed_rows = table.select(sort, view.filter)
        colors = {group.label: group.color for group in groups}
        any_steered = any(row.steering for row in table.rows)
        run_states = tuple((run.name, run.state) for run in self._index.by_name.values())
        parts = {
            "table": templates.render("table.table", table, listed_rows, sort, any_steered, self._served),
            "states": self._cached(templates.render, "table.states", run_states),
        }
        for row in listed_rows:
            color = colors.get(row.label)
            in_focus = focus_name in row.names
            parts[f"row/{row.names[0]}"] = self._cached(
                templates.render, "table.row", row, table.metric, any_steered, self._served, color, in_focus
            )
        if comparison := study.choose_trials(table, {row.label for row in listed_rows}, focus_name):
            parts["study"] = self._cached(study.render, comparison)
        return parts

    def _study_parts(self, ranking: Ranking[RunSource]) -> Parts:
        """A card for each study."""
        cards = self._cached(study_card.describe_studies, ranking, tuple(self._index.roots))
        parts = {"study cards": templates.render("study_card.cards", [card.name for card in cards])}
        for card in cards:
            is_running = not card.progress.is_over and study_index.is_running(card.folder)
            parts[f"study card/{card.name}"] = self._cached(
                templates.render, "study_card.card", card, is_running, len(cards) == 1
            )
        return parts

    def _run_parts(self, run: RunSource) -> Parts:
        """The panels about the run in focus."""
        timeline = self._timelines[run]
        summary = run.summary
        title = run.name if len(self._index.by_name) > 1 else ""
        parts = {
            "summary": panels.render_overview(run, timeline, self._served),
            "alerts": templates.render("run.alerts", run),
            "notices": notices.render(run, timeline.step, self._served),
            "tree": tree.render(run, timeline.step, self._index.by_name.values(), self._served),
            "commands": self._cached(panels.render_commands, summary, title, version=summary.version),
            "settings": self._cached(
                panels.render_settings, summary, timeline.step, title, self._served, version=summary.version
            ),
        }
        if sender := self._sender:
            status = sender.latest_status(run)
            if status and status.place:
                parts[f"answer/{status.place}"] = templates.render("run.answer", run, status)
                status = None
            parts["controls"] = templates.render("run.controls", run, status, sender.results(run))
        return parts

    def _form_parts(self, run: RunSource, view: View) -> Parts:
        """The live settings of the run in focus, its forks, and if the user has opened it the form for a new one."""
        if not self._sender:
            return {}
        timeline = self._timelines[run]
        parts = {"forks": forks.render(run, self._index.by_name.values(), self._sender)}
        if run.takes_commands:
            parts["live settings"] = settings_forms.render_live_settings(run, timeline.step)
        if view.fork_at:
            status = self._sender.latest_status(run)
            answer = status if status and status.place == "try" else None
            parts["try"] = settings_forms.render_fork_form(run, timeline, view.fork_at, view.fork_settings, answer)
        return parts

    def _exhibit_parts(self, run: RunSource, view: View) -> Parts:
        by_name = self._timelines[run].gallery.by_name
        parts = {}
        for name, over_steps in by_name.items():
            exhibit = exhibits.nearest_to_step(over_steps, view.exhibit_steps.get(name))
            parts[f"exhibit/{name}"] = self._cached(templates.render, "exhibits.exhibit", exhibit)
            parts[f"exhibit step/{name}"] = f"step {exhibit.step:,}"
        parts["exhibits"] = templates.render("exhibits.gallery", by_name)
        return parts

    def _chart_parts(
        self, sections: dict[str, charts.Section], groups: Sequence[RunGroup], options: ChartOptions
    ) -> Parts:
        """The x axis, each section's cards, and a part for each trace with its lines."""
        parts = {"x axis": json.dumps(lines.describe_x_axis(groups, options))}
        buckets = BUCKETS if self._served else FILE_BUCKETS
        buckets //= 1 + len(groups) // GROUPS_AT_FULL_DETAIL
        single_group = len(groups) == 1
        for section_name, section in sections.items():
            cards = []
            for spec, traces in section.items():
                part_names = []
                for trace in traces:
                    part_name = f"trace/{section_name}/{spec.title}/{trace.label}"
                    parts[part_name] = self._cached(
                        _encode_lines, trace, options, buckets, single_group, version=trace.group.version
                    )
                    part_names.append(part_name)
                cards.append((spec, part_names, _legend_traces(traces)))
            parts[section_name] = templates.render("layout.charts", section_name, cards)
        return parts


def _rows_of_runs(table: RunTable, names: Sequence[str]) -> list[RunRow]:
    """The rows that hold the named runs, each once, in the order of the names."""
    row_by_name = {name: row for row in table.rows for name in row.names}
    return list(dict.fromkeys(row_by_name[name] for name in names if name in row_by_name))


def _legend_traces(traces: Sequence[Trace]) -> list[Trace]:
    """The traces that a chart's own legend names. Runs have the page's legend, and a lone trace may have the title."""
    not_runs = [trace for trace in traces if trace.label != trace.group.label]
    if len(traces) > 1 or any(trace.label != trace.name for trace in not_runs):
        return not_runs
    return []


def _encode_lines(trace: Trace, options: ChartOptions, buckets: int, single_group: bool) -> str:
    trace_lines = lines.build_lines(trace, options, buckets, single_group)
    return json.dumps([line.encode(trace.group.label) for line in trace_lines])
