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
from dtrain.storage import forks, history, upgrade
from dtrain.storage.run_dir import read_stored
from dtrain.studies.plan import StudyPlan, format_settings
from dtrain.studies.space import Point
from dtrain.studies.starting_point import StartingPoint
from dtrain.studies.versions import CodeVersion
from dtrain.summaries.study_index import TRIAL_RECORD
from dtrain.utils.files import explain_write_errors, replace_file

MAX_LABEL_LENGTH = 80  # of the swept settings in a folder's name
DIGEST_LENGTH = 10
_DERIVED_ORIGINS = (OPTIMIZER, "data", "batch_scaling")  # of the values that follow from what was built


class TrialRecord(BaseModel):
    """What identifies a trial, as its folder stores it."""

    settings: dict[str, Any]  # all that affect the result
    start: str | None  # the digest of its starting point, or None if that cannot be read
    code: str  # the name of a CodeVersion
    evolves: bool = False  # such a trial is found through its lineage, and a fork has the record of its first ancestor


class Descent(NamedTuple):
    """Where a trial of an evolving study comes from, if it is a fork of another."""

    founder: "Trial"  # its first ancestor
    parent: Path
    step: int  # of the fork
    schedule: list[Any]  # the founder's, and all the changes since


class Trial(NamedTuple):
    """One run of a study. Its folder may not exist yet."""

    settings: dict[str, Any]  # the swept ones
    folder: Path
    record: TrialRecord
    descent: Descent | None = None

    def given_settings(self) -> dict[str, Any]:
        """The settings that set the trial apart. A descendant has its first ancestor's, and a schedule of changes."""
        if not self.descent:
            return self.settings
        founder, parent, step, schedule = self.descent
        stored = read_stored(self.folder)  # which knows the parent's path as it was spelt at the first start
        fork_from = stored.values["fork_from"] if stored else parent
        return founder.settings | {"fork_from": fork_from, "fork_at": f"{step} steps", "schedule": schedule}

    def write_record(self) -> None:
        """Create the folder and store the record in it, unless it has one."""
        if not (self.folder / TRIAL_RECORD).exists():
            with explain_write_errors(self.folder):
                self.folder.mkdir(exist_ok=True)
                replace_file(
                    self.folder / TRIAL_RECORD, self.record.model_dump_json(exclude_defaults=True).encode(), sync=True
                )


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
        for path in sorted(root.glob(f"*/{TRIAL_RECORD}"), key=lambda path: -path.stat().st_mtime_ns):
            record = _read_record(path)
            if not record.evolves:
                self._recorded[self._settings_key(record.settings)].append((path.parent, record))

        self._legacy_folders = {  # those without a record, by the digest that ends their names
            path.parent.name.rpartition("-")[2]: path.parent
            for path in root.glob("*/config.ini")
            if not (path.parent / TRIAL_RECORD).exists()
        }

    def trials(self, point: Point) -> list[Trial]:
        """A point's trials, one for each seed and fold. They stay the same when the space grows around the point."""
        space = self._plan.space
        return [self._find_trial(space.settings_at(point) | repeat) for repeat in space.repeats]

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
        return _digest([first_trial.record.model_dump(exclude_defaults=True), space.axes, self.version.kept])

    def evolution_names(self, first_points: list[Point], rounds: int) -> list[str]:
        """A name for the evolution of these points under each accepted version of the code. The present one is last."""
        space = self._plan.space
        record = self._wanted_record(space.first_settings)
        identity = [self._changed_settings(record.settings), record.start, space.axes, space.repeats, first_points]
        return [_digest([identity, rounds, code]) for code in self.version.accepted_names]

    def member_folder(self, evolution_name: str, member: int, settings: Mapping[str, Any]) -> str:
        """The name of the folder for one of a member's trials."""
        return f"{member:03}-{_label(settings)}-{_digest([evolution_name, member, settings])}"

    def member_trial(self, settings: dict[str, Any], folder: Path) -> Trial:
        """A trial that an evolution starts with."""
        return Trial(settings, folder, self._wanted_record(settings).model_copy(update={"evolves": True}))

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

    def _changed_settings(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that are swept, or do not have dtrain's own default. Another version of dtrain has the same."""
        schema = self._plan.config.schema
        defaults = {key: value for key, value in self._plan.defaults.items() if not schema[key].by_app}
        return {
            key: value
            for key, value in values.items()
            if key in self._plan.space.keys or key not in defaults or defaults[key] != value
        }

    def _wanted_record(self, settings: dict[str, Any]) -> TrialRecord:
        """The record that a new trial with these swept settings has."""
        try:
            config = self._plan.config_with(settings)
        except ConfigError:  # the trial will fail with this error, and the others go on
            return self._record_of_invalid(settings)
        return self._record_of(config)

    def _record_of(self, config: Config) -> TrialRecord:
        start = self._start_digest(StartingPoint.from_config(config))
        return TrialRecord(settings=self._drop_incidental(config.json_values()), start=start, code=self.version.name)

    def _record_of_invalid(self, settings: dict[str, Any]) -> TrialRecord:
        values = self._drop_incidental(self._plan.config.json_values() | settings)
        return TrialRecord(settings=values, start=None, code=self.version.name)

    def _find_trial(self, settings: dict[str, Any]) -> Trial:
        """The existing trial with these swept settings, or else a new one."""
        try:
            config = self._plan.config_with(settings)
        except ConfigError:  # the trial will fail with this error, and the others go on
            return self._new_trial(settings, self._record_of_invalid(settings))
        wanted = self._record_of(config)
        return (
            self._find_recorded_trial(settings, StartingPoint.from_config(config), wanted)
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
        defaults = upgrade.settings_as_in_format2(self._plan.defaults)
        values = upgrade.settings_as_in_format2(self._drop_incidental(self._plan.config.json_values()) | settings)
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
        digest = _digest(record.model_dump(exclude_defaults=True))
        folder = min(self._root.glob(f"*-{digest}"), default=self._root / f"{_label(settings)}-{digest}")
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
    wanted = upgrade.settings_as_in_format2(record.settings)
    for key in starting_point.overridden_keys or wanted:
        is_comparable = key in values and key in wanted and origins.get(key) not in _DERIVED_ORIGINS
        if is_comparable and values[key] != wanted[key]:
            return False
    if stored.fork and starting_point.fork_from and record.start is not None:
        fork = forks.plan(starting_point.fork_from, starting_point.fork_at).fork
        return bool(fork and (fork.step, fork.loss) == (stored.fork.step, stored.fork.loss))
    return True


def _label(settings: Mapping[str, Any]) -> str:
    return re.sub(r"[^\w.,%+=-]+", "", format_settings(settings, ","))[:MAX_LABEL_LENGTH]


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def _read_record(path: Path) -> TrialRecord:
    try:
        return TrialRecord.model_validate_json(path.read_bytes())
    except ValidationError:
        raise Error(f"{path} is damaged. Restore it, or delete its folder to have the trial run again.") from None
