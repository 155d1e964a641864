"""The `profile` command, which is answered only after the steps that it times."""

from pathlib import Path

from dtrain.cluster.local import Cluster
from dtrain.estimator import Estimator
from dtrain.reporting.profiling import Profiler
from dtrain.run.inbox import Request
from dtrain.storage.changes import ChangeLog

PROFILED_STEPS = 10  # that one command profiles


class ProfileRequests:
    """Runs the profiler from one sync point to the next, and answers the `waiting` commands with its report."""

    def __init__(self, estimator: Estimator, cluster: Cluster, changes: ChangeLog, folder: Path) -> None:
        self._estimator = estimator
        self._cluster = cluster
        self._changes = changes
        self._folder = folder
        self.waiting: list[Request] = []
        self._profiler: Profiler | None = None

    def start(self) -> None:
        """Start the profiler, if a command is waiting."""
        if self.waiting:
            self._profiler = Profiler(self._estimator, self._cluster)

    def finish(self) -> None:
        """Stop the profiler if it is running, write its files, and answer the commands."""
        if self._profiler is None:
            return
        profiler = self._profiler
        self._profiler = None
        step = self._estimator.progress.step
        report = str(profiler.finish(self._folder / "profiles" / f"step-{step}"))
        while self.waiting:
            command, by = self.waiting.pop()
            self._changes.acknowledge(command, by, step, report=report)

    def close(self) -> None:
        """Stop the profiler if it is running, without a report."""
        if self._profiler is not None:
            self._profiler.close()
            self._profiler = None
