"""The `profile` command, which is answered only after the steps that it times."""

from pathlib import Path

from dtrain.cluster.local import Cluster
from dtrain.estimator import Estimator
from dtrain.reporting.profiling import Profiler
from dtrain.run.inbox import Request
from dtrain.storage.changes import ChangeLog

STEPS = 10


class ProfileRequests:
    """Owns the commands that are `waiting`, and the profiler that runs from one sync point to the next for them."""

    def __init__(self, estimator: Estimator, cluster: Cluster, changes: ChangeLog, folder: Path) -> None:
        self._estimator, self._cluster, self._changes, self._folder = estimator, cluster, changes, folder
        self.waiting: list[Request] = []
        self._profiler: Profiler | None = None

    def start(self) -> None:
        if self.waiting:
            self._profiler = Profiler(self._estimator, self._cluster)

    def finish(self) -> None:
        if self._profiler is not None:
            profiler, self._profiler, step = self._profiler, None, self._estimator.progress.step
            report = str(profiler.finish(self._folder / "profiles" / f"step-{step}"))
            while self.waiting:
                self._changes.answer(*self.waiting.pop(), step, report=report)

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.close()
            self._profiler = None
