"""Which run this is, and its settings: all that is known before anything is built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dtrain.config.resolve import Config
from dtrain.config.schema import Schema
from dtrain.config.sources import APP, DEFAULT, OPTIMIZER, STORED, Given, Sources
from dtrain.errors import ConfigError

FORMAT = 2
# The settings that the curves are laid out from. Like the live ones, they are steered by recorded changes.
SHAPING = ("lr_initial", "lr_minimal", "lr_curve", "momentum_curve", "max_ep", "max_steps")


class StoredSettings(BaseModel):
    """The settings of a run's latest start, and the choices that it must keep to stay exact."""

    format: int = FORMAT
    values: dict[str, Any]
    origins: dict[str, str]
    job: str  # the launcher's name for the job
    workers: int
    threads: int
    channels_last: bool
    samples: int | None  # in the training set


@dataclass(frozen=True)
class RunSpec:
    """Owns the resolved settings and their origins, and names the folder to write."""

    estimator: type[Any]
    given: Sequence[Given]  # at this start
    config: Config
    folder: Path | None  # None where a new one is to be made
    stored: StoredSettings | None  # by the run's last start
    job: str

    @staticmethod
    def configure(schema: Schema, given: Sequence[Given], stored: StoredSettings | None) -> Config:
        origins = stored.origins if stored else {}
        values = {key: value for key, value in stored.values.items() if origins.get(key) != OPTIMIZER} if stored else {}
        return Config(Sources(schema, given, values), origins)

    def for_dry_run(self, **settings: Any) -> "RunSpec":
        """With the run's settings and these on top, but apart from the run."""
        given = [*self.given, *(Given(key, value, "dry run") for key, value in settings.items())]
        return replace(self, config=self.configure(self.config.schema, given, self.stored), folder=None, stored=None)

    def at(self, values: dict[str, Any]) -> "RunSpec":
        """With the live settings that were in force at a checkpoint, unless this start gives them new values."""
        schema, new = self.config.schema, self.changed()
        live = [Given(k, v, "checkpoint") for k, v in values.items() if k in schema and schema[k].live and k not in new]
        return replace(self, config=self.configure(schema, [*self.given, *live], self.stored))

    def changed(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each setting that this start gives another value than the last did."""
        old = self.stored.values if self.stored else {}
        return {key: (old[key], value) for key, value in self.config.plain().items() if old.get(key, value) != value}

    def steered(self) -> dict[str, tuple[Any, Any]]:
        """The changed settings that count as commands. A live one given for the first time does, at any value."""
        schema, changed, values = self.config.schema, self.changed(), self.config.plain()
        for key, origin in self.stored.origins.items() if self.stored else ():
            if key in schema and schema[key].live and origin in (DEFAULT, APP):
                given = self.config.sources[key][-1]
                if given.origin not in (DEFAULT, APP, STORED) and "config.ini:" not in given.origin:
                    changed.setdefault(key, (values[key], values[key]))
        return {key: pair for key, pair in changed.items() if key in SHAPING or (key in schema and schema[key].live)}

    def refuse_fixed_changes(self, samples: int | None) -> None:
        for key, (old, _) in self.changed().items():
            if why := key in self.config.schema and self.config.schema[key].fixed:
                raise self.config.mistake(
                    key, f"the run in {self.folder} has {old}, and {why}. Keep that, or start a new run"
                )
        if self.stored and self.stored.samples != samples:
            raise ConfigError(
                f"The training set has {samples} samples, and the run in {self.folder} had {self.stored.samples}."
                f" Restore the data, or start a new run with init_from = {self.folder}."
            )
