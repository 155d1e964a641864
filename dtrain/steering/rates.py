"""The learning rate and the momentum, as functions of the settings, the step and the changes made."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dtrain import curves
from dtrain.config.opt import Frozen
from dtrain.errors import ConfigError
from dtrain.link.messages import Command
from dtrain.steering.own_rates import OwnRates
from dtrain.steering.schedulers import SchedulerCurve

_MIN_SCALE = 1e-100
_MAX_SCALE = 1e100
_MOMENTUM_CHECKS = 1000  # about as many steps of a new momentum curve are tested


class Rates:
    """The curves of the learning rate and the momentum, as the settings lay them out and commands change them.

    `function` is what `build_curve` returned, if anything. `momenta` names the momentum settings of the optimizers.
    With `own`, the user's code sets the rates, and the curve multiplies them.
    """

    def __init__(
        self,
        ctx: Frozen,
        epochs: curves.Extent,
        function: Callable[[int], float] | None,
        momenta: Sequence[str],
        own: OwnRates | None = None,
    ) -> None:
        self._own = own
        self._is_given_outright = function is not None
        self.extent = replace(epochs, total=total_steps(ctx, epochs))
        self._ctx = ctx
        self._scheduler = function if isinstance(function, SchedulerCurve) else None
        self._min_lr = ctx.lr_minimal
        self._configured_curve = self._build_lr_curve(function)
        self._reset_lr()
        self.momentum: dict[str, curves.Curve] = {}  # by setting, for those that follow a curve
        if ctx.momentum_curve:
            self.momentum = {setting: self._momentum_curve(0, ctx[setting]) for setting in momenta}
        if isinstance(function, SchedulerCurve) and function.cycles_momentum:
            self.momentum = dict.fromkeys(momenta, curves.Function(function.momentum))

    def _build_lr_curve(self, function: Callable[[int], float] | None) -> curves.Curve:
        ctx = self._ctx
        if isinstance(function, SchedulerCurve):
            return curves.Function(function, ctx.lr_initial / function.initial_lrs[function.lead])
        if function:
            return curves.Function(function, 1)
        return curves.Segments(curves.parse(ctx.lr_curve), ctx.lr_initial, self.extent)

    def _reset_lr(self) -> None:
        self._curve = self._configured_curve
        self._scale = float(self._ctx.scaled_for or 1)
        self._set_at: int | None = None  # the step of the `lr` command in force

    def lr(self, step: int) -> float:
        """The learning rate of the step that follows `step` finished ones. Own rates are taken to stay as they are."""
        rate = self._steered_curve(step)
        return self._own.in_effect(rate) if self._own else rate

    def _steered_curve(self, step: int) -> float:
        return max(self._curve(step) * self._scale, self._min_lr)

    def before_step(self, step: int) -> None:
        """Have any own rates multiplied for the step that follows `step` finished ones."""
        if self._own:
            self._own.before_step(self._steered_curve(step), step if self._is_given_outright else self._set_at)

    def values(self, step: int) -> dict[str, float]:
        """The value at `step` of each setting that follows a curve."""
        values = {"lr_initial": self.lr(step)}
        for setting, curve in self.momentum.items():
            values[setting] = curve(step)
        return values

    def values_by_group(self, step: int) -> dict[str, Sequence[float]]:
        """Likewise for each of a scheduler's groups. Steering multiplies all their rates by one factor."""
        scheduler = self._scheduler
        if scheduler is None:
            return {}
        assert isinstance(self._curve, curves.Function)
        lead_lr = scheduler.initial_lrs[scheduler.lead]
        lrs = [
            max(lr * self._curve.factor * self._scale, self._min_lr * (initial / lead_lr))
            for lr, initial in zip(scheduler.lrs(step), scheduler.initial_lrs, strict=True)
        ]
        momenta = dict.fromkeys(self.momentum, scheduler.momenta(step)) if scheduler.cycles_momentum else {}
        return {"lr_initial": lrs, **momenta}

    def apply_command(self, step: int, command: Command) -> None:
        """Change the curves from `step` on, as a command says. A command that concerns neither has no effect."""
        value: Any = command.val
        if command.a == "reset" or command.key in ("lr_initial", "lr_curve"):
            self._reset_lr()
        elif command.a == "scale":
            self._scale *= value
        elif command.key == "lr":
            self._curve = self._curve.through(step, value / self._scale)
            self._set_at = step
        elif command.key in self.momentum:
            self.momentum[command.key] = self._momentum_curve(step, value)

    def validate_command(self, step: int, command: Command) -> None:
        """Raise ConfigError if a command cannot be applied to the curves at `step`."""
        value: Any = command.val
        if command.key == "lr":
            if value < self._min_lr:
                raise ConfigError(f"{value} is below lr_minimal, {self._min_lr}")
            self._curve.through(step, value)  # raises if the curve cannot pass through that point
        elif command.a == "scale" and not _MIN_SCALE < self._scale * value < _MAX_SCALE:
            raise ConfigError("the rate has been scaled out of all range; use reset")
        elif command.key in self.momentum:
            self._check_momentum(step, value)

    def _check_momentum(self, step: int, value: float) -> None:
        if not self._ctx.momentum_curve:
            raise ConfigError("the scheduler cycles the momentum")
        curve = self._momentum_curve(step, value)
        last_step = max(step, self.extent.total or 0)
        for later in range(step, last_step + 1, (last_step - step) // _MOMENTUM_CHECKS + 1):
            if not 0 <= curve(later) < 1:
                raise ConfigError(f"momentum_curve would reach {curve(later):g} at step {later}, outside 0 to below 1")

    def _momentum_curve(self, step: int, value: float) -> curves.Curve:
        """The configured momentum curve, made to have `value` at `step`."""
        curve = curves.Segments(curves.parse(self._ctx.momentum_curve), value, self.extent, "momentum_curve")
        return curve.through(step, value) if step else curve


def total_steps(ctx: Frozen, epochs: curves.Extent) -> int | None:
    """The run's length by `max_steps` and `max_ep`, or None if neither tells it."""
    limits = [ctx.max_steps]
    # For a fraction of a stream of unknown length, which cannot be told, `step_at` raises the error.
    if ctx.max_ep and (epochs.per_epoch or ctx.max_ep % 1):
        limits.append(epochs.step_at(curves.Length(ctx.max_ep, "epoch"), "max_ep"))
    return min(filter(None, limits), default=None)
