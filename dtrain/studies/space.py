"""A study's search space: choices and ranges, and the seeds and folds that are averaged over."""

import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from dtrain.config.secrets import first_secret
from dtrain.config.settings import LENGTH_SETTINGS
from dtrain.config.sources import GivenValue, Sources
from dtrain.errors import ConfigError, did_you_mean
from dtrain.summaries.ranking import AVERAGED_SETTINGS

MAX_GRID_POINTS = 10_000

_USAGE = "give choices, as in [0.01, 0.1], or a range, as in {log: [1e-4, 0.1]}, {linear: [0, 1]} or {int: [1, 8]}"
_RANGE_KINDS = ("log", "linear", "int")
_STUDY_WIDE_SETTINGS = ("folds", "model_dir", "work_dir", "dashboard", "port", "time_limit", "best_metric", "best_mode")
_RESULT_COLUMNS = ("state", "reason", "step", "score", "spread", "count", "best", "run_dir", "run_dirs")

Point = dict[str, Any]  # a value for each axis


class Range(NamedTuple):
    """An interval to search, with both ends included."""

    low: float
    high: float
    log: bool
    integer: bool


Axis = list[Any] | Range  # the values of one swept setting


class Space:
    """The swept settings, with their values validated. `entries` say where each was given.

    `keys` names them all. The seed and the fold are averaged over, and `repeats` has each pair of their values. Every
    other setting is one of the `axes`, unless it is given by its entries, which are then axes such as "mix.web".
    """

    def __init__(self, entries: Iterable[GivenValue], sources: Sources) -> None:
        self.axes: dict[str, Axis] = {}
        self.keys: list[str] = []
        self._sources = sources
        self._entry_axes: dict[str, tuple[str, str]] = {}  # the setting and the entry that each such axis is
        for entry in entries:
            key = self._resolve_key(entry)
            if key not in self.keys:
                self.keys.append(key)
            if not isinstance(entry.value, Mapping):
                self.axes[key] = self._parse_choices(key, entry)
            elif dict in self._types_of(key):
                self._add_entry_axes(key, entry)
            else:
                self.axes[key] = self._parse_range(key, entry)
        if not self.axes:
            raise ConfigError("There is nothing to sweep. Add a [sweep] section, such as: lr_initial = [0.01, 0.1]")
        averaged = {key: self.axes.pop(key) for key in AVERAGED_SETTINGS if key in self.axes}
        self.repeats = [dict(zip(averaged, values, strict=True)) for values in product(*averaged.values())]

    def settings_at(self, point: Point) -> dict[str, Any]:
        """The values of the swept settings at a point."""
        settings: dict[str, Any] = {}
        for name, value in point.items():
            if name in self._entry_axes:
                key, entry = self._entry_axes[name]
                settings.setdefault(key, {})[entry] = value
            else:
                settings[name] = value
        return settings

    @property
    def first_settings(self) -> dict[str, Any]:
        """The settings at the first choice or the low end of each axis, with the first seed and fold."""
        return self.settings_at({name: axis[0] for name, axis in self.axes.items()}) | self.repeats[0]

    @property
    def steerable_axes(self) -> list[str]:
        """The axes along which a trial can be moved while it trains: the rate's, and those of live settings."""
        schema = self._sources.schema
        live = [key for key, declared in schema.items() if declared.live and key not in LENGTH_SETTINGS]
        settings = {name: self._entry_axes[name][0] if name in self._entry_axes else name for name in self.axes}
        return [name for name, axis in self.axes.items() if len(axis) > 1 and settings[name] in ("lr_initial", *live)]

    def grid(self, trials: int | None) -> list[Point] | None:
        """List every combination of values. Returns None if they are more than `trials`, and so need a search."""
        size: float = 1
        for key, axis in self.axes.items():
            if isinstance(axis, Range) and trials is None:
                raise ConfigError(f"{key} is a range, so say how many values to try, as in --trials 20.")
            size *= math.inf if isinstance(axis, Range) else len(axis)
        if trials is not None and size > trials:
            return None
        if size > MAX_GRID_POINTS:
            raise ConfigError(
                f"The grid has {size:,} points, over the limit of {MAX_GRID_POINTS:,}. Search it with --trials."
            )
        return [dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values())]

    def _resolve_key(self, entry: GivenValue) -> str:
        """Find the setting that an entry names, whatever its case, and check that it may be swept."""
        known = {name.lower(): name for name in self._sources}
        key = known.get(entry.key.lower())
        if not key:
            suggestion = self._sources.schema.suggest(entry.key)
            hint = f" Did you mean {suggestion}?" if suggestion else did_you_mean(entry.key, known)
            raise ConfigError(f"{entry.origin}: {entry.key} is not a setting.{hint}")
        if key in _STUDY_WIDE_SETTINGS and key not in self._sources.schema.shadowed:
            raise ConfigError(f"{entry.origin}: {key} belongs to the study as a whole, so it cannot be swept.")
        if key in _RESULT_COLUMNS:
            raise ConfigError(
                f"{entry.origin}: {key} is a column of the study's table. Rename the setting to sweep it."
            )
        return key

    def _validate_value(self, key: str, entry: GivenValue, value: Any) -> Any:
        """Validate one of an entry's values as the setting `key`, and return it in JSON's types."""
        validated = self._sources.value(GivenValue(key, value, entry.origin))
        if first_secret(key, validated):
            raise ConfigError(f"{entry.origin}: {key} is a secret, and a study stores the values that it sweeps.")
        return to_jsonable_python(validated)

    def _parse_choices(self, key: str, entry: GivenValue) -> list[Any]:
        """Validate a list of choices, and drop its duplicates."""
        is_collection = isinstance(entry.value, Iterable) and not isinstance(entry.value, str)
        values = list(entry.value) if is_collection else []
        if not values:
            raise entry.setting_error(_USAGE)
        choices = []
        for value in values:
            if hasattr(value, "item"):  # an element of an array or a tensor
                value = value.item()
            choice = self._validate_value(key, entry, value)
            if choice not in choices:
                choices.append(choice)
        return choices

    def _parse_range(self, key: str, entry: GivenValue) -> Range:
        kind, low, high = _read_range(entry.value, entry)
        if key in AVERAGED_SETTINGS:
            raise entry.setting_error("seeds and folds are averaged over and never searched, so list them: [0, 1, 2]")
        ends = [self._validate_value(key, entry, end) for end in (low, high)]
        types = self._types_of(key)
        integer = kind == "int" or (int in types and float not in types)
        if not all(isinstance(end, int | float) and (not integer or end == int(end)) for end in ends):
            raise entry.setting_error("its ends should be whole numbers" if integer else "its ends should be numbers")
        return Range(low, high, log=kind == "log", integer=integer)

    def _add_entry_axes(self, key: str, entry: GivenValue) -> None:
        """Add an axis for each entry of a setting that is a dict of numbers, as in {web: {log: [1, 9]}, books: 1}."""
        if not entry.value or entry.value.keys() <= set(_RANGE_KINDS):
            raise entry.setting_error("give each entry a range, choices or a value, as in {a: {log: [0.1, 10]}, b: 1}")
        axes: dict[str, Axis] = {}
        for name, values in entry.value.items():
            if isinstance(values, Mapping):
                kind, low, high = _read_range(values, entry)
                axes[name] = Range(low, high, log=kind == "log", integer=kind == "int")
            else:
                axes[name] = list(values) if isinstance(values, list | tuple) and values else [values]
        first = {name: axis[0] for name, axis in axes.items()}
        for name, axis in axes.items():
            for value in (axis.low, axis.high) if isinstance(axis, Range) else axis:
                self._validate_value(key, entry, first | {name: value})
            self.axes[f"{key}.{name}"] = axis
            self._entry_axes[f"{key}.{name}"] = key, name

    def _types_of(self, key: str) -> set[Any]:
        declared = self._sources.schema.get(key)
        return declared.types if declared else set()


def _read_range(given: Mapping[str, Any], entry: GivenValue) -> tuple[str, float, float]:
    """The kind and the ends of a range such as {log: [1e-4, 0.1]}, which is the entry's value or a part of it."""
    match list(given.items()):
        case [(kind, [int() | float() as low, int() | float() as high])] if kind in _RANGE_KINDS:
            pass
        case _:
            raise entry.setting_error(_USAGE)
    if not low < high or (kind == "log" and low <= 0):
        raise entry.setting_error("a range goes from its least value to its greatest, and a log one starts above 0")
    return kind, low, high
