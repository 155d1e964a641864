"""The range test: raise the rate a little at each step, and see where the loss falls and where it blows up."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dtrain.errors import Error
from dtrain.tools.output import drafted

LOWEST, HIGHEST, STEPS = 1e-6, 10.0, 140
SIGNATURE = b"Range test: try lr_initial"
_WINDOW = 9  # steps that the loss is smoothed over
_MARGIN = 10  # how far below the rate of the least loss the suggestion lies


def rate(step: int) -> float:
    return float(LOWEST * (HIGHEST / LOWEST) ** (step / (STEPS - 1)))


def smoothed(losses: list[float]) -> list[float]:
    """Centred on each step, so that smoothing does not move the least loss to a higher rate."""
    return [float(np.mean(losses[max(0, i - _WINDOW // 2) : i + _WINDOW // 2 + 1])) for i in range(len(losses))]


def is_over(losses: list[float]) -> bool:
    start = float(np.median(losses[: 2 * _WINDOW]))
    blown_up = len(losses) > 2 * _WINDOW and min(losses[-3:]) > start + 3 * abs(start)
    return len(losses) >= STEPS or not math.isfinite(losses[-1]) or blown_up


@dataclass(frozen=True)
class RangeTest:
    """What `Trainer.find_lr` returns: each step's rate and loss, and the path of their `plot`.

    `suggestion` is a value for `lr_initial`: a tenth of the rate at which the loss was least.
    """

    rates: list[float]
    losses: list[float]
    suggestion: float
    plot: Path

    @classmethod
    def of(cls, losses: list[float], plot: Path) -> "RangeTest":
        """From each step's loss. Raises Error if it never fell."""
        losses = [loss for loss in losses if math.isfinite(loss)]
        smooth = smoothed(losses)
        if len(losses) <= _WINDOW or (least := int(np.argmin(smooth))) < _WINDOW:
            raise Error(f"The loss did not fall at any rate from {LOWEST:g} up. Check the data's scale and the loss.")
        return cls([rate(step) for step in range(len(losses))], losses, float(f"{rate(least) / _MARGIN:.2g}"), plot)

    def draw(self) -> None:
        """Write the plot, as a page that needs no network."""
        from bokeh.embed import file_html
        from bokeh.models.ranges import Range1d
        from bokeh.plotting import figure

        smooth = smoothed(self.losses)
        low, high = min(self.losses), max(self.losses[: 2 * _WINDOW])
        chart = figure(
            title=f"Range test: try lr_initial = {self.suggestion:g}",
            x_axis_type="log",
            x_axis_label="learning rate",
            y_axis_label="training loss",
            y_range=Range1d(start=low - 0.05 * (high - low), end=high + 0.5 * (high - low)),
            tooltips=[("rate", "@x{0.00e}"), ("loss", "@y")],
            width=800,
            height=450,
        )
        chart.line(self.rates, self.losses, color="#b9c4d4", legend_label="each step")
        chart.line(self.rates, smooth, color="#2563eb", line_width=2.5, legend_label="smoothed")
        chart.vspan([self.suggestion], color="#d97706", line_dash="dashed", line_width=2, legend_label="suggestion")
        chart.legend.location = "bottom_left"
        with drafted(self.plot, SIGNATURE) as draft:
            draft.write_text(file_html(chart, "inline", "Range test"), encoding="utf-8")

    def __str__(self) -> str:
        return (
            f"The loss was least near a rate of {self.suggestion * _MARGIN:g}, in {len(self.rates)} steps from"
            f" {LOWEST:g} to {self.rates[-1]:.2g}.\nTry --lr_initial {self.suggestion:g}\nThe plot is in {self.plot}"
        )
