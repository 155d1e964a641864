"""study.json, which lists the trials that a study ranks. Its folder may hold others, from earlier code or settings."""

import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from dtrain.link.journal import stamp
from dtrain.link.status import is_live
from dtrain.utils.files import check_safe_to_overwrite, explain_write_errors, replace_file

STUDY_INDEX = "study.json"
TRIAL_RECORD = "trial.json"  # in each trial's folder
CLAIMS_FOLDER = ".claims"  # in which each process of the study holds the lock of a folder of its own
PROCESS_PREFIX = "process-"


class StudyIndex(BaseModel):
    """The trials of a study's latest start, and how far it has come."""

    points: list[list[str]]  # the folders of each point's trials, which need not exist yet
    lineage: str | None = None  # if the study evolves: the path of its lineage, from the study's folder
    rounds: int = 0  # in which it evolves
    settings: dict[str, dict[str, Any]] = {}  # the swept ones that each trial trains with, by its folder
    code: str | None = None  # the name of the version of the app's code
    points_to_come: int = 0  # that a search has yet to choose
    rung: float | None = None  # the share of the trials' steps at which the next halving is, if there is one

    def write(self, study: Path) -> None:
        with explain_write_errors(study):
            replace_file(study / STUDY_INDEX, self.model_dump_json().encode())


class Placing(NamedTuple):
    """A trial's place in its study's index."""

    point: int
    position: int  # among the point's trials
    plan: StudyIndex


Placings = dict[str, Placing]  # by the name of the trial's folder


def check_index_is_ours(study: Path) -> None:
    """Raise ConfigError if the index would overwrite a file that no study wrote."""
    check_safe_to_overwrite(study / STUDY_INDEX, rb'\A\{"points":')


def read_index(study: Path) -> StudyIndex | None:
    """A folder's index, or None if it has none that can be read."""
    with suppress(OSError, ValueError):
        return StudyIndex.model_validate_json((study / STUDY_INDEX).read_bytes())
    return None


def read_placings(study: Path) -> Placings | None:
    """The place of each of a study's trials. None if the folder has no index."""
    return _read_placings(study, stamp(study / STUDY_INDEX))


@lru_cache(maxsize=256)
def _read_placings(study: Path, file_stamp: object) -> Placings | None:
    index = read_index(study)
    if index is None:
        return None
    return {
        name: Placing(point, position, index)
        for point, names in enumerate(index.points)
        for position, name in enumerate(names)
    }


def is_running(study: Path) -> bool:
    """Whether some process works on a study. One in object storage is held as a run is."""
    return is_live(study) or any(map(is_live, (study / CLAIMS_FOLDER).glob(f"{PROCESS_PREFIX}*")))


def code_version(trial: Path) -> str | None:
    """The name of the version of the app's code that made a trial, or None if the run is no trial."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((trial / TRIAL_RECORD).read_bytes())["code"])
    return None
