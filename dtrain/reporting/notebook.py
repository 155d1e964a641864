"""A progress bar and curves in a notebook's cell, as HTML that needs no widgets and is saved with the notebook."""

import math
import sys
from html import escape
from operator import itemgetter
from time import monotonic
from typing import Any

from dtrain.link import display
from dtrain.link.messages import RESERVED, Message
from dtrain.link.view import View, pop_after_step

REDRAW_SECONDS = 1.0
MAX_POINTS = 400  # of a curve. Beyond it, every other one is dropped.
MAX_CHARTS = 3
PHASE_BY_KIND = {"tb": "train", "tm": "valid"}
COLORS = {"train": "#3b7dd8", "valid": "#e08a1e"}

# A chart's plotting area, in pixels.
LEFT = 48
TOP = 22
WIDTH = 230
HEIGHT = 110
RIGHT = LEFT + WIDTH
BOTTOM = TOP + HEIGHT

Points = list[tuple[int, float]]  # each a step and a value


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. IPython is not imported to find out."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")


class Curves(View):
    """Collects the points of each metric, thinned to what a small chart shows."""

    def clear(self) -> None:
        super().clear()
        self.by_metric: dict[str, dict[str, Points]] = {}  # and by phase

    def _add(self, messages: list[Message]) -> None:
        for message in messages:
            if phase := PHASE_BY_KIND.get(message["t"]):
                for name, value in message.items():
                    if name not in RESERVED and math.isfinite(value):
                        self._append(name, phase, (message["s"], value))

    def _append(self, name: str, phase: str, point: tuple[int, float]) -> None:
        curve = self.by_metric.setdefault(name, {}).setdefault(phase, [])
        curve.append(point)
        if len(curve) > MAX_POINTS:
            del curve[1:-1:2]

    def _rewind(self, step: int, cause: Message) -> None:
        for phases in self.by_metric.values():
            for curve in phases.values():
                pop_after_step(curve, step, itemgetter(0))


class NotebookView:
    """Draws a run's progress bar and curves into one output of a cell, and updates that in place."""

    def __init__(self) -> None:
        self._curves = Curves()
        self._display_handle: Any = None
        self._last_draw_time = -math.inf

    def add(self, message: Message) -> None:
        self._curves.add([message])

    def draw(self, step: int, total: int | None, status: str, force: bool) -> None:
        """Redraw with `status` beside the bar. Without `force`, do so at most once in REDRAW_SECONDS."""
        from IPython.display import display as show

        if not force and monotonic() - self._last_draw_time < REDRAW_SECONDS:
            return
        self._last_draw_time = monotonic()
        curves = self._curves.by_metric
        names = [name for name, phases in curves.items() if name == "loss" or "valid" in phases][:MAX_CHARTS]
        charts = "".join(_svg_chart(name, curves[name], total or step) for name in names)
        bar_attributes = f' value="{step}" max="{total}"' if total else ""
        html = f"<div><progress{bar_attributes}></progress> {escape(status)}</div>{charts}"
        bundle = {"text/html": html, "text/plain": status}
        if self._display_handle is None:
            self._display_handle = show(bundle, raw=True, display_id=True)
        else:
            self._display_handle.update(bundle, raw=True)


def _svg_chart(name: str, curves: dict[str, Points], steps: int) -> str:
    """A metric's chart as SVG, with a curve for each phase and an x axis that ends at `steps`."""
    values = [value for curve in curves.values() for _, value in curve]
    if not values:
        return ""
    low = min(values)
    high = max(values)
    legend = "".join(
        f'<tspan dx="8" fill="{COLORS[phase]}">{phase} {display.number(curve[-1][1])}</tspan>'
        for phase, curve in curves.items()
        if curve
    )
    parts = [
        f'<text x="{LEFT}" y="{TOP - 8}"><tspan font-weight="bold">{escape(name)}</tspan>{legend}</text>',
        f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="currentColor" opacity="0.4"/>',
        f'<text x="{LEFT - 4}" y="{TOP + 8}" text-anchor="end">{display.number(high)}</text>',
        f'<text x="{LEFT - 4}" y="{BOTTOM}" text-anchor="end">{display.number(low)}</text>',
        f'<text x="{RIGHT}" y="{BOTTOM + 14}" text-anchor="end">step {steps:,}</text>',
    ]
    for phase, curve in curves.items():
        coordinates = [
            f"{LEFT + WIDTH * step / max(steps, 1):.1f},{BOTTOM - HEIGHT * (value - low) / (high - low or 1):.1f}"
            for step, value in curve
        ]
        line = " ".join(coordinates[:1] + coordinates)  # so that a single point shows as a dot
        style = f'fill="none" stroke="{COLORS[phase]}" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"'
        parts.append(f'<polyline points="{line}" {style}/>')
    size = f'width="{RIGHT + 12}" height="{BOTTOM + 20}"'
    return f'<svg {size} font-size="11" font-family="sans-serif" fill="currentColor">{"".join(parts)}</svg>'
