"""The rate, the momentum and the live settings: a pure function of the settings, the step and the changes made."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python
from torch.optim import Optimizer

from dtrain import curves, optim
from dtrain.config.resolve import Config
from dtrain.config.sources import DEFAULT, OPTIMIZER
from dtrain.errors import ConfigError
from dtrain.link.messages import Command

# The settings that the curves are laid out from. They change only between starts.
SHAPING = ("lr_initial", "lr_minimal", "lr_curve", "momentum_curve", "max_ep", "max_steps")
_KEYS = {"lr_initial": "lr", "momentum": "momentum", "beta1": "betas", "weight_decay": "weight_decay"}


class _Knob:
    """One setting, as a key in the optimizers' groups. Each group keeps the multiple of it that it was built with."""

    def __init__(self, setting: str, optimizers: Iterable[Optimizer], config: Config, ours: bool) -> None:
        self.key = _KEYS[setting]
        self.multiple = f"{self.key}_multiple"
        self.optimizers = [optimizer for optimizer in optimizers if self.key in optimizer.param_groups[0]]
        if not self.optimizers:
            return
        wanted, first = config.ctx[setting], self.optimizers[0]
        built = [self.read(group) for group in self.groups()]
        default = self.read(first.defaults) if self.key in first.defaults else None
        given = config.origin(setting) != DEFAULT and wanted is not None
        if (wanted in built and (given or ours)) or (ours and wanted == default):
            base = wanted
        else:  # the user's own value holds unless the setting is given
            base = default if default and default in built else next(filter(None, built), 0.0)
            if not given:
                config.adopt(setting, base, OPTIMIZER)
        for group, value in zip(self.groups(), built, strict=True):
            group[self.multiple] = value / base if base else group.get(self.multiple, 1.0)

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def read(self, group: Mapping[str, Any]) -> float:
        return float(group["betas"][0] if self.key == "betas" else group[self.key])

    def write(self, value: float) -> None:
        for group in self.groups():
            scaled = value * group[self.multiple]
            group[self.key] = (scaled, *group["betas"][1:]) if self.key == "betas" else scaled


class Controls:
    """The one place that writes to the optimizers' groups."""

    def __init__(
        self,
        config: Config,
        optimizers: Mapping[str, Optimizer],
        per_epoch: int | None,
        function: Callable[[int], float] | None,
    ) -> None:
        if function is not None and config.ctx.lr_curve:
            raise config.mistake("lr_curve", "the estimator's build_curve gives the rate, so this would be ignored")
        self._config, self._per_epoch, self._function = config, per_epoch, function
        ours = any(map(optim.is_ours, optimizers.values()))
        knobs = {setting: _Knob(setting, optimizers.values(), config, ours) for setting in _KEYS}
        self._knobs = {setting: knob for setting, knob in knobs.items() if knob.optimizers}
        self._momenta = [setting for setting in ("momentum", "beta1") if setting in self._knobs]
        if config.ctx.momentum_curve and not self._momenta:
            raise config.mistake("momentum_curve", "the optimizer has no momentum")
        self._group_counts = [(optimizer, len(optimizer.param_groups)) for optimizer in optimizers.values()]
        self.lr = math.nan  # as last written
        self.restart([])
        for curve in self._momentum.values():
            self._check_momentum(curve, 0)

    def restart(self, changes: Iterable[tuple[int, Command]]) -> None:
        """Forget all changes, and make these."""
        self._values, self.ctx = dict(self._config.values), self._config.ctx
        self._changes: list[tuple[int, Command]] = []
        self._written: list[tuple[dict[str, Any], float]] = []
        self._lay_out()
        for step, command in changes:
            self.apply(step, command)

    def follow(self, function: Callable[[int], float]) -> None:
        """Take the rate from a function of the step, whatever the settings say."""
        self._function = function
        self._lay_out()

    def check(self, step: int, command: Command) -> Command:
        """The change as it will be recorded. Raises ConfigError with the reason if it cannot be made."""
        key, value = command.key, command.val
        if key == "lr":
            if float(str(value)) < self.ctx.lr_minimal:
                raise ConfigError(f"{value} is below lr_minimal, {self.ctx.lr_minimal}")
            self._curve.through(step, float(str(value)))
        if command.a == "scale" and not 1e-100 < self._scale * float(str(value)) < 1e100:
            raise ConfigError("the rate has been scaled out of all range; use reset")
        if key is None or key == "lr":
            return command
        schema = self._config.schema
        if key == "momentum" and self._momenta == ["beta1"]:
            key = "beta1"
        if key not in schema or not schema[key].live:
            live = ", ".join(["lr", *(name for name, declared in schema.items() if declared.live)])
            problem = "cannot change while the run goes on" if key in self._values else "is not a setting"
            raise ConfigError(f"{key} {problem}; these can be set: {live}")
        if key in _KEYS and key not in self._knobs:
            raise ConfigError(f"the optimizer has no {key}")
        try:
            value = schema[key].check(schema[key].from_text(value) if isinstance(value, str) else value)
            self._config.frozen(self._values | {key: value})
            if key in self._momentum:
                self._check_momentum(self._momentum_from(value).through(step, value), step)
        except ValueError as error:
            raise ConfigError(f"{key} = {command.val}: {error}") from None
        return Command.read({"a": "set", "key": key, "val": to_jsonable_python(value), "id": command.id})

    def apply(self, step: int, command: Command) -> None:
        self._changes.append((step, command))
        self._stale = True
        if command.key not in (None, "lr") and command.key in self._config.schema:
            self._values[command.key] = self._config.schema[command.key].check(command.val)
            self.ctx = self._config.frozen(self._values)
        if command.key in SHAPING:
            self._lay_out()
        else:
            self._bend(step, command)

    def _lay_out(self) -> None:
        ctx = self.ctx
        limits = [ctx.max_steps, self._per_epoch and ctx.max_ep and self._per_epoch * ctx.max_ep]
        self.extent = curves.Extent(self._per_epoch, min(filter(None, limits), default=None))
        self._configured: curves.Curve = (
            curves.Function(self._function)
            if self._function
            else curves.Segments(curves.parse(ctx.lr_curve), ctx.lr_initial, self.extent)
        )
        self._floor, self._stale = ctx.lr_minimal, True
        self._bend(0, Command(a="reset"))
        self._momentum = {setting: self._momentum_from(ctx[setting]) for setting in self._momenta if ctx.momentum_curve}
        for step, command in self._changes:
            self._bend(step, command)

    def _momentum_from(self, initial: float) -> curves.Curve:
        return curves.Segments(curves.parse(self.ctx.momentum_curve), initial, self.extent, "momentum_curve")

    def _check_momentum(self, curve: curves.Curve, first: int) -> None:
        last = max(first, self.extent.total or 0)
        for step in range(first, last + 1, (last - first) // 1000 + 1):
            if not 0 <= curve(step) < 1:
                raise ConfigError(f"momentum_curve would reach {curve(step):g} at step {step}, outside 0 to below 1")

    def _bend(self, step: int, command: Command) -> None:
        value: Any = command.val
        if command.a == "reset" or command.key in ("lr_initial", "lr_curve"):
            self._curve, self._scale = self._configured, float(self.ctx.scaled_for or 1)
        elif command.a == "scale":
            self._scale *= value
        elif command.key == "lr":
            self._curve = self._curve.through(step, value / self._scale)
        elif command.key in self._momentum:
            curve = self._momentum_from(value)
            self._momentum[command.key] = curve.through(step, value) if step else curve

    def rate(self, step: int) -> float:
        return max(self._curve(step) * self._scale, self._floor)

    def write(self, step: int) -> None:
        """Give the optimizers their values for the step that follows `step` finished ones."""
        for group, lr in self._written:
            if group["lr"] != lr:
                raise ConfigError(
                    f"Something set an optimizer's lr to {group['lr']}, and dtrain would overwrite it. In place of a"
                    ' scheduler use lr_curve or build_curve, and in a hook trainer.command("lr", ...).'
                )
        for optimizer, count in self._group_counts:
            if len(optimizer.param_groups) != count:
                raise ConfigError(
                    "A parameter group was added in mid-run, and could not be resumed. Build the optimizer with all"
                    " its groups, and thaw layers with requires_grad_(True)."
                )
        lr = self.rate(step)
        if self._stale:
            for setting, knob in self._knobs.items():
                knob.write(self.ctx[setting] or 0.0)
        if self._stale or lr != self.lr:
            self.lr, self._stale = lr, False
            self._knobs["lr_initial"].write(lr)
            self._written = [(group, group["lr"]) for group in self._knobs["lr_initial"].groups()]
        for setting, curve in self._momentum.items():
            self._knobs[setting].write(curve(step))
