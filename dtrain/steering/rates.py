"""The learning rate and the momentum, as functions of the settings, the step and the changes made."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dtrain import curves
from dtrain.config.opt import Frozen
from dtrain.errors import ConfigError
from dtrain.link.messages import Command
from dtrain.steering.schedulers import SchedulerCurve


class Rates:
    """The curves that the settings lay out, and that commands bend. `momenta` name the settings that follow one."""

    def __init__(
        self, ctx: Frozen, epochs: curves.Extent, function: Callable[[int], float] | None, momenta: Sequence[str]
    ) -> None:
        in_steps = ctx.max_ep and (epochs.per_epoch or ctx.max_ep % 1)  # a fraction of a stream cannot be told
        limits = [ctx.max_steps, in_steps and epochs.step_at(curves.Length(ctx.max_ep, "epoch"), "max_ep")]
        self.extent = replace(epochs, total=min(filter(None, limits), default=None))
        self._ctx, self._floor = ctx, ctx.lr_minimal
        self._configured: curves.Curve = (
            curves.Function(
                function, ctx.lr_initial / function.first_rate if isinstance(function, SchedulerCurve) else 1
            )
            if function
            else curves.Segments(curves.parse(ctx.lr_curve), ctx.lr_initial, self.extent)
        )
        self.bend(0, Command(a="reset"))
        self.momentum = {setting: self._momentum_from(0, ctx[setting]) for setting in momenta if ctx.momentum_curve}
        if isinstance(function, SchedulerCurve) and function.cycles_momentum:
            self.momentum = dict.fromkeys(momenta, curves.Function(function.momentum))

    def lr(self, step: int) -> float:
        """For the step that follows `step` finished ones."""
        return max(self._curve(step) * self._scale, self._floor)

    def bend(self, step: int, command: Command) -> None:
        value: Any = command.val
        if command.a == "reset" or command.key in ("lr_initial", "lr_curve"):
            self._curve, self._scale = self._configured, float(self._ctx.scaled_for or 1)
        elif command.a == "scale":
            self._scale *= value
        elif command.key == "lr":
            self._curve = self._curve.through(step, value / self._scale)
        elif command.key in self.momentum:
            self.momentum[command.key] = self._momentum_from(step, value)

    def check(self, step: int, command: Command) -> None:
        """Raises ConfigError if the curves cannot be bent so."""
        value: Any = command.val
        if command.key == "lr":
            if value < self._floor:
                raise ConfigError(f"{value} is below lr_minimal, {self._floor}")
            self._curve.through(step, value)
        elif command.a == "scale" and not 1e-100 < self._scale * value < 1e100:
            raise ConfigError("the rate has been scaled out of all range; use reset")
        elif command.key in self.momentum and not self._ctx.momentum_curve:
            raise ConfigError("the scheduler cycles the momentum")
        elif command.key in self.momentum:
            curve, last = self._momentum_from(step, value), max(step, self.extent.total or 0)
            for at in range(step, last + 1, (last - step) // 1000 + 1):
                if not 0 <= curve(at) < 1:
                    raise ConfigError(f"momentum_curve would reach {curve(at):g} at step {at}, outside 0 to below 1")

    def _momentum_from(self, step: int, value: float) -> curves.Curve:
        curve = curves.Segments(curves.parse(self._ctx.momentum_curve), value, self.extent, "momentum_curve")
        return curve.through(step, value) if step else curve
