"""The runs that a dashboard knows."""

import asyncio
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from dtrain.config.paths import run_path, url_of
from dtrain.link import display
from dtrain.link.folders import find_runs
from dtrain.summaries.ranking import Ranking
from dtrain.summaries.summary import finite_or_none
from dtrain.viz.runs.forks import ForkFinder
from dtrain.viz.runs.sources import LocalRun, RunSource
from dtrain.viz.runs.timeline import Timeline

DEFAULT_RUN_COUNT = 5  # how many runs a page draws until the user picks
POLL_SECONDS = 0.2
BUSY_POLL_SECONDS = 0.001  # while there is more to read
SCAN_SECONDS = 1.0


class RunIndex:
    """Tracks the runs under some folders as they come and go, and any remote ones. It is not thread-safe.

    `with_forks`, a folder that is itself a run brings its forks along.
    """

    def __init__(self, roots: Sequence[Path], remote: Sequence[RunSource] = (), with_forks: bool = True) -> None:
        self.roots = [root.resolve() for root in roots]
        self.title = ", ".join(map(_display_path, roots))
        self.by_name: dict[str, RunSource] = {}
        self._remote = remote
        self._fork_finder = ForkFinder() if with_forks else None
        self._preloaded: list[Timeline] = []  # held so that they are read before a page asks, and across reloads
        self._ranking: Ranking[RunSource] = Ranking([])
        self._ranked_versions: list[object] = []
        self.scan()

    def ranking(self) -> Ranking[RunSource]:
        """The ranking of all runs. It is the same object for as long as the runs have done no more than take steps."""
        runs = list(self.by_name.values())
        versions: list[object] = [(run, run.summary.version, run.state) for run in runs]
        if versions != self._ranked_versions or self._ranking.is_outdated:
            self._ranking = Ranking(runs)
            self._ranked_versions = versions
        return self._ranking

    def default_runs(self) -> list[RunSource]:
        """The runs that a page draws until the user picks: the latest, live ones first, and always the best."""
        latest = sorted(self.by_name.values(), key=_live_then_newest)
        winner = self.ranking().best
        best = [winner.best_run] if winner else []
        return list(dict.fromkeys([*latest[: DEFAULT_RUN_COUNT - 1], *best, *latest]))[:DEFAULT_RUN_COUNT]

    def scan(self) -> None:
        """Look for runs that have appeared or gone, and `read` once."""
        known = {(run.name, run.folder): run for run in self.by_name.values()}
        local = [known.get((name, folder)) or LocalRun(folder, name) for name, folder in self._find_folders().items()]
        self.by_name = {run.name: run for run in (*self._remote, *local)}
        self.read()
        self._preloaded = [run.timeline() for run in self.default_runs()]

    def read(self) -> bool:
        """Read a slice of each run's new messages. Returns whether there may be more."""
        had_messages = [run.read() for run in self.by_name.values()]
        return any(had_messages)

    def catch_up(self, seconds: float = math.inf) -> None:
        """Read until no run has new messages, or for about `seconds`."""
        deadline = time.monotonic() + seconds
        while self.read() and time.monotonic() < deadline:
            pass

    async def poll_forever(self) -> None:
        """Keep reading and scanning, in slices that leave the event loop free."""
        last_scan = time.monotonic()
        while True:
            await asyncio.sleep(BUSY_POLL_SECONDS if self.read() else POLL_SECONDS)
            if time.monotonic() - last_scan > SCAN_SECONDS:
                self.scan()
                last_scan = time.monotonic()

    def _find_folders(self) -> dict[str, Path]:
        """Find the resolved folder of each run under the roots, by the run's name."""
        folders = [folder for root in self.roots for folder in find_runs(root)]
        # A name is the path below the roots, so it does not depend on which other runs there are.
        containers = [root.parent if root in folders else root for root in self.roots]
        base = Path(os.path.commonpath(containers)) if containers else Path()
        folders += [fork for root in self.roots if root in folders for fork in self._forks_of(root)]
        by_resolved: dict[Path, Path] = {}
        for folder in sorted(folders, key=Path.is_symlink):  # a link such as `latest` is no second run
            by_resolved.setdefault(folder.resolve(), folder)
        return {_as_text(Path(os.path.relpath(folder, base))): resolved for resolved, folder in by_resolved.items()}

    def _forks_of(self, folder: Path) -> list[Path]:
        starts = [run.summary.start for run in self.by_name.values() if run.folder == folder]
        work_dirs = [
            (Path(start.cwd) / run_path(work_dir)).resolve()
            for start in starts
            if start.cwd and isinstance(work_dir := start.settings.get("work_dir"), str)
        ]
        return list(self._fork_finder.find(folder, work_dirs)) if self._fork_finder else []


def _live_then_newest(run: RunSource) -> tuple[bool, float]:
    """Sort key. Live runs keep their order, since their times change all the while."""
    if run.live:
        return False, 0
    return True, -(finite_or_none(run.status.get("ts")) or 0)


def _display_path(folder: Path) -> str:
    """Spell a folder as its user would: relative to the current folder if it lies below, or else in full."""
    folder = folder.absolute()
    return url_of(folder) or _as_text(folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder)


def _as_text(path: Path) -> str:
    """A path as text that a page and its address can hold. Bytes that are not UTF-8 are escaped."""
    text = str(path)
    return text if text.isprintable() else display.printable(text)
