"""RunSpec and the stored settings: all that is known of a run before anything is built."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dtrain.config.config import Config
from dtrain.config.paths import address_of, url_of
from dtrain.config.schema import Schema
from dtrain.config.settings import CURVE_SETTINGS, OPERATIONAL_SETTINGS
from dtrain.config.sources import APP, DEFAULT, OPTIMIZER, STORED, GivenValue, Sources
from dtrain.errors import ConfigError

FORMAT = 3  # the version of what a run folder stores

# While a fork replays its parent's training, it keeps its operational settings and its secrets, except for these.
_NOT_KEPT_DURING_REPLAY = {"data_dir", "time_limit", "threads"}


class Fork(BaseModel):
    """The point in a parent run that a run was forked from. The fields' names are keys of settings.json."""

    run: str
    line: int
    step: int
    loss: float | None = None  # the parent's at that step
    copied: bool = False  # whether the parent's checkpoints and history are all here
    # The segments of the parent's training that are still to be replayed: the last step of each, and its settings.
    # Empty once the fork has begun.
    legs: list[tuple[int, dict[str, Any]]] = []


class StoredSettings(BaseModel):
    """The settings of a run's latest start, and the choices that it must keep to stay exact."""

    format: int = FORMAT
    values: dict[str, Any]
    origins: dict[str, str]
    secrets: list[str] = []  # the settings that were given, and are not among the values
    paths: dict[str, tuple[str, str]] = {}  # each relative path: made absolute, and relative to the run folder
    job: str  # as RunSpec has it
    workers: int
    threads: int
    channels_last: bool
    secret_seed: int | None = None  # of private training's noise and batches, in place of the default random_seed
    layers: list[str] = []  # the classes of the model's layers, as it was built
    code: dict[str, str] = {}  # digests of the parts of the loss and of the layers' code and options, as built
    layers_at_end: list[str] = []  # if training has changed them
    code_at_end: dict[str, str] = {}  # of the parts that training has changed
    first_weights: float | None = None  # their norm
    samples: int | None  # in the training set
    steps_per_epoch: int | None = None
    fingerprints: dict[str, str] = {}  # by split
    pool: str = ""  # the digest of the samples that folds divide, or would
    data_outline: dict[str, Any] = {}  # what predict and export have of the data, without building it
    fork: Fork | None = None
    provenance: dict[str, Any] = {}

    def with_relocated_paths(self, folder: Path) -> "StoredSettings":
        """A copy whose relative paths start at the current working folder.

        A file that has moved along with the run in `folder` is found at its new place. Beside a run in object
        storage there is none, so on another machine the path is taken as it was given.
        """
        values = dict(self.values)
        for key in values.keys() & self.paths.keys():
            original, relative_to_run = self.paths[key]
            moved = os.path.normpath(Path.cwd() / values[key] if url_of(folder) else folder.resolve() / relative_to_run)
            has_stayed = Path(original).exists() and not Path(moved).exists()
            location = original if has_stayed else moved
            if os.path.abspath(values[key]) != location:  # noqa: PTH100 (a link must stay one)
                values[key] = os.path.relpath(location)
        return self.model_copy(update={"values": values})

    def check_not_before_fork(self, step: int) -> None:
        """Raise ConfigError if `step` lies before the run was forked, and so belongs to its parent."""
        if self.fork and step < self.fork.step:
            raise ConfigError(
                f"the run was forked at step {self.fork.step:,}; for an earlier one, fork {self.fork.run}"
            )


@dataclass(frozen=True)
class RunSpec:
    """A run's resolved settings and their origins, what it starts from, and the folder that it writes."""

    estimator: type[Any]
    given: Sequence[GivenValue]  # at this start
    config: Config
    folder: Path | None  # None where a new one is to be made
    stored: StoredSettings | None  # by the run's last start, or for a new fork by its parent
    job: str = ""  # a digest that names the Slurm job and this call in it
    until: int | None = None  # on the way to a fork: the step up to which the parent's training is done again

    @staticmethod
    def configure(schema: Schema, given: Sequence[GivenValue], stored: StoredSettings | None) -> Config:
        """Resolve the given values on top of those that the run has stored, if any."""
        if stored is None:
            return Config(Sources(schema, given, {}), {})
        values = {key: value for key, value in stored.values.items() if stored.origins.get(key) != OPTIMIZER}
        config = Config(Sources(schema, given, values), stored.origins)
        for key in stored.secrets:
            _require_secret(config, key)
        return config

    @property
    def forking(self) -> bool:
        """Whether this start is the one at which a fork leaves its parent's settings."""
        return bool(self._pending_segments) and self.until is None

    @property
    def _pending_segments(self) -> list[tuple[int, dict[str, Any]]]:
        return self.stored.fork.legs if self.stored and self.stored.fork else []

    @property
    def new_run_hint(self) -> str:
        """The end of an error message, for a change that only a new run or a fork can take."""
        folder = self.folder and address_of(self.folder)
        return f"start a new run in another model_dir; with fork_from = {folder}, it goes on from this one"

    def for_dry_run(self, **settings: Any) -> "RunSpec":
        """A copy with these settings on top of the run's, which neither resumes the run nor writes to it."""
        settings.setdefault("random_seed", self.config.ctx.random_seed)  # so that private training repeats too
        given = [*self.given, *(GivenValue(key, value, "dry run") for key, value in settings.items())]
        return replace(self, config=self.configure(self.config.schema, given, self.stored), folder=None, stored=None)

    def with_settings_of(self, values: dict[str, Any]) -> "RunSpec":
        """A copy with the settings that were in force at a checkpoint, unless this start gives them new values."""
        config = self.config
        current = config.json_values()
        if self.stored:
            newly_given = list(self.changed())
        else:
            newly_given = [key for key in current if config.origin(key) not in (DEFAULT, APP)]
        kept = {*newly_given, *OPERATIONAL_SETTINGS, *config.paths()}
        from_checkpoint = [
            GivenValue(key, value, "checkpoint")
            for key, value in values.items()
            if current.get(key, value) != value and key not in kept
        ]
        return replace(self, config=self.configure(config.schema, [*self.given, *from_checkpoint], self.stored))

    def replay_segments(self) -> Iterator["RunSpec"]:
        """A spec for each segment of the parent's training that leads up to a fork, with the parent's settings."""
        sources = self.config.sources
        kept = {*OPERATIONAL_SETTINGS, *self.config.secrets} - _NOT_KEPT_DURING_REPLAY
        for until, values in self._pending_segments:
            assert self.stored
            stored = self.stored.model_copy(update={"values": values | {"time_limit": None}})
            winners = [sources[key][-1] for key in kept if key in sources]
            given = [entry for entry in winners if entry.origin not in (DEFAULT, APP, STORED)]
            yield replace(self, config=self.configure(self.config.schema, given, stored), stored=stored, until=until)

    def changed(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each setting that this start gives another value than the last did."""
        new = self.config.json_values()
        if self.forking:
            _, old = self._pending_segments[-1]
            new = {key: value for key, value in new.items() if not key.startswith("fork_")}
        else:
            old = self.stored.values if self.stored else {}
        return {key: (old[key], value) for key, value in new.items() if old.get(key, value) != value}

    def restart_changes(self) -> dict[str, tuple[Any, Any]]:
        """The changed settings that count as commands. A live one given for the first time does, at any value."""
        changed = self.changed()
        values = self.config.json_values()
        stored_origins = self.stored.origins if self.stored else {}
        for key, origin in stored_origins.items():
            had_default = origin in (DEFAULT, APP)
            if key in values and self._is_live(key) and had_default and self._is_given_now(key):
                changed.setdefault(key, (values[key], values[key]))
        return {key: pair for key, pair in changed.items() if key in CURVE_SETTINGS or self._is_live(key)}

    def _is_live(self, key: str) -> bool:
        return key in self.config.schema and self.config.schema[key].live

    def _is_given_now(self, key: str) -> bool:
        """Whether this start gives a setting, other than through a run's config.ini, which lists them all."""
        origin = self.config.sources[key][-1].origin
        return origin not in (DEFAULT, APP, STORED) and "config.ini:" not in origin


def _require_secret(config: Config, key: str) -> None:
    """Raise ConfigError unless a secret that an earlier start was given has been given again."""
    if key in config.secrets:
        return
    if key in config.schema and config.sources[key][-1].origin in (DEFAULT, APP):
        raise ConfigError(f"{key} is a secret, so the run has not stored it. Give it again, as in --{key} VALUE.")
    is_given = key in config.sources and config.sources[key][-1].origin != APP
    if "." in key and not is_given:
        raise ConfigError(f"{key} is a secret, so the run has not stored it. Give it again, with --set.")
