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

# The key in a parameter group that each live setting is written to.
GROUP_KEY_BY_SETTING = {"lr_initial": "lr", "momentum": "momentum", "beta1": "betas", "weight_decay": "weight_decay"}
# The options that no live setting gives. Of "betas", that is the second.
_UNSTEERED_KEYS = [key for key in optim.CONFIGURED_KEYS if key not in ("lr", "momentum", "weight_decay")]

ParamGroup = dict[str, Any]


class OptimizerGroups:
    """Writes the learning rate, momentum and weight decay to every parameter group.

    A group keeps the multiple of each that it was built with, as `lr_multiple` and so on.
    """

    def __init__(self, optimizers: Iterable[Optimizer], config: Config) -> None:
        self._group_counts = {optimizer: len(optimizer.param_groups) for optimizer in optimizers}
        self._optimizers_by_setting: dict[str, list[Optimizer]] = {}
        for setting, key in GROUP_KEY_BY_SETTING.items():
            if with_key := [optimizer for optimizer in self._group_counts if key in optimizer.param_groups[0]]:
                self._optimizers_by_setting[setting] = with_key
        self.settings = list(self._optimizers_by_setting)  # those that some optimizer has
        self.can_clip = not any(map(optim.needs_closure, self._group_counts))
        self._written: dict[str, float] = {}  # by setting
        self._written_lrs: list[tuple[ParamGroup, float]] = []

        built_by_dtrain = any(map(optim.is_built_from_settings, self._group_counts))
        for setting in self.settings:
            self._store_multiples(setting, config, built_by_dtrain)
        for optimizer in self._group_counts:
            for group in optimizer.param_groups:
                group.update({f"{key}_built": group[key] for key in _UNSTEERED_KEYS if key in group})

    def _store_multiples(self, setting: str, config: Config, built_by_dtrain: bool) -> None:
        """Note in each group how its option relates to the setting, which may take the optimizer's own value."""
        key = GROUP_KEY_BY_SETTING[setting]
        configured = config.ctx[setting]
        is_given = config.origin(setting) != DEFAULT and configured is not None
        defaults = self._optimizers_by_setting[setting][0].defaults
        default = _read_option(defaults, key) if key in defaults else None
        built_values = [_read_option(group, key) for group in self._groups(setting)]

        matches_a_group = configured in built_values and (is_given or built_by_dtrain)
        matches_the_default = built_by_dtrain and configured == default
        if matches_a_group or matches_the_default:
            base = configured
        else:
            base = default if default and default in built_values else next(filter(None, built_values), 0.0)
            if not is_given:  # the value in the user's optimizer holds unless the setting is given
                config.set_derived(setting, base, OPTIMIZER)

        for group, value in zip(self._groups(setting), built_values, strict=True):
            group[f"{key}_multiple"] = value / base if base else group.get(f"{key}_multiple", 1.0)
            if key != "lr":  # now, so that the first step overwrites nothing that a hook has set before it
                _write_option(group, key, (config.ctx[setting] or 0.0) * group[f"{key}_multiple"])

    def _groups(self, setting: str) -> list[ParamGroup]:
        return [group for optimizer in self._optimizers_by_setting[setting] for group in optimizer.param_groups]

    @property
    def lr(self) -> float:
        """The learning rate that was last written, before each group's multiple."""
        return self._written.get("lr_initial", math.nan)

    def invalidate_cache(self) -> None:
        """Make the next `write` write everything. Call it after the optimizers load a state, which makes new groups."""
        self._written = {}
        self._written_lrs = []

    def write(self, values: Mapping[str, float]) -> None:
        """Write the settings' `values`. Raises ConfigError if other code has changed the groups since the last call."""
        for group, lr in self._written_lrs:
            if group["lr"] != lr:
                raise ConfigError(
                    f"Something set an optimizer's lr to {group['lr']}, and dtrain would overwrite it. Return a"
                    ' scheduler from build_curve and never step it; in a hook, use trainer.command("lr", ...).'
                )
        for optimizer, count in self._group_counts.items():
            if len(optimizer.param_groups) != count:
                raise ConfigError(
                    "A parameter group was added in mid-run, and could not be resumed. Build the optimizer with all"
                    " its groups, and thaw layers with requires_grad_(True)."
                )
        if values == self._written:
            return
        for setting, value in values.items() - self._written.items():
            key = GROUP_KEY_BY_SETTING[setting]
            for group in self._groups(setting):
                scaled = value * group[f"{key}_multiple"]
                if key == "lr":
                    group[key] = scaled
                elif _steered_part(key, group[f"{key}_written"]) != scaled:  # otherwise a hook's value stays
                    _write_option(group, key, scaled)
        self._written = dict(values)
        self._written_lrs = [(group, group["lr"]) for group in self._groups("lr_initial")]


def restored_group(saved: ParamGroup, live: ParamGroup) -> ParamGroup:
    """A checkpoint's parameter group, but with the options that this start has built the `live` one with anew."""
    fallbacks = {key: value for key, value in live.items() if key.endswith("_written")}
    overrides = {key: value for key, value in live.items() if key.endswith(("_built", "_multiple")) or key == "lr"}
    group = fallbacks | saved | overrides
    for key in _UNSTEERED_KEYS:
        if key in live:
            built = live.get(f"{key}_built", live[key])
            if not _was_built_with(saved, key, built):
                group[key] = built
    for key in ("momentum", "betas", "weight_decay"):
        if key in live:
            source = saved if f"{key}_written" in saved else live  # the next step writes a setting that has changed
            group[key] = (source[key][0], *group[key][1:]) if key == "betas" else source[key]
    return group


def _was_built_with(group: ParamGroup, key: str, value: Any) -> bool:
    return f"{key}_built" in group and _unsteered_part(key, group[f"{key}_built"]) == _unsteered_part(key, value)


def _steered_part(key: str, value: Any) -> Any:
    """The part of an option that a live setting gives."""
    return value[0] if key == "betas" else value


def _unsteered_part(key: str, value: Any) -> Any:
    """The part of an option that no live setting gives."""
    return list(value[1:]) if key == "betas" else value


def _read_option(group: Mapping[str, Any], key: str) -> float:
    return float(_steered_part(key, group[key]))


def _write_option(group: ParamGroup, key: str, value: float) -> None:
    option = (value, *group[key][1:]) if key == "betas" else value
    group[key] = option
    group[f"{key}_written"] = option
