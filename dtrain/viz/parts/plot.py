"""The Bokeh plot that every chart is drawn on. It starts empty: assets/chart.js fills it, and alone changes it."""

# Bokeh's stubs lack most of `bokeh.models` and reject arguments that it documents.
# mypy: disable-error-code="attr-defined, name-defined, arg-type"

import math

from bokeh import models
from bokeh.core.properties import value
from bokeh.models.glyphs import Glyph, Patches

from dtrain.viz.parts.charts import GREY

FONT = "Inter, system-ui, sans-serif"


def blank_plot() -> models.Plot:
    """Make a plot with axes and empty layers. What the browser changes in it is never sent back."""
    plot = models.Plot(
        x_range=models.Range1d(),
        y_range=models.Range1d(),
        sizing_mode="stretch_both",
        min_border_left=56,
        min_border_right=16,
        toolbar_location=None,
        background_fill_color=None,
        border_fill_color=None,
        outline_line_color=None,
        frame_align=False,
    )
    _add_axes(plot)
    _add_layers(plot)
    for model in plot.references():
        model.syncable = False
    return plot


def _add_axes(plot: models.Plot) -> None:
    for dimension, side in enumerate(("below", "left")):
        axis = models.LinearAxis(
            ticker=models.FixedTicker(),
            axis_line_color=None,
            major_tick_line_color=None,
            major_tick_out=0,
            major_label_text_color=GREY,
            major_label_text_font=FONT,
            major_label_text_font_size="11px",
        )
        plot.add_layout(axis, side)
        plot.add_layout(models.Grid(axis=axis, dimension=dimension, grid_line_color=GREY, grid_line_alpha=0.16))


def _add_layers(plot: models.Plot) -> None:
    """Add the renderers that assets/chart.js fills by name, from the bottom layer to the top."""
    stroke = {"xs": "xs", "ys": "ys", "line_color": "color", "line_width": "width", "line_alpha": "alpha"}
    caption = {"text_font": value(FONT), "text_font_size": "10px", "text_color": "color"}
    layers: dict[str, tuple[str, Glyph]] = {  # the names of each layer's columns, and its glyph
        "bands": (
            "xs ys color",
            Patches(xs="xs", ys="ys", fill_color="color", fill_alpha=0.18, line_color=None),
        ),
        "marks": ("x color", models.VSpan(x="x", line_color="color", line_alpha=0.45, line_dash=[2, 3])),
        "plans": ("xs ys color width alpha", models.MultiLine(line_dash=[5, 4], **stroke)),
        "lines": ("xs ys color width alpha", models.MultiLine(line_join="round", **stroke)),
        "points": (
            "x y color marker size",
            models.Scatter(x="x", y="y", marker="marker", size="size", fill_color="color", line_color="color"),
        ),
        "captions": (
            "x y color text",
            models.Text(x="x", y="y", text="text", angle=math.pi / 2, x_offset=-3, **caption),
        ),
    }
    for name, (columns, glyph) in layers.items():
        plot.add_glyph(models.ColumnDataSource({column: [] for column in columns.split()}), glyph, name=name)
