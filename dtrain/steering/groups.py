"""The one place that writes to the optimizers' parameter groups.

Beside an option, a group holds the value that it was built with, as `eps_built`, or that dtrain last wrote, as
`momentum_written`. Any other value was set by the user's code. It is state, and holds until the option is given anew.

A group also holds its `group_index`, by which one that is new is told from a copy of an old one. One that
`add_param_group` has made in mid-run is marked as `added`, and all its options are state.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from dtrain import optim
from dtrain.config.config import Config
from dtrain.config.sources import DEFAULT, OPTIMIZER
from dtrain.errors import ConfigError
from dtrain.steering import own_rates
from dtrain.steering.schedulers import SchedulerCurve

# The key in a parameter group that each live setting is written to.
GROUP_KEY_BY_SETTING = {"lr_initial": "lr", "momentum": "momentum", "beta1": "betas", "weight_decay": "weight_decay"}
# The options that no live setting gives. Of "betas", that is the second.
_UNSTEERED_KEYS = [key for key in optim.CONFIGURED_KEYS if key not in ("lr", "momentum", "weight_decay")]

ParamGroup = dict[str, Any]


class OptimizerGroups:
    """Writes the learning rate, momentum and weight decay to every parameter group.

    A group keeps the multiple of each that it was built with, as `lr_multiple` and so on. One that is added later
    keeps the multiple that it had in its first step. `curve` is what `build_curve` returned. If that leaves the
    rates to the user's code, `own_rates` steers them, and none is written.
    """

    def __init__(self, optimizers: Iterable[Optimizer], config: Config, curve: object = None) -> None:
        self._optimizers = list(optimizers)
        self._optimizers_by_setting: dict[str, list[Optimizer]] = {}
        for setting, key in GROUP_KEY_BY_SETTING.items():
            if with_key := [optimizer for optimizer in self._optimizers if key in optimizer.param_groups[0]]:
                self._optimizers_by_setting[setting] = with_key
        self.settings = list(self._optimizers_by_setting)  # those that some optimizer has
        self.can_clip = not any(map(optim.needs_closure, self._optimizers))
        self.invalidate_cache()

        self._leaves_rates = curve is optim.OWN_RATES and "lr_initial" in self.settings
        built_by_dtrain = any(map(optim.is_built_from_settings, self._optimizers))
        for setting in self.settings:
            self._store_multiples(setting, config, built_by_dtrain)
        for optimizer in self._optimizers:
            _make_defaults_distinct(optimizer)
            for index, group in enumerate(optimizer.param_groups):
                group.update({f"{key}_built": group[key] for key in _UNSTEERED_KEYS if key in group}, group_index=index)
                group.pop("added", None)
        self._lead_multiple = self._choose_lead(curve) if isinstance(curve, SchedulerCurve) else 1.0
        self.own_rates = own_rates.OwnRates(self._optimizers_by_setting["lr_initial"]) if self._leaves_rates else None

    def _choose_lead(self, scheduler: SchedulerCurve) -> float:
        """Have the run's rate be that of the group built with `lr_initial`, or the first, and return its multiple."""
        multiples = [group["lr_multiple"] for group in self._groups("lr_initial")]
        multiple = 1.0 if 1.0 in multiples else next(filter(None, multiples))
        scheduler.lead = multiples.index(multiple)
        return multiple

    def _store_multiples(self, setting: str, config: Config, built_by_dtrain: bool) -> None:
        """Note in each group how its option relates to the setting, which may take the optimizer's own value."""
        key = GROUP_KEY_BY_SETTING[setting]
        configured = config.ctx[setting]
        is_given = config.origin(setting) != DEFAULT and configured is not None
        defaults = self._optimizers_by_setting[setting][0].defaults
        default = _read_option(defaults, key) if key in defaults else None
        built_values = [_read_option(group, key) for group in self._groups(setting)]
        if key == "lr" and self._leaves_rates:
            built_values = list(map(own_rates.built_rate, self._groups(setting)))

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
        return [group for optimizer in self._optimizers_by_setting.get(setting, ()) for group in optimizer.param_groups]

    @property
    def lr(self) -> float:
        """The learning rate that was last written, before each group's multiple."""
        return self._written.get("lr_initial", math.nan)

    def invalidate_cache(self) -> None:
        """Make the next `write` write everything. Call it after the optimizers load a state, which makes new groups."""
        self._written: Mapping[str, float] = {}  # by setting
        self._written_by_group: Mapping[str, Sequence[float]] = {}
        self._written_lrs: list[tuple[ParamGroup, float]] = []
        self._count = 0  # of the groups that were written to

    def write(self, values: Mapping[str, float], by_group: Mapping[str, Sequence[float]]) -> None:
        """Write the settings' `values`. Raises ConfigError if other code has changed a rate since the last call.

        `by_group` has, for the settings that a scheduler gives, the value of each group that it was built with.
        """
        for group, lr in self._written_lrs:
            if group["lr"] != lr:
                raise ConfigError(
                    f"Something set an optimizer's lr to {group['lr']}, and dtrain would overwrite it. Return a"
                    ' scheduler from build_curve and never step it; in a hook, use trainer.command("lr", ...).'
                )
        if "lr_initial" not in self._optimizers_by_setting:  # the optimizer finds its own rate, as AliG does
            values = {setting: value for setting, value in values.items() if setting != "lr_initial"}
        count = count_groups(self._optimizers)
        if count < self._count:
            raise ConfigError("A parameter group was removed in mid-run. Freeze it with requires_grad_(False) instead.")
        if count > self._count:
            self._store_multiples_of_added(values)
        elif values == self._written and by_group == self._written_by_group:
            return
        for setting, value in values.items():
            if count > self._count or setting in by_group or value != self._written.get(setting):
                self._write_setting(setting, value, by_group.get(setting, ()))
        self._count = count
        self._written = values
        self._written_by_group = by_group
        if not self._leaves_rates:
            self._written_lrs = [(group, group["lr"]) for group in self._groups("lr_initial")]

    def write_to_added(self) -> None:
        """Give this step's values to any group that has been added since they were written."""
        if self._written:
            self.write(self._written, self._written_by_group)

    def _write_setting(self, setting: str, value: float, scheduled: Sequence[float]) -> None:
        key = GROUP_KEY_BY_SETTING[setting]
        if key == "lr" and self._leaves_rates:
            return
        for index, group in enumerate(self._groups(setting)):
            if index < len(scheduled):
                scaled = scheduled[index] * (self._lead_multiple if key == "lr" else 1)
            else:
                scaled = value * group[f"{key}_multiple"]
            if key == "lr":
                group[key] = scaled
            elif _steered_part(key, group[f"{key}_written"]) != scaled:  # otherwise a hook's value stays
                _write_option(group, key, scaled)

    def _store_multiples_of_added(self, values: Mapping[str, float]) -> None:
        """Note in each new group how the options that it was given relate to the run's present `values`."""
        for optimizer in self._optimizers:
            mark_added_groups(optimizer)
        for setting, value in values.items():
            key = GROUP_KEY_BY_SETTING[setting]
            for group in self._groups(setting):
                if f"{key}_multiple" not in group:
                    _store_multiple(group, key, value)
                elif key != "lr" and f"{key}_written" not in group:
                    _write_option(group, key, value * group[f"{key}_multiple"])


def _store_multiple(group: ParamGroup, key: str, of_run: float) -> None:
    """Have a new group keep the ratio between an option that it was given and the run's value."""
    given = _read_option(group, key)
    if key == "lr" and given and not of_run:
        raise ConfigError(
            f"A parameter group was added with lr = {given:g} while the run's rate is 0, so it has no ratio to keep."
            ' In place of "lr", give the ratio, as in "lr_multiple": 0.1.'
        )
    group[f"{key}_multiple"] = given / of_run if of_run else float(bool(given))
    if key != "lr":  # counted as written, so that it holds until the setting changes
        scaled = of_run * group[f"{key}_multiple"]
        group[f"{key}_written"] = (scaled, *group[key][1:]) if key == "betas" else scaled


def count_groups(optimizers: Iterable[Optimizer]) -> int:
    count = 0
    for optimizer in optimizers:  # a loop, which at each step is quicker than `sum`
        count += len(optimizer.param_groups)
    return count


def _make_defaults_distinct(optimizer: Optimizer) -> None:
    """Replace the defaults by equal objects that no other code has, so that `is` tells an option that was left out."""
    for key in GROUP_KEY_BY_SETTING.values():
        default = optimizer.defaults.get(key)
        if isinstance(default, int | float):
            optimizer.defaults[key] = default + 0.0
        elif isinstance(default, tuple):
            optimizer.defaults[key] = (*default,)


def has_new_group(optimizer: Optimizer) -> bool:
    """Whether a group has been added that `mark_added_groups` has not seen."""
    groups = optimizer.param_groups
    return groups[-1].get("group_index") != len(groups) - 1


def mark_added_groups(optimizer: Optimizer) -> list[ParamGroup]:
    """Mark and return the groups that are new since the last call. An option that they left out is the run's."""
    new = []
    for index, group in enumerate(optimizer.param_groups):
        if group.get("group_index") == index:
            continue
        for inner in filter(lambda value: isinstance(value, Optimizer), vars(optimizer).values()):
            for key, default in inner.defaults.items():  # which a wrapper, such as SAM, does not fill in
                group.setdefault(key, default)
        if "group_index" in group:  # its options were copied from another group
            for key in [key for key in group if key.endswith(("_multiple", "_written", "_built"))]:
                del group[key]
        for key in GROUP_KEY_BY_SETTING.values():
            if key in optimizer.defaults and group.get(key) is optimizer.defaults[key]:
                group.setdefault(f"{key}_multiple", 1.0)
        group.update(group_index=index, added=True)
        new.append(group)
    return new


def restored_group(saved: ParamGroup, live: ParamGroup) -> ParamGroup:
    """A checkpoint's parameter group, but with the options that this start has built the `live` one with anew."""
    if saved.get("added"):
        return saved
    fallbacks = {key: value for key, value in live.items() if key.endswith("_written")}
    overrides = {key: value for key, value in live.items() if key.endswith(("_built", "_multiple")) or key == "lr"}
    if own_rates.FACTOR in live:
        del overrides["lr"]
        fallbacks |= {key: live[key] for key in (own_rates.FACTOR, own_rates.STATE) if key in live}
    fallbacks["group_index"] = live.get("group_index")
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
