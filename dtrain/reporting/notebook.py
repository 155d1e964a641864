"""A progress bar and curves in a notebook's cell, as HTML that needs no widgets and is saved with the notebook."""

import math
import sys
from html import escape
from operator import itemgetter
from time import monotonic
from typing import Any

from dtrain.link import display
from dtrain.link.messages import RESERVED, Message
from dtrain.link.view import View, abandon

REDRAW_SECONDS = 1.0
MAX_POINTS = 400  # of a curve. Beyond it, every other one is dropped.
MAX_CHARTS = 3
PHASES = {"tb": "train", "tm": "valid"}
COLORS = {"train": "#3b7dd8", "valid": "#e08a1e"}
LEFT, TOP, WIDTH, HEIGHT = 48, 22, 230, 110  # of a chart's plot, in pixels

Points = list[tuple[int, float]]


def in_notebook() -> bool:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")


class Curves(View):
    """Owns the points of each metric, thinned to what a small chart shows."""

    def clear(self) -> None:
        super().clear()
        self.by_metric: dict[str, dict[str, Points]] = {}  # and by phase

    def _add(self, messages: list[Message]) -> None:
        for message in messages:
            if phase := PHASES.get(message["t"]):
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
                abandon(curve, step, itemgetter(0))


class NotebookView:
    """Owns one output of a cell, and the curves that are drawn in it."""

    def __init__(self) -> None:
        self._curves = Curves()
        self._handle: Any = None
        self._drawn = -math.inf

    def add(self, kind: str, message: Message) -> None:
        self._curves.add([message])

    def draw(self, step: int, total: int | None, words: str, last: bool) -> None:
        from IPython.display import display as show

        if not last and monotonic() - self._drawn < REDRAW_SECONDS:
            return
        self._drawn = monotonic()
        curves = self._curves.by_metric
        names = [name for name, phases in curves.items() if name == "loss" or "valid" in phases][:MAX_CHARTS]
        charts = "".join(_chart(name, curves[name], total or step) for name in names)
        done = f' value="{step}" max="{total}"' if total else ""
        bundle = {"text/html": f"<div><progress{done}></progress> {escape(words)}</div>{charts}", "text/plain": words}
        if self._handle is None:
            self._handle = show(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def _chart(name: str, curves: dict[str, Points], steps: int) -> str:
    values = [value for curve in curves.values() for _, value in curve]
    if not values:
        return ""
    low, high, right, bottom = min(values), max(values), LEFT + WIDTH, TOP + HEIGHT
    legend = "".join(
        f'<tspan dx="8" fill="{COLORS[phase]}">{phase} {display.number(curve[-1][1])}</tspan>'
        for phase, curve in curves.items()
        if curve
    )
    parts = [
        f'<text x="{LEFT}" y="{TOP - 8}"><tspan font-weight="bold">{escape(name)}</tspan>{legend}</text>',
        f'<path d="M{LEFT} {TOP}V{bottom}H{right}" fill="none" stroke="currentColor" opacity="0.4"/>',
        f'<text x="{LEFT - 4}" y="{TOP + 8}" text-anchor="end">{display.number(high)}</text>',
        f'<text x="{LEFT - 4}" y="{bottom}" text-anchor="end">{display.number(low)}</text>',
        f'<text x="{right}" y="{bottom + 14}" text-anchor="end">step {steps:,}</text>',
    ]
    for phase, curve in curves.items():
        places = [
            f"{LEFT + WIDTH * step / max(steps, 1):.1f},{bottom - HEIGHT * (value - low) / (high - low or 1):.1f}"
            for step, value in curve
        ]
        line = " ".join(places[:1] + places)  # so that a single point shows as a dot
        style = f'fill="none" stroke="{COLORS[phase]}" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"'
        parts.append(f'<polyline points="{line}" {style}/>')
    size = f'width="{right + 12}" height="{bottom + 20}"'
    return f'<svg {size} font-size="11" font-family="sans-serif" fill="currentColor">{"".join(parts)}</svg>'
