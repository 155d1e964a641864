"""Which run this is, and its settings: all that is known before anything is built."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dtrain.config.config import Config
from dtrain.config.schema import Schema
from dtrain.config.settings import INCIDENTAL, SHAPING
from dtrain.config.sources import APP, DEFAULT, OPTIMIZER, STORED, Given, Sources
from dtrain.errors import ConfigError

FORMAT = 3


class Fork(BaseModel):
    """Where a run came from."""

    run: str
    line: int
    step: int
    loss: float | None = None  # the parent's at that step
    copied: bool = False  # whether the parent's checkpoints and history are all here
    legs: list[tuple[int, dict[str, Any]]] = []  # until the fork has begun: the parent's settings up to each step


class StoredSettings(BaseModel):
    """The settings of a run's latest start, and the choices that it must keep to stay exact."""

    format: int = FORMAT
    values: dict[str, Any]
    origins: dict[str, str]
    secrets: list[str] = []  # the settings that were given, and are not among the values
    paths: dict[str, tuple[str, str]] = {}  # the relative ones: whole, and as seen from the run folder
    job: str  # as RunSpec has it
    workers: int
    threads: int
    channels_last: bool
    layers: list[str] = []  # the classes of the model's, as it was built
    code: dict[str, str] = {}  # digests of the parts of the loss and of the layers' code and options, as built
    layers_at_end: list[str] = []  # if training has changed them
    code_at_end: dict[str, str] = {}  # of the parts that training has changed
    first_weights: float | None = None  # their norm
    samples: int | None  # in the training set
    steps_per_epoch: int | None = None
    fingerprints: dict[str, str] = {}  # by split
    fork: Fork | None = None
    provenance: dict[str, Any] = {}

    def seen_from_here(self, folder: Path) -> "StoredSettings":
        """With relative paths from the present working folder. One that has moved along with the run is found."""
        values = dict(self.values)
        for key in values.keys() & self.paths.keys():
            stayed, moved = self.paths[key][0], os.path.normpath(folder.resolve() / self.paths[key][1])
            meant = stayed if Path(stayed).exists() and not Path(moved).exists() else moved
            if os.path.abspath(values[key]) != meant:  # noqa: PTH100 (a link must stay one)
                values[key] = os.path.relpath(meant)
        return self.model_copy(update={"values": values})

    def refuse_before_fork(self, step: int) -> None:
        if self.fork and step < self.fork.step:
            raise ConfigError(
                f"the run was forked at step {self.fork.step:,}; for an earlier one, fork {self.fork.run}"
            )


@dataclass(frozen=True)
class RunSpec:
    """Owns the resolved settings and their origins, and says where to start from and which folder to write."""

    estimator: type[Any]
    given: Sequence[Given]  # at this start
    config: Config
    folder: Path | None  # None where a new one is to be made
    stored: StoredSettings | None  # by the run's last start, or for a new fork by its parent
    job: str = ""  # a digest that names the Slurm job and this call in it
    until: int | None = None  # on the way to a fork: the step up to which the parent's training is done again

    @staticmethod
    def configure(schema: Schema, given: Sequence[Given], stored: StoredSettings | None) -> Config:
        origins = stored.origins if stored else {}
        values = {key: value for key, value in stored.values.items() if origins.get(key) != OPTIMIZER} if stored else {}
        config = Config(Sources(schema, given, values), origins)
        for key in stored.secrets if stored else ():
            if key in schema and config.sources[key][-1].origin in (DEFAULT, APP) and key not in config.secrets:
                raise ConfigError(
                    f"{key} is a secret, so the run has not stored it. Give it again, as in --{key} VALUE."
                )
            given_again = key in config.secrets or (key in config.sources and config.sources[key][-1].origin != APP)
            if "." in key and not given_again:
                raise ConfigError(f"{key} is a secret, so the run has not stored it. Give it again, with --set.")
        return config

    @property
    def forking(self) -> bool:
        """Whether this start is the one at which a fork leaves its parent's settings."""
        return bool(self.stored and self.stored.fork and self.stored.fork.legs) and self.until is None

    @property
    def ways_on(self) -> str:
        return f"start a new run in another model_dir; with fork_from = {self.folder}, it goes on from this one"

    def for_dry_run(self, **settings: Any) -> "RunSpec":
        """With the run's settings and these on top, but apart from the run."""
        given = [*self.given, *(Given(key, value, "dry run") for key, value in settings.items())]
        return replace(self, config=self.configure(self.config.schema, given, self.stored), folder=None, stored=None)

    def with_settings_of(self, values: dict[str, Any]) -> "RunSpec":
        """With the settings that were in force at a checkpoint, unless this start gives them new values."""
        config, now = self.config, self.config.plain()
        new = self.changed() if self.stored else [key for key in now if config.origin(key) not in (DEFAULT, APP)]
        kept = {*new, *INCIDENTAL, *config.paths()}
        then = [Given(k, v, "checkpoint") for k, v in values.items() if now.get(k, v) != v and k not in kept]
        return replace(self, config=self.configure(config.schema, [*self.given, *then], self.stored))

    def legs(self) -> Iterator["RunSpec"]:
        """The stretches of its parent's training that lead to a fork, with the parent's settings."""
        own = {*INCIDENTAL, *self.config.secrets} - {"data_dir", "time_limit", "threads"}
        for until, values in self.stored.fork.legs if self.stored and self.stored.fork else ():
            assert self.stored
            stored = self.stored.model_copy(update={"values": values | {"time_limit": None}})
            given = [entry for key in own if key in self.config.sources for entry in self.config.sources[key][-1:]]
            given = [entry for entry in given if entry.origin not in (DEFAULT, APP, STORED)]
            yield replace(self, config=self.configure(self.config.schema, given, stored), stored=stored, until=until)

    def changed(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each setting that this start gives another value than the last did."""
        stored = self.stored
        old = stored.fork.legs[-1][1] if stored and stored.fork and self.forking else stored.values if stored else {}
        now = {
            key: value for key, value in self.config.plain().items() if not (self.forking and key.startswith("fork_"))
        }
        return {key: (old[key], value) for key, value in now.items() if old.get(key, value) != value}

    def restart_changes(self) -> dict[str, tuple[Any, Any]]:
        """The changed settings that count as commands. A live one given for the first time does, at any value."""
        schema, changed, values = self.config.schema, self.changed(), self.config.plain()
        for key, origin in self.stored.origins.items() if self.stored else ():
            if key in values and key in schema and schema[key].live and origin in (DEFAULT, APP):
                given = self.config.sources[key][-1]
                if given.origin not in (DEFAULT, APP, STORED) and "config.ini:" not in given.origin:
                    changed.setdefault(key, (values[key], values[key]))
        return {key: pair for key, pair in changed.items() if key in SHAPING or (key in schema and schema[key].live)}
