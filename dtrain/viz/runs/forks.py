"""Finding the forks of the runs that a dashboard was given by name."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from dtrain.config.paths import run_path
from dtrain.link.folders import find_runs
from dtrain.link.journal import stamp
from dtrain.link.view import MALFORMED_ERRORS

_SETTINGS = "checkpoints/settings.json"


class ForkFinder:
    """Looks for a run's forks where they are made: beside it, and in its `work_dir`."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[object, Path | None]] = {}  # by folder: its settings' stamp, and its parent

    def find(self, run: Path, work_dirs: Collection[Path]) -> Iterator[Path]:
        """The forks of `run`, and their forks in turn. All folders are resolved."""
        places = dict.fromkeys((run.parent, *work_dirs))
        parents = {folder: self._parent_of(folder) for place in places for folder in find_runs(place, depth=1)}
        family = [run]
        for member in family:
            for folder, parent in parents.items():
                if parent == member and folder not in family and not folder.is_symlink():
                    family.append(folder)
                    yield folder

    def _parent_of(self, folder: Path) -> Path | None:
        now = stamp(folder / _SETTINGS)
        if folder not in self._known or self._known[folder][0] != now:
            parent = None
            with suppress(OSError, *MALFORMED_ERRORS):  # as for a run that is no fork
                parent = run_path(json.loads((folder / _SETTINGS).read_bytes())["fork"]["run"]).resolve()
            self._known[folder] = now, parent
        return self._known[folder][1]
