"""Which folder is which trial. A trial is known by all its resolved settings, its start and the app's code."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from dtrain import log
from dtrain.config.config import Config
from dtrain.config.settings import INCIDENTAL
from dtrain.config.sources import OPTIMIZER
from dtrain.errors import ConfigError, Error
from dtrain.storage import forks, history
from dtrain.storage.run_dir import read_stored
from dtrain.studies.plan import StudyPlan, label
from dtrain.studies.space import Point
from dtrain.studies.starts import Start
from dtrain.studies.versions import Version
from dtrain.utils.files import replace_file, writing

RECORD = "trial.json"
MAX_LABEL = 80
_ADOPTED = OPTIMIZER, "data", "batch_scaling"  # the origins of values that follow from what was built


class Record(BaseModel):
    """What a trial was made with."""

    settings: dict[str, Any]
    start: str | None  # a digest, or None if it cannot be read
    code: str  # a version's name


class Trial(NamedTuple):
    settings: dict[str, Any]  # the swept ones
    folder: Path
    record: Record

    def write_record(self) -> None:
        if not (self.folder / RECORD).exists():
            with writing(self.folder):
                self.folder.mkdir(exist_ok=True)
                replace_file(self.folder / RECORD, self.record.model_dump_json().encode(), sync=True)


class Catalog:
    """Owns the records of the trials that a study's folder had when this process joined it."""

    def __init__(self, plan: StudyPlan, root: Path, version: Version) -> None:
        self._plan, self._root, self.version = plan, root, version
        self._starts: dict[Start, str | None] = {}
        self._unread: dict[Start, str] = {}  # why
        self._said: set[str] = set()
        self._recorded: dict[str, list[tuple[Path, Record]]] = defaultdict(list)  # by settings, the newest first
        for path in sorted(root.glob(f"*/{RECORD}"), key=lambda path: -path.stat().st_mtime_ns):
            record = _read(path)
            self._recorded[self._key(record.settings)].append((path.parent, record))
        self._unrecorded = {  # by the digest in their names
            path.parent.name.rpartition("-")[2]: path.parent
            for path in root.glob("*/config.ini")
            if not (path.parent / RECORD).exists()
        }

    def trials(self, point: Point) -> list[Trial]:
        """One for each seed. It stays the same trial when the space grows around it."""
        return [self._trial(point | seed) for seed in self._plan.space.seeds]

    def of_earlier_code(self, trial: Trial) -> list[Trial]:
        """The trials that differ from this one only in the app's code."""
        records = self._recorded.get(self._key(trial.record.settings), [])
        return [Trial(trial.settings, *found) for found in records if found[1].start == trial.record.start]

    def search_name(self) -> str:
        """For the search of this space, with these settings, this start and this code."""
        space = self._plan.space
        return _digest([self._trial(space.first).record.model_dump(), space.axes, self.version.kept])

    def _key(self, settings: Mapping[str, Any]) -> str:
        """A trial from before the app had some setting counts as having its default."""
        return _digest({**self._essential(self._plan.defaults), **settings})

    def _essential(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A setting such as `num_workers` counts only where it is swept."""
        return {key: value for key, value in settings.items() if key not in INCIDENTAL or key in self._plan.space.keys}

    def _trial(self, settings: dict[str, Any]) -> Trial:
        try:
            config = self._plan.config_of(settings)
        except ConfigError:  # the trial will fail with this error, and the others go on
            values = self._essential(self._plan.config.plain() | settings)
            return self._new(settings, Record(settings=values, start=None, code=self.version.name))
        start = Start.of(config)
        wanted = Record(settings=self._essential(config.plain()), start=self._start(start), code=self.version.name)
        recorded = self._recorded.get(self._key(wanted.settings), [])
        for code in self.version.accepted:
            for folder, record in recorded:
                if record.code == code and wanted.start in (None, record.start):
                    if wanted.start is None:
                        self._say(f"Whether the earlier trials had this start cannot be told: {self._unread[start]}")
                    return Trial(settings, folder, record)
        return self._adopted(settings, config, wanted) or self._new(settings, wanted)

    def _new(self, settings: dict[str, Any], record: Record) -> Trial:
        name = re.sub(r"[^\w.,%+=-]+", "", label(settings, ","))[:MAX_LABEL]
        digest = _digest(record.model_dump())
        return Trial(settings, min(self._root.glob(f"*-{digest}"), default=self._root / f"{name}-{digest}"), record)

    def _start(self, start: Start) -> str | None:
        if start not in self._starts:
            try:
                self._starts[start] = start.digest()
            except ConfigError as error:
                self._starts[start], self._unread[start] = None, str(error)
        return self._starts[start]

    def _adopted(self, settings: dict[str, Any], config: Config, wanted: Record) -> Trial | None:
        """A trial of format 2 has no record. It is named by the settings that were not at their defaults."""
        every, defaults = self._essential(self._plan.config.plain()) | settings, self._plan.defaults
        chosen = {key: value for key, value in every.items() if key not in defaults or defaults[key] != value}
        folder = self._unrecorded.get(_digest(chosen))
        if not (folder and _began_as(folder, wanted, Start.of(config))):
            return None
        self._say(
            "An earlier dtrain made some trials, so whether they had this code and these first weights cannot be told."
            " If they did not, use another model_dir."
        )
        (trial := Trial(settings, folder, wanted)).write_record()
        return trial

    def _say(self, doubt: str) -> None:
        if doubt not in self._said:
            self._said.add(doubt)
            log.std.warning(doubt)


def _began_as(folder: Path, wanted: Record, start: Start) -> bool:
    """Whether a run's own files agree with the record, as far as they tell."""
    if not (stored := read_stored(folder)):
        return False
    first = next(iter(history.surviving(folder, ("start",))), {}) if not stored.fork else {}
    values, origins = first.get("settings", stored.values), first.get("origins", stored.origins)
    keys = [key for key in (start.given or wanted.settings) if key in values and origins.get(key) not in _ADOPTED]
    if any(values[key] != wanted.settings[key] for key in keys if key in wanted.settings):
        return False
    if stored.fork and start.fork_from and wanted.start is not None:
        now = forks.plan(start.fork_from, start.fork_at).fork
        return bool(now and (now.step, now.loss) == (stored.fork.step, stored.fork.loss))
    return True


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]


def _read(path: Path) -> Record:
    try:
        return Record.model_validate_json(path.read_bytes())
    except ValidationError:
        raise Error(f"{path} is damaged. Restore it, or delete its folder to have the trial run again.") from None
