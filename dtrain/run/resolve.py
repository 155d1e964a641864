"""Resolving the user's settings into a RunSpec: joining the cluster, and finding the run that is meant."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.cluster.join import join_cluster
from dtrain.cluster.local import Cluster
from dtrain.config.config import Config
from dtrain.config.paths import FilePath, address_of, local_path, require_utf8
from dtrain.config.schema import Schema
from dtrain.config.sources import GivenValue, Sources, collect_given_values
from dtrain.config.spec import RunSpec, StoredSettings
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.run.invocation import CommandLine
from dtrain.storage import forks, remote_runs, run_dir


class _FoundRun(NamedTuple):
    """The run that a start refers to, as the chief finds it on the disk."""

    folder: Path | None
    stored: StoredSettings | None  # of the run to resume, or as planned for a new fork
    edits: list[GivenValue]  # that the user has made to the run's config.ini


def collect_settings(
    estimator: type[Estimator],
    config: FilePath | Sequence[FilePath] | None,
    command_line: CommandLine | None,
    settings: Mapping[str, Any],
) -> tuple[Schema, list[GivenValue]]:
    """Return an app's schema, and every value that files, flags and keywords give it."""
    if not (isinstance(estimator, type) and issubclass(estimator, Estimator)):
        raise ConfigError(f"Give a subclass of dt.Estimator itself, not {estimator!r:.60}.")
    if isinstance(config, Mapping):
        raise ConfigError(
            "config is a dict, and should be the name of an ini, YAML or TOML file. Give a dict's settings as keywords,"
            " as in dt.train(App, **config)."
        )
    names = [config] if isinstance(config, str | PathLike) else config or []
    files = [local_path(name, "config") for name in names]
    schema = Schema(estimator.Settings)
    return schema, collect_given_values(schema, files, command_line.flags if command_line else [], settings)


def resolve(
    estimator: type[Any], given: Sequence[GivenValue], schema: Schema, folder: Path | None
) -> tuple[RunSpec, Cluster]:
    """Join the cluster, and combine the given settings with those of the run that they resume or fork.

    `folder` is the run's, if it is known from an earlier start. Only the chief need see it.
    """
    schema["name"] = replace(schema["name"], default=schema["name"].default or _default_run_name(estimator))
    early = Sources(schema, given, {})  # without the stored settings, which these have yet to find
    cluster = join_cluster(early.winning_value("cluster_timeout"))
    folder, stored, edits = cluster.from_chief(lambda: _find_run(early, folder))
    config = RunSpec.configure(schema, [*edits, *given], stored)
    _refuse_overridden_edits(config, edits)
    for value in (Path.cwd(), *config.values.values()):
        if isinstance(value, Path):
            require_utf8(value)
    return RunSpec(estimator, [*edits, *given], config, folder, stored), cluster


def _default_run_name(estimator: type[Any]) -> str:
    """The estimator's class name in snake case, less the suffix "Estimator"."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", estimator.__name__.removesuffix("Estimator")).lower() or "run"


def _find_run(early: Sources, known_folder: Path | None) -> _FoundRun:
    folder = known_folder or early.winning_value("model_dir")
    parent = early.builtin("fork_from")
    fork_at = early.builtin("fork_at")
    remote_runs.refresh(folder, journal=False)
    if folder and (stored := run_dir.read_stored(folder)) and not _is_replanned_fork(stored, parent, fork_at):
        return _FoundRun(folder, stored, list(run_dir.edits(folder)))
    for key in ("fork_at", "fork_lr"):
        if early.builtin(key) is not None and not parent:
            raise early[key][-1].setting_error("which run is to be forked? Give fork_from too")
    return _FoundRun(folder, forks.plan(parent, fork_at or "latest") if parent else None, [])


def _is_replanned_fork(stored: StoredSettings, parent: Path | None, fork_at: str | None) -> bool:
    """Whether the folder holds a fork that has not begun, and this start asks for another parent or step."""
    has_begun = not (stored.fork and stored.fork.legs)
    if has_begun or not parent:
        return False
    return (stored.values["fork_from"], stored.values["fork_at"]) != (address_of(parent), fork_at)


def _refuse_overridden_edits(config: Config, edits: Sequence[GivenValue]) -> None:
    """Raise ConfigError if a setting that was edited in config.ini is also given another value."""
    for edit in edits:
        key = next(key for key in config.sources if key.lower() == edit.key.lower())
        if config.sources.value(replace(edit, key=key)) != config.values[key]:
            raise ConfigError(f"{edit} has been edited, and {config.sources[key][-1]} gives another value. Keep one.")
