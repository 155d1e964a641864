"""Before anything is built: which run this is, and its settings."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from dtrain.cluster import launch
from dtrain.cluster.join import join
from dtrain.cluster.local import Cluster
from dtrain.config.resolve import Config
from dtrain.config.schema import Schema
from dtrain.config.sources import APP, DEFAULT, OPTIMIZER, STORED, Given, Sources
from dtrain.data import Data, Normalize
from dtrain.engine import process
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.link.folders import status_of
from dtrain.parts import checkpoint
from dtrain.parts.parts import Parts
from dtrain.run import folder as folders
from dtrain.run import saver
from dtrain.run.folder import Stored
from dtrain.steering.controls import SHAPING


@dataclass
class Start:
    kind: type[Estimator]
    given: Sequence[Given]
    config: Config
    cluster: Cluster
    folder: Path | None  # None until a new one is made
    stored: Stored | None
    job: str

    @classmethod
    def resolve(cls, kind: type[Estimator], schema: Schema, given: Sequence[Given], folder: Path | None) -> "Start":
        """Only the chief need see the run folder."""
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__.removesuffix("Estimator")).lower()
        schema["name"] = replace(schema["name"], default=schema["name"].default or name or "run")
        early = Sources(schema, given, {})
        cluster = join(early.winner("cluster_timeout"))
        # A script may train several runs, and each must find its own folder when the launcher restarts it.
        words = repr([kind.__qualname__, *((entry.key, entry.value) for entry in given)])
        job = launch.job() and hashlib.sha256(f"{launch.job()} {words}".encode()).hexdigest()[:16]

        def find() -> tuple[Path | None, Stored | None]:
            found = folder or early.winner("model_dir")
            if found is None and job and launch.is_restart():
                found = folders.of_job(early.winner("work_dir"), job)
            stored = found and folders.read_stored(found)
            if found and stored and not saver.listed(found) and status_of(found)["state"] == "failed":
                stored.values, stored.origins = {}, {}  # they may be what it failed by, and nothing rests on them
            return found, stored

        found, stored = cluster.from_chief(find)
        return cls(kind, given, _configure(schema, given, stored), cluster, found, stored, job)

    def again(self) -> "Start":
        return self.resolve(self.kind, self.config.schema, self.given, self.folder)

    def alone(self) -> "Start":
        """For work that one rank does by itself."""
        return replace(self, cluster=Cluster())

    def changed(self, **settings: Any) -> "Start":
        """With the run's settings and these on top, but apart from the run."""
        given = [*self.given, *(Given(key, value, "rehearsal") for key, value in settings.items())]
        return replace(self, config=_configure(self.config.schema, given, self.stored), folder=None, stored=None)

    def threads(self) -> int:
        """The count changes the last bits, so a run keeps it for as long as it has the same ranks and the cores."""
        stored, cluster = self.stored, self.cluster
        fits = (
            stored
            and stored.workers == cluster.size
            and stored.threads * cluster.local_size <= (psutil.cpu_count() or 1)
        )
        return (
            self.config.ctx.threads
            or (stored and fits and stored.threads)
            or cluster.threads
            or torch.get_num_threads()
        )

    @contextmanager
    def built(self, fresh: bool, data: Data | None = None) -> Iterator[Parts]:
        """The estimator's parts, with the process set up for them."""
        ctx, cluster = self.config.ctx, self.cluster
        device = process.choose_device(ctx, cluster.local_rank, cluster.size)
        cluster.check_device(device)
        with process.claimed(device, self.threads(), ctx.deterministic), ExitStack() as stack:
            parts = Parts(self.kind, self.config, cluster, device, fresh, data)
            stack.callback(parts.data.close)
            parts.prepare(None if fresh or self.stored is None else self.stored.channels_last, stack)
            yield parts

    @contextmanager
    def loaded(self, which: str | int | Path, described: bool = False) -> Iterator[Parts]:
        """The parts with a checkpoint's weights, or with those of `init_from` if there is no run.

        With `described`, what the run stored of its data stands in for the data, where that is enough.
        """
        saved, data = None, None
        if self.folder or which != "best" or not self.config.ctx.init_from:
            saved = self.cluster.from_chief(lambda: saver.read_chosen(self.folder, which))
            about = saved["model"]["model_params"]["data"]
            if described and about.get("kind"):
                data = Data(normalize=Normalize(about["mean"], about["std"]) if "mean" in about else None, about=about)
        with self.built(fresh=saved is None, data=data) as parts:
            if saved:
                checkpoint.load_weights(parts, saved)
                checkpoint.load_hook_states(parts, saved["state"]["hooks"])
            yield parts

    def changes(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each setting that this start gives another value than the last did."""
        if self.stored is None:
            return {}
        old, new = self.stored.values, self.config.plain()
        return {key: (old[key], value) for key, value in new.items() if key in old and old[key] != value}

    def steered_changes(self) -> dict[str, tuple[Any, Any]]:
        """Those that count as commands. A live setting given for the first time does, even at its old value."""
        schema, changes, values = self.config.schema, self.changes(), self.config.plain()
        for key, origin in self.stored.origins.items() if self.stored else ():
            if key in schema and schema[key].live and origin in (DEFAULT, APP):
                given = self.config.sources[key][-1]
                if given.origin not in (DEFAULT, APP, STORED) and "config.ini:" not in given.origin:
                    changes.setdefault(key, (values[key], values[key]))
        return {key: pair for key, pair in changes.items() if key in SHAPING or (key in schema and schema[key].live)}

    def refuse_fixed_changes(self, samples: int | None) -> None:
        for key, (old, _) in self.changes().items():
            if why := key in self.config.schema and self.config.schema[key].fixed:
                raise self.config.mistake(
                    key, f"the run in {self.folder} has {old}, and {why}. Keep that, or start a new run"
                )
        if self.stored and self.stored.samples != samples:
            raise ConfigError(
                f"The training set has {samples} samples, and the run in {self.folder} had {self.stored.samples}."
                f" Restore the data, or start a new run with init_from = {self.folder}."
            )

    def to_store(self, parts: Parts) -> Stored:
        return Stored(
            values=self.config.plain(),
            origins=self.config.origins(),
            job=self.job,
            workers=self.cluster.size,
            threads=torch.get_num_threads(),
            channels_last=parts.channels_last,
            samples=parts.data.train.num_total,
        )


def _configure(schema: Schema, given: Sequence[Given], stored: Stored | None) -> Config:
    origins = stored.origins if stored else {}
    values = {key: value for key, value in stored.values.items() if origins.get(key) != OPTIMIZER} if stored else {}
    return Config(Sources(schema, given, values), origins)
