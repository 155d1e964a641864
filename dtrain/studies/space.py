"""What a study varies: choices, ranges and seeds."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from dtrain.config.secrets import text_of
from dtrain.config.sources import Given, Sources
from dtrain.errors import ConfigError, did_you_mean
from dtrain.summaries.table import SEED

MAX_GRID = 10_000

_FORMS = "give choices, as in [0.01, 0.1], or a range, as in {log: [1e-4, 0.1]}, {linear: [0, 1]} or {int: [1, 8]}"
_OF_THE_STUDY = ("model_dir", "work_dir", "dashboard", "port", "time_limit", "best_metric", "best_mode")
_OF_THE_TABLE = ("state", "reason", "step", "score", "spread", "count", "best", "run_dir")

Point = dict[str, Any]  # a value for each swept setting but the seed


class Range(NamedTuple):
    low: float
    high: float
    log: bool
    whole: bool


class Space:
    """Owns the swept settings, with their values checked. `entries` say where each was given."""

    def __init__(self, entries: Iterable[Given], sources: Sources) -> None:
        self.axes: dict[str, list[Any] | Range] = {}
        self._sources = sources
        for entry in entries:
            key = self._setting(entry)
            self.axes[key] = (self._range if isinstance(entry.value, Mapping) else self._choices)(key, entry)
        if not self.axes:
            raise ConfigError("There is nothing to sweep. Add a [sweep] section, such as: lr_initial = [0.01, 0.1]")
        self.keys = list(self.axes)
        self.seeds: list[Point] = [{SEED: seed} for seed in self.axes.pop(SEED, [])] or [{}]

    def _setting(self, entry: Given) -> str:
        known = {name.lower(): name for name in self._sources}
        if not (key := known.get(entry.key.lower())):
            meant = self._sources.schema.meant(entry.key)
            hint = f" Did you mean {meant}?" if meant else did_you_mean(entry.key, known)
            raise ConfigError(f"{entry.origin}: {entry.key} is not a setting.{hint}")
        if key in _OF_THE_STUDY:
            raise ConfigError(f"{entry.origin}: {key} belongs to the study as a whole, so it cannot be swept.")
        if key in _OF_THE_TABLE:
            raise ConfigError(
                f"{entry.origin}: {key} is a column of the study's table. Rename the setting to sweep it."
            )
        return key

    def _checked(self, key: str, entry: Given, value: Any) -> Any:
        if text_of(key, checked := self._sources.value(Given(key, value, entry.origin))):
            raise ConfigError(f"{entry.origin}: {key} is a secret, and a study stores the values that it sweeps.")
        return to_jsonable_python(checked)

    def _choices(self, key: str, entry: Given) -> list[Any]:
        if isinstance(entry.value, str) or not isinstance(entry.value, Iterable) or not (given := list(entry.value)):
            raise entry.mistake(_FORMS)
        choices = [self._checked(key, entry, value.item() if hasattr(value, "item") else value) for value in given]
        return [value for index, value in enumerate(choices) if value not in choices[:index]]

    def _range(self, key: str, entry: Given) -> Range:
        match list(entry.value.items()):
            case [("log" | "linear" | "int" as kind, [int() | float() as low, int() | float() as high])]:
                pass
            case _:
                raise entry.mistake(_FORMS)
        if key == SEED:
            raise entry.mistake("seeds are averaged over and never searched, so list them, as in [0, 1, 2]")
        if not low < high or (kind == "log" and low <= 0):
            raise entry.mistake("a range goes from its least value to its greatest, and a log one starts above 0")
        ends = [self._checked(key, entry, end) for end in (low, high)]
        declared = self._sources.schema.get(key)
        whole = kind == "int" or bool(declared and int in declared.kinds and float not in declared.kinds)
        if not all(isinstance(end, int | float) and (not whole or end == int(end)) for end in ends):
            raise entry.mistake(f"its ends should be {'whole ' * whole}numbers")
        return Range(low, high, kind == "log", whole)

    @property
    def first(self) -> Point:
        return {key: axis[0] for key, axis in self.axes.items()} | self.seeds[0]

    def grid(self, trials: int | None) -> list[Point] | None:
        """Every combination, or None if they are more than `trials` and are to be searched."""
        size: float = 1
        for key, axis in self.axes.items():
            if isinstance(axis, Range) and trials is None:
                raise ConfigError(f"{key} is a range, so say how many values to try, as in --trials 20.")
            size *= float("inf") if isinstance(axis, Range) else len(axis)
        if trials is not None and size > trials:
            return None
        if size > MAX_GRID:
            raise ConfigError(f"The grid has {size:,} points, over the limit of {MAX_GRID:,}. Search it with --trials.")
        return [dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values())]
