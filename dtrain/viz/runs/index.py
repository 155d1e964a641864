"""The runs that a dashboard knows."""

import asyncio
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from dtrain.link.folders import find_runs
from dtrain.summaries.summary import finite
from dtrain.summaries.table import ranking
from dtrain.viz.runs.sources import LocalRun, RunSource
from dtrain.viz.runs.timeline import Timeline

FOREMOST = 5
POLL_SECONDS = 0.2
SCAN_SECONDS = 1.0


class RunIndex:
    """Owns the list of runs: those under some folders, as they come and go, and any remote ones. For one thread."""

    def __init__(self, roots: Sequence[Path], remote: Sequence[RunSource] = ()) -> None:
        self.roots = [root.resolve() for root in roots]
        self.title = ", ".join(map(_spelled, roots))
        self.by_name: dict[str, RunSource] = {}
        self._remote = remote
        self._warm: list[Timeline] = []
        self.scan()

    def foremost(self) -> list[RunSource]:
        """What a page draws until the user picks: the latest, live ones first, and always the best."""
        runs = list(self.by_name.values())
        latest = sorted(runs, key=lambda run: (not run.live, 0 if run.live else -(finite(run.status.get("ts")) or 0)))
        best = ranking(runs)[:1]
        return list(dict.fromkeys([*latest[: FOREMOST - 1], *best, *latest]))[:FOREMOST]

    def scan(self) -> None:
        folders = [folder for root in self.roots for folder in find_runs(root)]
        # A name is the path below the roots, so it does not depend on which other runs there are.
        tops = [root.parent if root in folders else root for root in self.roots]
        base = Path(os.path.commonpath(tops)) if tops else Path()
        found: dict[Path, Path] = {}
        for folder in sorted(folders, key=Path.is_symlink):  # a link such as `latest` is no second run
            found.setdefault(folder.resolve(), folder)
        names = {str(folder.relative_to(base)): real for real, folder in found.items()}
        known = {(run.name, run.folder): run for run in self.by_name.values()}
        local = [known.get((name, folder)) or LocalRun(folder, name) for name, folder in names.items()]
        self.by_name = {run.name: run for run in (*self._remote, *local)}
        self.read()
        self._warm = [run.timeline() for run in self.foremost()]  # loaded before a page asks, and across reloads

    def read(self) -> bool:
        """Returns whether there may be more."""
        return sum(run.read() for run in self.by_name.values()) > 0

    def catch_up(self, seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while self.read() and time.monotonic() < deadline:
            pass

    async def follow(self) -> None:
        """Keep reading and scanning, in slices that leave the event loop free."""
        scanned = time.monotonic()
        while True:
            await asyncio.sleep(0.001 if self.read() else POLL_SECONDS)
            if time.monotonic() - scanned > SCAN_SECONDS:
                self.scan()
                scanned = time.monotonic()


def _spelled(folder: Path) -> str:
    """As its user would give it: from the current folder if it lies below, or else in full."""
    folder = folder.absolute()
    return str(folder.relative_to(Path.cwd()) if Path.cwd() in folder.parents else folder)
