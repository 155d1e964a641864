"""One chart: draws lines and marks that it is given, and knows nothing of runs."""

# Bokeh's stubs lack most of `bokeh.models` and reject arguments that it documents.
# mypy: disable-error-code="attr-defined, name-defined, arg-type"

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from bokeh import models
from bokeh.core.properties import value

from dtrain.link import display
from dtrain.viz import markup
from dtrain.viz.series import Array, Points

HEIGHT = 230
GREY = "#8a92a3"  # the canvas cannot follow the page's colour scheme, so this suits both
RED = "#e5484d"
FONT = "Inter, system-ui, sans-serif"


@dataclass
class Line:
    points: Points
    color: str
    label: str = ""  # without one, hovering passes it over
    width: float = 1.75
    alpha: float = 1.0
    dashed: bool = False
    dots: bool = False
    abandoned: bool = False


class Mark(NamedTuple):
    x: float
    color: str
    label: str
    caption: bool  # whether the label is worth writing on a chart that has captions


class Spec(NamedTuple):
    """What cannot change once a chart is built."""

    title: str
    log: bool = False
    from_zero: bool = False
    captions: bool = False


class Chart:
    """All lines share one renderer, so runs can come and go without a change to the page's models."""

    def __init__(self, spec: Spec, x_range: models.Range1d, by_time: bool, cursor: models.Span) -> None:
        self.spec = spec
        self.lines = _source(f"lines of {spec.title}", "xs ys color label width alpha")
        self.plans = _source(f"plans of {spec.title}", "xs ys color label width alpha")
        self.dots = _source(f"dots of {spec.title}", "x y color")
        self.gaps = _source(f"gaps of {spec.title}", "x y color label")  # values that the y axis has no place for
        self.marks = _source(f"marks of {spec.title}", "x color label caption")
        self._y_range = models.Range1d(start=1, end=10)
        self._x_range, self._log_ticker = x_range, models.FixedTicker()
        self._heading = markup.div("heading")
        self.plot = self._build_plot(by_time, cursor)
        self.card = models.Column(children=[self._heading, self.plot], css_classes=["card", "chart"])

    def draw(self, lines: Sequence[Line], marks: Sequence[Mark], legend: Sequence[tuple[str, str, str]]) -> None:
        """`legend` holds a label, a colour and a dash for each entry."""
        self._heading.text = markup.render("heading", self.spec.title, legend)
        solid, dashed, dots, heights = [], [], [], []
        abandoned_heights: list[Array] = []
        gaps: dict[float, float] = {}
        for line in lines:
            x, y = line.points
            placed = np.isfinite(y) & (y > 0) if self.spec.log else np.isfinite(y)
            row = x, np.where(placed, y, np.nan), line.color, line.label, line.width, line.alpha
            if line.dashed:
                dashed.append(row)
                # On a log axis, the last steps of a ramp to zero would flatten all the rest.
                heights.append(np.sort(y[placed])[placed.sum() // 30 :])
                continue
            solid.append(row)
            (abandoned_heights if line.abandoned else heights).append(y[placed])
            gaps = dict(line.points[:, ~placed].T.tolist()) | gaps  # a raw line comes before its smoothed one
            if line.dots or placed.sum() == 1:
                dots += [(*point, line.color) for point in line.points[:, placed].T.tolist()]
        _fill(self.lines, solid)
        _fill(self.plans, dashed)
        _fill(self.dots, dots)
        _fill(
            self.gaps,
            [
                (x, 0.03 if y <= 0 else 0.97, GREY if math.isfinite(y) else RED, display.number(y))
                for x, y in gaps.items()
            ],
        )
        _fill(self.marks, self._captioned(marks))
        low, high = self._extent(heights, abandoned_heights)
        self._y_range.update(start=low, end=high)
        if self.spec.log:
            self._log_ticker.ticks = log_ticks(low, high)

    def _captioned(self, marks: Sequence[Mark]) -> list[tuple[float, str, str, str]]:
        """Leaves out the captions that would overlap a later one."""
        room = (float(self._x_range.end) - float(self._x_range.start)) / 30
        rows, last = [], math.inf
        for x, color, label, caption in sorted(marks, key=lambda mark: (mark.x, mark.caption))[::-1]:
            caption = caption and self.spec.captions and last - x > room
            last = x if caption else last
            rows.append((x, color, label, label[:24] if caption else ""))
        return rows[::-1]

    def _extent(self, heights: list[Array], abandoned: list[Array]) -> tuple[float, float]:
        """Abandoned branches get only some room, so that one that blew up does not flatten the rest."""
        values, others = (np.concatenate([[], *group]).clip(-1e250, 1e250) for group in (heights, abandoned))
        if self.spec.log:
            values, others = np.log10(values.clip(1e-250)), np.log10(others.clip(1e-250))
        if len(values) and (room := np.ptp(values) / 2):
            others = others.clip(values.min() - room, values.max() + room)
        values = np.append(values, others)
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        margin = (high - low) * 0.08 if high - low > abs(high) * 1e-9 else abs(high) * 0.1 or 1
        if self.spec.log:
            margin = max(margin, 0.35 - (high - low) / 2)  # enough for three ticks
            return 10 ** (low - margin), 10 ** (high + margin)
        return (0, high * 1.15 or 1) if self.spec.from_zero else (low - margin, high + margin)

    def _build_plot(self, by_time: bool, cursor: models.Span) -> models.Plot:
        plot = models.Plot(
            name=self.spec.title,
            x_range=self._x_range,
            y_range=self._y_range,
            y_scale=models.LogScale() if self.spec.log else models.LinearScale(),
            extra_y_ranges={"frame": models.Range1d()},
            extra_y_scales={"frame": models.LinearScale()},
            height=HEIGHT,
            sizing_mode="stretch_width",
            min_border_left=52,
            min_border_right=16,
            toolbar_location=None,
            background_fill_color=None,
            border_fill_color=None,
            outline_line_color=None,
            frame_align=False,
        )
        x_ticker = models.AdaptiveTicker(desired_num_ticks=5, min_interval=1)
        if by_time:
            x_ticker.update(base=60, mantissas=[1, 2, 5, 10, 15, 30], min_interval=0)
        y_ticker = self._log_ticker if self.spec.log else models.BasicTicker(desired_num_ticks=5)
        _add_axis(plot, "below", x_ticker, "duration" if by_time else "tick")
        _add_axis(plot, "left", y_ticker, "tick")
        self._add_glyphs(plot)

        zoom = models.BoxZoomTool(dimensions="width")
        plot.add_tools(zoom, models.CrosshairTool(overlay=cursor))
        plot.toolbar.active_drag = zoom
        shown = {"curves": [self.plans, self.lines], "gaps": self.gaps, "marks": self.marks}
        shown |= {"range": self._x_range, "byTime": by_time}
        plot.js_on_event("mousemove", models.CustomJS(args={"chart": shown}, code="dtrain.hover(chart, cb_obj.x)"))
        plot.js_on_event("mouseleave", models.CustomJS(code="dtrain.unhover()"))
        return plot

    def _add_glyphs(self, plot: models.Plot) -> None:
        in_frame = {"y_range_name": "frame"}
        line_style = {"line_color": "color", "line_width": "width", "line_alpha": "alpha"}
        caption_style = {"text_font": value(FONT), "text_font_size": "10px", "text_color": "color"}
        plot.add_glyph(self.marks, models.VSpan(x="x", line_color="color", line_alpha=0.45, line_dash=[2, 3]))
        plot.add_glyph(self.plans, models.MultiLine(xs="xs", ys="ys", line_dash=[5, 4], **line_style))
        plot.add_glyph(self.lines, models.MultiLine(xs="xs", ys="ys", line_join="round", **line_style))
        plot.add_glyph(self.dots, models.Scatter(x="x", y="y", size=5, fill_color="color", line_color=None))
        plot.add_glyph(self.gaps, models.Scatter(x="x", y="y", marker="x", size=7, line_color="color"), **in_frame)
        flag = models.Scatter(x="x", y=0.985, marker="inverted_triangle", size=8, fill_color="color", line_color=None)
        plot.add_glyph(self.marks, flag, **in_frame)
        if self.spec.captions:
            caption = models.Text(x="x", y=0.03, text="caption", angle=math.pi / 2, x_offset=-3, **caption_style)
            plot.add_glyph(self.marks, caption, **in_frame)


def log_ticks(low: float, high: float) -> list[float]:
    """Bokeh's own are evenly spaced in value, not on the axis, unless it spans more than two decades."""
    first, last = math.log10(low), math.log10(high)
    decades = last - first
    digits = (1, 2, 3, 5) if decades < 1 else (1, 2, 5) if decades < 2 else (1, 3) if decades < 3 else (1,)
    powers = range(math.floor(first), math.ceil(last) + 1, math.ceil(decades / 6))
    return [tick for power in powers for digit in digits if low <= (tick := float(f"{digit}e{power}")) <= high]


def _add_axis(plot: models.Plot, side: Literal["below", "left"], ticker: models.Ticker, script: str) -> None:
    """`script` names the function in page.js that words a tick."""
    axis = models.LinearAxis(
        ticker=ticker,
        formatter=models.CustomJSTickFormatter(code=f"return dtrain.{script}(tick)"),
        axis_line_color=None,
        major_tick_line_color=None,
        minor_tick_line_color=None,
        major_tick_out=0,
        major_label_text_color=GREY,
        major_label_text_font=FONT,
        major_label_text_font_size="11px",
    )
    plot.add_layout(axis, side)
    plot.add_layout(models.Grid(axis=axis, dimension=int(side == "left"), grid_line_color=GREY, grid_line_alpha=0.16))


def _source(name: str, columns: str) -> models.ColumnDataSource:
    return models.ColumnDataSource({column: [] for column in columns.split()}, name=name)


def _fill(source: models.ColumnDataSource, rows: Sequence[tuple[Any, ...]]) -> None:
    if rows or any(source.data.values()):
        source.data = {column: [row[index] for row in rows] for index, column in enumerate(source.data)}
