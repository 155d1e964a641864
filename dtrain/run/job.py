"""Keeping a run in its own folder while a launcher restarts the program, on the same hosts or on others.

A restarted program makes its calls of `train` again. Each worker notes the folder of each call for its successor, and
the ranks pool their notes, so it is enough that one host has been there before.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from dtrain import log
from dtrain.cluster import join, launch, notes
from dtrain.cluster.local import Cluster
from dtrain.config.sources import Given
from dtrain.config.spec import RunSpec
from dtrain.engine.loop import Loop
from dtrain.errors import ConfigError, Error
from dtrain.storage import run_dir

HOSTS_CHANGED = "hosts changed"  # as a run's reason to stop


class Call(BaseModel):
    """What a job knows of one call of `train`."""

    number: int  # how many the program had made before
    folder: Path
    end: tuple[str, str] | None = None  # the state and the reason that it returned with


_CALLS = TypeAdapter(dict[str, Call])
_made = Counter[str]()  # this process's calls, by their estimator and settings


class JobRun:
    """Owns the job's notes during one call of `train`. Every rank makes one. Without a launcher it has no effect."""

    def __init__(self, spec: RunSpec, given: Sequence[Given], cluster: Cluster) -> None:
        words = repr([spec.estimator.__qualname__, *((entry.key, entry.value) for entry in given)])
        self._number, self._cluster, self._calls = _made.total(), cluster, dict[str, Call]()
        _made[words] += 1
        pooled = cluster.exchange((_digest(f"{words} {_made[words]}"), notes.read()))
        self._key = pooled[0][0]
        for _, text in pooled:
            for key, call in _CALLS.validate_json(text or "{}").items():
                if call.end or key not in self._calls:
                    self._calls[key] = call
        self._slurm = cluster.broadcast(launch.slurm_job() and _digest(f"{launch.slurm_job()} {self._key}"))

    def folder(self, work_dir: Path) -> Path | None:
        """Where this call trained before the restart. No note outlasts a requeue, so there the runs are searched."""
        if call := self._calls.get(self._key):
            return call.folder
        return self._cluster.from_chief(lambda: run_dir.of_job(work_dir, self._slurm) if launch.is_requeued() else None)

    def checked(self, spec: RunSpec) -> RunSpec:
        """The spec, marked as this job's. Raises if it would begin anew what the job has trained already."""
        is_new = not spec.stored or (spec.forking and not self._sees(spec.folder))
        if is_new and (call := self._calls.get(self._key)):
            raise Error(
                f"This job has trained in {call.folder}, and its chief now finds no run there. Any host may become"
                " the chief, so put the run on a file system that all share. Then resume it by model_dir."
            )
        for call in self._calls.values() if is_new else ():
            if call.number == self._number and not call.end:
                raise ConfigError(
                    f"This job was training in {call.folder}, and has restarted with other settings. They must not"
                    " depend on the time or on dt.size(); see batch_scaling. Resume that run by model_dir."
                )
        if is_new and launch.is_requeued() and not self._number:
            log.std.warning("The job was requeued, and finds no run of its own. It begins a new one.")
        return replace(spec, job=self._slurm)

    def _sees(self, folder: Path | None) -> bool:
        return self._cluster.from_chief(lambda: bool(folder and run_dir.read_stored(folder)))

    @contextmanager
    def training(self, loop: Loop) -> Iterator[None]:
        """Note the run's folder, and how it ends. A call that has returned before is not trained on."""
        call = self._calls.setdefault(self._key, Call(number=self._number, folder=loop.reporter.folder))
        self._write()
        if call.end and not loop.end:
            loop.end = call.end
            loop.reporter.enter(*call.end)
        with _following_hosts(loop):
            yield
        if loop.end and not loop.signals.received:
            call.end = loop.end
            self._write()

    def _write(self) -> None:
        notes.write(_CALLS.dump_json(self._calls).decode())


@contextmanager
def _following_hosts(loop: Loop) -> Iterator[None]:
    """Under an elastic horovodrun, stop as for a signal when the hosts change, and have this worker join them anew."""
    if not (worker := join.elastic_worker()):
        yield
        return
    signals = loop.signals

    def stop() -> None:
        signals.received = signals.received or HOSTS_CHANGED

    try:
        with worker.watching(stop):
            yield
        if signals.received in ("", HOSTS_CHANGED):  # only the chief is told, perhaps too late for this run
            signals.received = HOSTS_CHANGED if loop.end == ("stopped", HOSTS_CHANGED) else ""
    finally:
        if signals.received:
            worker.rejoin_at_exit(not signals.own)  # a signal takes only its own host away


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
