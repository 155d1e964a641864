"""The charts of a page, with their shared x axis and the options above them."""

# Bokeh's stubs lack most of `bokeh.models` and reject arguments that it documents.
# mypy: disable-error-code="attr-defined, name-defined, arg-type"

from collections.abc import Callable, Sequence
from typing import Any

from bokeh import events, models
from bokeh.core.validation import silence
from bokeh.core.validation.warnings import EMPTY_LAYOUT

from dtrain.viz.chart import GREY, Chart, Line, Spec
from dtrain.viz.curves import MAX_CHARTS, Shown, Trace, View, metric_charts, monitor_charts, system_charts

SECTIONS = ("metrics", "monitors", "system")
MAX_LEGEND = 6

silence(EMPTY_LAYOUT)  # a section is empty until its first message


class Board:
    """Sends the browser an outline of what is in view, and a finer one after each zoom."""

    def __init__(self, buckets: int, style: Callable[[models.UIElement], None], served: bool) -> None:
        self.view = View(buckets)
        self.charts: dict[tuple[str, Spec], Chart] = {}
        self._style, self._served = style, served
        self._shown: Sequence[Shown] = ()
        self._focus: Shown | None = None
        # Unzoomed, the learning rate shows the whole plan and the others only the steps done.
        self._done, self._planned = models.Range1d(), models.Range1d()
        self._cursor = models.Span(dimension="height", line_color=GREY, line_alpha=0.6, syncable=False)
        self._sections = {name: models.Column(name=name) for name in SECTIONS}

        ranges = {"ranges": [self._done, self._planned]}
        self._link_zoom = models.CustomJS(args=ranges, code="dtrain.zoom(ranges, cb_obj.x0, cb_obj.x1)")
        self._link_unzoom = models.CustomJS(args=ranges, code="dtrain.unzoom(ranges)")
        self._smoothing = models.Slider(start=0, end=0.99, step=0.01, value=self.view.smoothing, title="Smoothing")
        self._smoothing.update(width=160, styles={"margin-right": "14px"})
        self._axis = models.RadioButtonGroup(labels=["Step", "Time"], active=0)
        self._log_loss = models.Toggle(label="Log loss")
        self._unzoom = models.Button(label="Reset zoom", disabled=served)
        self._unzoom.js_on_click(self._link_unzoom)
        options: list[models.UIElement] = [self._unzoom]
        if served:
            options[:0] = [self._smoothing, self._axis, self._log_loss]
            self._smoothing.on_change("value_throttled", self._on_option)
            self._axis.on_change("active", self._on_option)
            self._log_loss.on_change("active", self._on_option)
            self._unzoom.on_click(self._on_zoom)
        self.roots = [models.Row(children=options, name="options", css_classes=["bar"]), *self._sections.values()]

    def show(self, shown: Sequence[Shown], focus: Shown | None) -> None:
        self._shown, self._focus = shown, focus
        self._set_ranges()
        marks = list(self.view.marks(shown))
        layouts = {
            "metrics": metric_charts(shown, self._log_loss.active),
            "monitors": monitor_charts(shown, focus) if focus else {},
            "system": system_charts(shown, focus) if focus else {},
        }
        old, self.charts = self.charts, {}
        for section, layout in layouts.items():
            for spec, curves in list(layout.items())[:MAX_CHARTS]:
                chart = self.charts[section, spec] = old.get((section, spec)) or self._build(spec)
                lines = [line for curve in curves for line in self.view.lines(curve, alone=len(shown) == 1)]
                lines.sort(key=lambda line: line.alpha)  # faint ones behind
                legend = self._legend(curves, lines)
                chart.draw(lines, marks if section == "metrics" else [], legend)
            cards = [chart.card for key, chart in self.charts.items() if key[0] == section]
            classes = ["grid", section, f"of-{len(cards)}"]
            self._sections[section].update(children=cards, css_classes=classes, visible=bool(cards))

    def _legend(self, curves: list[Trace], lines: list[Line]) -> list[tuple[str, str, str]]:
        # Runs are not listed: the run picker is their legend.
        names = {run.name for run, _, _ in self._shown} if len(self._shown) > 1 else set()
        named = [
            curve for curve in curves if curve.label not in names and (len(curves) > 1 or curve.label != curve.name)
        ]
        legend = [(curve.label, curve.color, "solid") for curve in named if len(named) <= MAX_LEGEND]
        if any(line.dashed for line in lines):
            legend.append(("planned", curves[0].color if len(curves) == 1 else GREY, "dashed"))
        if any(line.abandoned for line in lines):
            legend.append(("abandoned", GREY, "solid"))
        return legend

    def _set_ranges(self) -> None:
        done = planned = 0.0
        for _, history, _ in self._shown:
            tips = [branch[0, -1] for series in history.series.values() for branch in series.abandoned]
            done = max(done, float(self.view.x(history, max([history.step, *tips]))))
            planned = max(planned, float(self.view.x(history, history.plan[0].max(initial=0))))
        for x_range, end in ((self._done, done), (self._planned, max(done, planned))):
            whole = -0.01 * end, 1.015 * end or 1
            start, end = self.view.zoom or whole
            x_range.update(start=start, end=end, reset_start=whole[0], reset_end=whole[1])

    def _build(self, spec: Spec) -> Chart:
        chart = Chart(spec, self._planned if spec.captions else self._done, self.view.by_time, self._cursor)
        chart.plot.js_on_event(events.RangesUpdate, self._link_zoom)
        chart.plot.js_on_event(events.DoubleTap, self._link_unzoom)
        if self._served:
            chart.plot.on_event(events.RangesUpdate, self._on_zoom)
            chart.plot.on_event(events.DoubleTap, self._on_zoom)
        self._style(chart.card)
        return chart

    def _on_zoom(self, event: events.Event) -> None:
        self.view.zoom = None
        if isinstance(event, events.RangesUpdate) and event.x0 is not None and event.x1 is not None:
            self.view.zoom = event.x0, event.x1
        self._unzoom.disabled = self.view.zoom is None
        self.show(self._shown, self._focus)

    def _on_option(self, attr: str, old: Any, new: Any) -> None:
        self.view.smoothing = self._smoothing.value
        if self.view.by_time != bool(self._axis.active):
            self.view.by_time, self.view.zoom, self._unzoom.disabled = not self.view.by_time, None, True
            self.charts = {}
        self.show(self._shown, self._focus)
