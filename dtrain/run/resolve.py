"""From what the user gives to a RunSpec: joining the cluster, and finding the run that is meant."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dtrain.cluster.join import join
from dtrain.cluster.local import Cluster
from dtrain.config.schema import Schema
from dtrain.config.sources import Given, Sources
from dtrain.config.spec import RunSpec, StoredSettings
from dtrain.errors import ConfigError
from dtrain.storage import forks, run_dir


def resolve(
    estimator: type[Any], given: Sequence[Given], schema: Schema, folder: Path | None
) -> tuple[RunSpec, Cluster]:
    """`folder` is the run's, if it is known from an earlier start. Only the chief need see it."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", estimator.__name__.removesuffix("Estimator")).lower()
    schema["name"] = replace(schema["name"], default=schema["name"].default or name or "run")
    early = Sources(schema, given, {})
    cluster = join(early.winner("cluster_timeout"))

    def find() -> tuple[Path | None, StoredSettings | None, list[Given]]:
        found = folder or early.winner("model_dir")
        parent, at = early.builtin("fork_from"), early.builtin("fork_at")
        if found and (stored := run_dir.read_stored(found)):
            begun = not (stored.fork and stored.fork.legs)
            if begun or not parent or (stored.values["fork_from"], stored.values["fork_at"]) == (str(parent), at):
                return found, stored, list(run_dir.edits(found))
        if at and not parent:
            raise early["fork_at"][-1].mistake("which run is to be forked? Give fork_from too")
        return found, parent and forks.plan(parent, at or "latest"), []

    found, stored, edits = cluster.from_chief(find)
    config = RunSpec.configure(schema, [*edits, *given], stored)
    for edit in edits:
        key = next(key for key in config.sources if key.lower() == edit.key.lower())
        if config.sources.value(replace(edit, key=key)) != config.values[key]:
            raise ConfigError(f"{edit} has been edited, and {config.sources[key][-1]} gives another value. Keep one.")
    return RunSpec(estimator, [*edits, *given], config, found, stored), cluster
