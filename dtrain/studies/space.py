"""A study's search space: choices, ranges and seeds."""

import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from dtrain.config.secrets import first_secret
from dtrain.config.sources import GivenValue, Sources
from dtrain.errors import ConfigError, did_you_mean
from dtrain.summaries.table import SEED

MAX_GRID_POINTS = 10_000

_USAGE = "give choices, as in [0.01, 0.1], or a range, as in {log: [1e-4, 0.1]}, {linear: [0, 1]} or {int: [1, 8]}"
_STUDY_WIDE_SETTINGS = ("model_dir", "work_dir", "dashboard", "port", "time_limit", "best_metric", "best_mode")
_RESULT_COLUMNS = ("state", "reason", "step", "score", "spread", "count", "best", "run_dir")

Point = dict[str, Any]  # a value for each swept setting but the seed


class Range(NamedTuple):
    """An interval to search, with both ends included."""

    low: float
    high: float
    log: bool
    integer: bool


Axis = list[Any] | Range  # the values of one swept setting


class Space:
    """The swept settings, with their values validated. `entries` say where each was given.

    `keys` names them all. `axes` leaves out the seed, which is averaged over and has its values in `seeds`.
    """

    def __init__(self, entries: Iterable[GivenValue], sources: Sources) -> None:
        self.axes: dict[str, Axis] = {}
        self._sources = sources
        for entry in entries:
            key = self._resolve_key(entry)
            if isinstance(entry.value, Mapping):
                self.axes[key] = self._parse_range(key, entry)
            else:
                self.axes[key] = self._parse_choices(key, entry)
        if not self.axes:
            raise ConfigError("There is nothing to sweep. Add a [sweep] section, such as: lr_initial = [0.01, 0.1]")
        self.keys = list(self.axes)
        self.seeds: list[Point] = [{SEED: seed} for seed in self.axes.pop(SEED, [])] or [{}]

    @property
    def first_settings(self) -> Point:
        """The first choice or the low end of each axis, and the first seed."""
        return {key: axis[0] for key, axis in self.axes.items()} | self.seeds[0]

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
        if key in _STUDY_WIDE_SETTINGS:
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
        match list(entry.value.items()):
            case [("log" | "linear" | "int" as kind, [int() | float() as low, int() | float() as high])]:
                pass
            case _:
                raise entry.setting_error(_USAGE)
        if key == SEED:
            raise entry.setting_error("seeds are averaged over and never searched, so list them, as in [0, 1, 2]")
        if not low < high or (kind == "log" and low <= 0):
            raise entry.setting_error("a range goes from its least value to its greatest, and a log one starts above 0")
        ends = [self._validate_value(key, entry, end) for end in (low, high)]
        integer = kind == "int" or self._is_integer_setting(key)
        if not all(isinstance(end, int | float) and (not integer or end == int(end)) for end in ends):
            raise entry.setting_error("its ends should be whole numbers" if integer else "its ends should be numbers")
        return Range(low, high, log=kind == "log", integer=integer)

    def _is_integer_setting(self, key: str) -> bool:
        declared = self._sources.schema.get(key)
        return bool(declared and int in declared.types and float not in declared.types)
