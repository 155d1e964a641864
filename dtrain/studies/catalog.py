"""Finding each trial's folder. A trial is identified by its resolved settings, starting point and the app's code."""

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
from dtrain.config.settings import OPERATIONAL_SETTINGS
from dtrain.config.sources import OPTIMIZER
from dtrain.errors import ConfigError, Error
from dtrain.storage import forks, history
from dtrain.storage.run_dir import read_stored
from dtrain.studies.plan import StudyPlan, format_settings
from dtrain.studies.space import Point
from dtrain.studies.starting_point import StartingPoint
from dtrain.studies.versions import CodeVersion
from dtrain.utils.files import explain_write_errors, replace_file

RECORD_FILE = "trial.json"
MAX_LABEL_LENGTH = 80  # of the swept settings in a folder's name
DIGEST_LENGTH = 10
_DERIVED_ORIGINS = (OPTIMIZER, "data", "batch_scaling")  # of the values that follow from what was built


class TrialRecord(BaseModel):
    """What identifies a trial, as its folder stores it."""

    settings: dict[str, Any]  # all that affect the result
    start: str | None  # the digest of its starting point, or None if that cannot be read
    code: str  # the name of a CodeVersion


class Trial(NamedTuple):
    """One run of a study. Its folder may not exist yet."""

    settings: dict[str, Any]  # the swept ones
    folder: Path
    record: TrialRecord

    def write_record(self) -> None:
        """Create the folder and store the record in it, unless it has one."""
        if not (self.folder / RECORD_FILE).exists():
            with explain_write_errors(self.folder):
                self.folder.mkdir(exist_ok=True)
                replace_file(self.folder / RECORD_FILE, self.record.model_dump_json().encode(), sync=True)


class Catalog:
    """Maps points to trials, reusing those that the study's folder had when this process joined the study."""

    def __init__(self, plan: StudyPlan, root: Path, version: CodeVersion) -> None:
        self._plan = plan
        self._root = root
        self.version = version
        self._start_digests: dict[StartingPoint, str | None] = {}
        self._start_errors: dict[StartingPoint, str] = {}  # why those without a digest cannot be read
        self._warnings_given: set[str] = set()

        # By `_settings_key`, the newest first.
        self._recorded: dict[str, list[tuple[Path, TrialRecord]]] = defaultdict(list)
        for path in sorted(root.glob(f"*/{RECORD_FILE}"), key=lambda path: -path.stat().st_mtime_ns):
            record = _read_record(path)
            self._recorded[self._settings_key(record.settings)].append((path.parent, record))

        self._legacy_folders = {  # those without a record, by the digest that ends their names
            path.parent.name.rpartition("-")[2]: path.parent
            for path in root.glob("*/config.ini")
            if not (path.parent / RECORD_FILE).exists()
        }

    def trials(self, point: Point) -> list[Trial]:
        """A point's trials, one for each seed. They stay the same when the space grows around the point."""
        return [self._find_trial(point | seed) for seed in self._plan.space.seeds]

    def trials_of_any_version(self, trial: Trial) -> list[Trial]:
        """The recorded trials that differ from `trial` in nothing but the app's code."""
        recorded = self._recorded.get(self._settings_key(trial.record.settings), [])
        return [
            Trial(trial.settings, folder, record) for folder, record in recorded if record.start == trial.record.start
        ]

    def search_name(self) -> str:
        """A name for the search of this space with these settings, this starting point and this code."""
        space = self._plan.space
        first_trial = self._find_trial(space.first_settings)
        return _digest([first_trial.record.model_dump(), space.axes, self.version.kept])

    def _settings_key(self, settings: Mapping[str, Any]) -> str:
        """Digest a record's settings. A trial from before the app had some setting counts as having its default."""
        return _digest({**self._drop_incidental(self._plan.defaults), **settings})

    def _drop_incidental(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Leave out the settings that do not affect a result, such as `num_workers`, unless they are swept."""
        return {
            key: value
            for key, value in settings.items()
            if key not in OPERATIONAL_SETTINGS or key in self._plan.space.keys
        }

    def _find_trial(self, settings: dict[str, Any]) -> Trial:
        """The existing trial with these swept settings, or else a new one."""
        try:
            config = self._plan.config_with(settings)
        except ConfigError:  # the trial will fail with this error, and the others go on
            values = self._drop_incidental(self._plan.config.json_values() | settings)
            return self._new_trial(settings, TrialRecord(settings=values, start=None, code=self.version.name))
        starting_point = StartingPoint.from_config(config)
        wanted = TrialRecord(
            settings=self._drop_incidental(config.json_values()),
            start=self._start_digest(starting_point),
            code=self.version.name,
        )
        return (
            self._find_recorded_trial(settings, starting_point, wanted)
            or self._adopt_legacy_trial(settings, config, wanted)
            or self._new_trial(settings, wanted)
        )

    def _find_recorded_trial(
        self, settings: dict[str, Any], starting_point: StartingPoint, wanted: TrialRecord
    ) -> Trial | None:
        """Find a trial of an accepted version of the code. A starting point that cannot be read matches any."""
        recorded = self._recorded.get(self._settings_key(wanted.settings), [])
        for version_name in self.version.accepted_names:
            for folder, record in recorded:
                if record.code == version_name and wanted.start in (None, record.start):
                    if wanted.start is None:
                        error = self._start_errors[starting_point]
                        self._warn_once(f"Whether the earlier trials had this start cannot be told: {error}")
                    return Trial(settings, folder, record)
        return None

    def _adopt_legacy_trial(self, settings: dict[str, Any], config: Config, wanted: TrialRecord) -> Trial | None:
        """Find a trial of format 2, and give it the record that it lacks.

        Its folder is named by the settings that were not at their defaults.
        """
        defaults = self._plan.defaults
        values = self._drop_incidental(self._plan.config.json_values()) | settings
        non_default = {key: value for key, value in values.items() if key not in defaults or defaults[key] != value}
        folder = self._legacy_folders.get(_digest(non_default))
        if not folder or not _run_matches_record(folder, wanted, StartingPoint.from_config(config)):
            return None
        self._warn_once(
            "An earlier dtrain made some trials, so whether they had this code and these first weights cannot be told."
            " If they did not, use another model_dir."
        )
        trial = Trial(settings, folder, wanted)
        trial.write_record()
        return trial

    def _new_trial(self, settings: dict[str, Any], record: TrialRecord) -> Trial:
        """Name a folder by the record's digest. One with that digest under another label is the same trial."""
        label = re.sub(r"[^\w.,%+=-]+", "", format_settings(settings, ","))[:MAX_LABEL_LENGTH]
        digest = _digest(record.model_dump())
        folder = min(self._root.glob(f"*-{digest}"), default=self._root / f"{label}-{digest}")
        return Trial(settings, folder, record)

    def _start_digest(self, starting_point: StartingPoint) -> str | None:
        if starting_point not in self._start_digests:
            try:
                self._start_digests[starting_point] = starting_point.digest()
            except ConfigError as error:
                self._start_digests[starting_point] = None
                self._start_errors[starting_point] = str(error)
        return self._start_digests[starting_point]

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            log.std.warning(message)


def _run_matches_record(folder: Path, record: TrialRecord, starting_point: StartingPoint) -> bool:
    """Whether nothing in a run's own files contradicts the record."""
    stored = read_stored(folder)
    if not stored:
        return False
    # A fork's first start message is its parent's.
    first_start = {} if stored.fork else next(iter(history.surviving(folder, ("start",))), {})
    values = first_start.get("settings", stored.values)
    origins = first_start.get("origins", stored.origins)
    for key in starting_point.overridden_keys or record.settings:
        is_comparable = key in values and key in record.settings and origins.get(key) not in _DERIVED_ORIGINS
        if is_comparable and values[key] != record.settings[key]:
            return False
    if stored.fork and starting_point.fork_from and record.start is not None:
        fork = forks.plan(starting_point.fork_from, starting_point.fork_at).fork
        return bool(fork and (fork.step, fork.loss) == (stored.fork.step, stored.fork.loss))
    return True


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def _read_record(path: Path) -> TrialRecord:
    try:
        return TrialRecord.model_validate_json(path.read_bytes())
    except ValidationError:
        raise Error(f"{path} is damaged. Restore it, or delete its folder to have the trial run again.") from None
