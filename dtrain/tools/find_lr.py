"""The range test: raise the learning rate a little at each step, and see where the loss falls and where it blows up."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dtrain.errors import Error
from dtrain.tools.output import drafted

MIN_RATE = 1e-6
MAX_RATE = 10.0
MAX_STEPS = 140
SIGNATURE = b"Range test: try lr_initial"  # by which an earlier plot is recognised, and may be replaced
_WINDOW = 9  # steps that the loss is smoothed over
_MARGIN = 10  # the rate of the least loss, divided by this, is the suggestion
_INITIAL_STEPS = 2 * _WINDOW  # whose losses give the level that the test starts from
_DIVERGED_STEPS = 3  # in a row, with a loss far above that level, which end the test
_DIVERGED_RISE = 3  # how far above it, in multiples of the level


def rate_at(step: int) -> float:
    """The learning rate of a step, which grows geometrically from MIN_RATE to MAX_RATE."""
    return float(MIN_RATE * (MAX_RATE / MIN_RATE) ** (step / (MAX_STEPS - 1)))


def smoothed(losses: list[float]) -> list[float]:
    """A moving average that is centred on each step, so that it does not move the least loss to a higher rate."""
    return [float(np.mean(losses[max(0, i - _WINDOW // 2) : i + _WINDOW // 2 + 1])) for i in range(len(losses))]


def should_stop(losses: list[float]) -> bool:
    """Whether the test is over after the steps that gave these losses."""
    return len(losses) >= MAX_STEPS or not math.isfinite(losses[-1]) or _has_diverged(losses)


def _has_diverged(losses: list[float]) -> bool:
    if len(losses) <= _INITIAL_STEPS:
        return False
    initial = float(np.median(losses[:_INITIAL_STEPS]))
    return min(losses[-_DIVERGED_STEPS:]) > initial + _DIVERGED_RISE * abs(initial)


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
    def from_losses(cls, losses: list[float], plot: Path) -> "RangeTest":
        """Make the result from each step's loss. Raises Error if the loss never fell."""
        losses = [loss for loss in losses if math.isfinite(loss)]
        if not losses:
            raise Error("No step of the test gave a finite loss. It needs updates from the first step on.")
        best_step = int(np.argmin(smoothed(losses)))
        if best_step < _WINDOW:
            raise Error(f"The loss did not fall at any rate from {MIN_RATE:g} up. Check the data's scale and the loss.")
        rates = [rate_at(step) for step in range(len(losses))]
        suggestion = float(f"{rates[best_step] / _MARGIN:.2g}")  # rounded to two digits
        return cls(rates, losses, suggestion, plot)

    def write_plot(self) -> None:
        """Write the plot, as a page that needs no network."""
        from bokeh.embed import file_html
        from bokeh.models.ranges import Range1d
        from bokeh.plotting import figure

        smooth = smoothed(self.losses)
        low = min(self.losses)
        high = max(self.losses[:_INITIAL_STEPS])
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
            f" {MIN_RATE:g} to {self.rates[-1]:.2g}.\nTry --lr_initial {self.suggestion:g}\nThe plot is in {self.plot}"
        )
