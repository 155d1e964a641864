"""Finding, making and locking a run folder, and what it remembers from one start to the next."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from dtrain.errors import ConfigError, Error
from dtrain.link.status import LOCK, replace_file

FORMAT = 1
CHECKPOINTS = "checkpoints"
_MEMORY = Path(CHECKPOINTS, "settings.json")  # beside the checkpoints, so that they suffice for a resume


class Stored(BaseModel):
    """The settings of a run's latest start, and the choices that it must keep to stay exact."""

    format: int = FORMAT
    values: dict[str, Any]
    origins: dict[str, str]
    job: str  # the launcher's name for the job
    workers: int
    threads: int
    channels_last: bool
    samples: int | None  # in the training set


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn the system's refusal to write into one clear message."""
    try:
        yield
    except OSError as error:
        why = "it has been deleted" if isinstance(error, FileNotFoundError) and not folder.exists() else error.strerror
        raise Error(f"Cannot write to {folder}: {why or error}. Any earlier checkpoints are untouched.") from error


def check_format(found: Any, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise ConfigError(f"{path} has format version {found}, and this dtrain reads up to {FORMAT}. Upgrade dtrain.")


def read_stored(folder: Path) -> Stored | None:
    """None if no run has started there."""

    class Versioned(BaseModel):
        format: int

    path = folder / _MEMORY
    try:
        check_format(Versioned.model_validate_json(text := path.read_bytes()).format, path)
        return Stored.model_validate_json(text)
    except FileNotFoundError:
        if not any((folder / CHECKPOINTS).glob("step-*")):
            return None
        raise Error(f"{path} is missing, so the checkpoints beside it cannot be resumed. Restore it.") from None
    except OSError as error:
        raise ConfigError(f"model_dir = {folder}: {error.strerror}.") from None
    except ValidationError:
        raise Error(f"{path} is damaged. Restore it from a copy of the run.") from None


def write_stored(folder: Path, stored: Stored, ini: str) -> None:
    with writing(folder):
        (folder / CHECKPOINTS).mkdir(exist_ok=True)
        replace_file(folder / _MEMORY, stored.model_dump_json(indent=1).encode(), sync=True)
        replace_file(folder / "config.ini", ini.encode())


def of_job(work_dir: Path, job: str) -> Path | None:
    """The newest run that a launcher's job started."""
    for path in sorted(work_dir.glob(f"*/{_MEMORY}"), key=lambda path: -path.stat().st_mtime):
        if f'"{job}"' in path.read_text(errors="replace"):
            return path.parent.parent
    return None


def make(folder: Path | None, work_dir: Path, *labels: str) -> Path:
    """Make the given folder, or else a new one under `work_dir`. Nothing of the user's is written over."""
    if folder is not None:
        clashes = [
            name for name in ("config.ini", "log.txt", "model_latest.pt", "model_best.pt") if (folder / name).exists()
        ]
        if clashes and not (folder / LOCK).exists():
            raise ConfigError(
                f"model_dir = {folder}: it is not a run, and its {clashes[0]} would be lost. Choose another."
            )
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        return folder
    words = [re.sub(r"[^\w.%+=-]+", "_", label)[:40].strip("._") for label in labels]
    stem = "-".join([*filter(None, words), time.strftime("%Y%m%d-%H%M%S")])
    with writing(work_dir):
        work_dir.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            try:
                (folder := work_dir / (stem if number == 1 else f"{stem}-{number}")).mkdir()
                return folder
            except FileExistsError:
                continue
    raise AssertionError


def lock(folder: Path) -> FileLock:
    """Keep other trainers out until the lock is released or the process ends."""
    held = FileLock(folder / LOCK)
    with writing(folder):
        try:
            held.acquire(timeout=1)  # long enough to outlast a reader that is only looking
        except Timeout:
            raise ConfigError(
                f"Another process is training in {folder}. Stop it, or choose another model_dir."
            ) from None
    return held
