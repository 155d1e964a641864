"""The one place that writes to the optimizers' parameter groups.

Beside an option, a group holds the value that it was built with, as `eps_built`, or that dtrain last wrote, as
`momentum_written`. Any other value was set by the user's code. It is state, and holds until the option is given anew.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from dtrain import optim
from dtrain.config.config import Config
from dtrain.config.sources import DEFAULT, OPTIMIZER
from dtrain.errors import ConfigError

KEYS = {"lr_initial": "lr", "momentum": "momentum", "beta1": "betas", "weight_decay": "weight_decay"}  # by setting
_UNSTEERED = [key for key in optim.AS_BUILT if key not in ("lr", "momentum", "weight_decay")]  # of betas, the second


class OptimizerGroups:
    """Owns the rate, momentum and decay in each group. A group keeps the multiple of each that it was built with."""

    def __init__(self, optimizers: Iterable[Optimizer], config: Config) -> None:
        self._counts = {optimizer: len(optimizer.param_groups) for optimizer in optimizers}
        having = {setting: [o for o in self._counts if key in o.param_groups[0]] for setting, key in KEYS.items()}
        self._optimizers = {setting: optimizers for setting, optimizers in having.items() if optimizers}
        self.settings = list(self._optimizers)  # those that some optimizer has
        self.can_clip = not any(map(optim.needs_closure, self._counts))
        self._written: dict[str, float] = {}
        self._rates: list[tuple[dict[str, Any], float]] = []
        ours = any(map(optim.is_ours, self._counts))
        for setting in self.settings:
            self._find_multiples(setting, config, ours)
        for group in (group for optimizer in self._counts for group in optimizer.param_groups):
            group.update({f"{key}_built": group[key] for key in _UNSTEERED if key in group})

    def _find_multiples(self, setting: str, config: Config, ours: bool) -> None:
        key, wanted, defaults = KEYS[setting], config.ctx[setting], self._optimizers[setting][0].defaults
        built = [_read(group, key) for group in self._groups(setting)]
        default = _read(defaults, key) if key in defaults else None
        given = config.origin(setting) != DEFAULT and wanted is not None
        if (wanted in built and (given or ours)) or (ours and wanted == default):
            base = wanted
        else:  # the user's own value holds unless the setting is given
            base = default if default and default in built else next(filter(None, built), 0.0)
            if not given:
                config.adopt(setting, base, OPTIMIZER)
        for group, value in zip(self._groups(setting), built, strict=True):
            group[f"{key}_multiple"] = value / base if base else group.get(f"{key}_multiple", 1.0)
            if key != "lr":  # now, so that the first step overwrites nothing that a hook has set before it
                _write(group, key, (config.ctx[setting] or 0.0) * group[f"{key}_multiple"])

    def _groups(self, setting: str) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers[setting] for group in optimizer.param_groups]

    @property
    def lr(self) -> float:
        """As last written."""
        return self._written.get("lr_initial", math.nan)

    def forget(self) -> None:
        """Call when the optimizers have loaded a state, which gives them new groups."""
        self._written, self._rates = {}, []

    def write(self, values: Mapping[str, float]) -> None:
        """`values` are by setting. Raises ConfigError if something else has changed the groups since the last call."""
        for group, lr in self._rates:
            if group["lr"] != lr:
                raise ConfigError(
                    f"Something set an optimizer's lr to {group['lr']}, and dtrain would overwrite it. Return a"
                    ' scheduler from build_curve and never step it; in a hook, use trainer.command("lr", ...).'
                )
        for optimizer, count in self._counts.items():
            if len(optimizer.param_groups) != count:
                raise ConfigError(
                    "A parameter group was added in mid-run, and could not be resumed. Build the optimizer with all"
                    " its groups, and thaw layers with requires_grad_(True)."
                )
        if values == self._written:
            return
        for setting, value in values.items() - self._written.items():
            key = KEYS[setting]
            for group in self._groups(setting):
                scaled = value * group[f"{key}_multiple"]
                if key == "lr":
                    group[key] = scaled
                elif _steered(key, group[f"{key}_written"]) != scaled:  # or a value that a hook has set stays
                    _write(group, key, scaled)
        self._written, self._rates = dict(values), [(group, group["lr"]) for group in self._groups("lr_initial")]


def restored_group(saved: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """A group of a checkpoint, but with the options that this start gives anew."""
    ours = {key: value for key, value in live.items() if key.endswith(("_built", "_multiple")) or key == "lr"}
    group = {key: value for key, value in live.items() if key.endswith("_written")} | saved | ours
    for key in (key for key in _UNSTEERED if key in live):
        built = live.get(f"{key}_built", live[key])
        if f"{key}_built" not in saved or _unsteered(key, saved[f"{key}_built"]) != _unsteered(key, built):
            group[key] = built
    for key in (key for key in ("momentum", "betas", "weight_decay") if key in live):
        source = saved if f"{key}_written" in saved else live  # the next step writes a setting that has changed
        group[key] = (source[key][0], *group[key][1:]) if key == "betas" else source[key]
    return group


def _steered(key: str, value: Any) -> Any:
    """The part of an option that a live setting gives."""
    return value[0] if key == "betas" else value


def _unsteered(key: str, value: Any) -> Any:
    return list(value[1:]) if key == "betas" else value


def _read(group: Mapping[str, Any], key: str) -> float:
    return float(_steered(key, group[key]))


def _write(group: dict[str, Any], key: str, value: float) -> None:
    group[key] = group[f"{key}_written"] = (value, *group[key][1:]) if key == "betas" else value
