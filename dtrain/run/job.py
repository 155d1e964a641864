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
from dtrain.cluster import join, launch, restart_note
from dtrain.cluster.local import Cluster
from dtrain.config.sources import GivenValue
from dtrain.config.spec import RunSpec
from dtrain.engine.loop import Loop
from dtrain.errors import ConfigError, Error
from dtrain.storage import run_dir

HOSTS_CHANGED = "hosts changed"  # as a run's reason to stop


class Call(BaseModel):
    """A job's note on one call of `train`."""

    number: int  # how many the program had made before
    folder: Path
    end: tuple[str, str] | None = None  # the state and the reason that it returned with


_NOTES_FORMAT = TypeAdapter(dict[str, Call])  # the notes as JSON, by each call's key
_call_counts = Counter[str]()  # this process's calls, by their estimator and settings


class JobTracker:
    """Matches one call of `train` to the run that the same call had before the job restarted.

    Every rank makes one. Without a launcher it has no effect.
    """

    def __init__(self, spec: RunSpec, given: Sequence[GivenValue], cluster: Cluster) -> None:
        self._cluster = cluster
        self._number = _call_counts.total()
        signature = repr([spec.estimator.__qualname__, *((entry.key, entry.value) for entry in given)])
        _call_counts[signature] += 1
        local_key = _digest(f"{signature} {_call_counts[signature]}")
        keys, notes_by_rank = zip(*cluster.all_gather((local_key, restart_note.read())), strict=True)
        self._key: str = keys[0]  # the chief's
        self._calls = _merge_notes(notes_by_rank)
        self._slurm_key = cluster.broadcast(launch.slurm_job() and _digest(f"{launch.slurm_job()} {self._key}"))

    def previous_folder(self, work_dir: Path) -> Path | None:
        """The folder that this call trained in before the restart, if there is one."""
        if call := self._calls.get(self._key):
            return call.folder

        def search_runs() -> Path | None:  # no note outlasts a requeue by Slurm
            return run_dir.of_job(work_dir, self._slurm_key) if launch.is_requeued() else None

        return self._cluster.from_chief(search_runs)

    def claim(self, spec: RunSpec) -> RunSpec:
        """Return the spec, marked as this job's. Raises if it would begin anew what the job has trained already."""
        is_new_run = not spec.stored or (spec.forking and not self._chief_sees_run(spec.folder))
        if is_new_run:
            self._refuse_starting_over()
            if launch.is_requeued() and self._number == 0:
                log.std.warning("The job was requeued, and finds no run of its own. It begins a new one.")
        return replace(spec, job=self._slurm_key)

    def _refuse_starting_over(self) -> None:
        if call := self._calls.get(self._key):
            raise Error(
                f"This job has trained in {call.folder}, and its chief now finds no run there. Any host may become"
                " the chief, so put the run on a file system that all share. Then resume it by model_dir."
            )
        for call in self._calls.values():
            if call.number == self._number and not call.end:
                raise ConfigError(
                    f"This job was training in {call.folder}, and has restarted with other settings. They must not"
                    " depend on the time or on dt.size(); see batch_scaling. Resume that run by model_dir."
                )

    def _chief_sees_run(self, folder: Path | None) -> bool:
        return self._cluster.from_chief(lambda: bool(folder and run_dir.read_stored(folder)))

    @contextmanager
    def tracking(self, loop: Loop) -> Iterator[None]:
        """Note the run's folder on entry, and its end on exit. A call that has returned before ends so again."""
        call = self._calls.setdefault(self._key, Call(number=self._number, folder=loop.reporter.folder))
        self._write_notes()
        if call.end and not loop.end:
            loop.end = call.end
            loop.reporter.enter(*call.end)
        with _stop_when_hosts_change(loop):
            yield
        if loop.end and not loop.signals.received:
            call.end = loop.end
            self._write_notes()

    def _write_notes(self) -> None:
        restart_note.write(_NOTES_FORMAT.dump_json(self._calls).decode())


def _merge_notes(notes_by_rank: Sequence[str]) -> dict[str, Call]:
    """Pool the ranks' notes. A note that knows how its call ended wins over one that does not."""
    calls: dict[str, Call] = {}
    for text in notes_by_rank:
        for key, call in _NOTES_FORMAT.validate_json(text or "{}").items():
            if call.end or key not in calls:
                calls[key] = call
    return calls


@contextmanager
def _stop_when_hosts_change(loop: Loop) -> Iterator[None]:
    """Under an elastic horovodrun, stop as for a signal when the hosts change, and have this worker join them anew."""
    worker = join.elastic_worker()
    if not worker:
        yield
        return
    signals = loop.signals

    def stop() -> None:
        signals.received = signals.received or HOSTS_CHANGED

    try:
        with worker.watching_hosts(stop):
            yield
        if signals.received in ("", HOSTS_CHANGED):  # only the chief is told, perhaps too late for this run
            signals.received = HOSTS_CHANGED if loop.end == ("stopped", HOSTS_CHANGED) else ""
    finally:
        if signals.received:
            worker.rejoin_at_exit(not signals.received_locally)  # a signal takes only its own host away


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
