"""Finding, making and locking a run folder, and what it remembers from one start to the next."""

import re
import time
from itertools import count
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from dtrain.config.opt import Opt
from dtrain.config.spec import StoredSettings
from dtrain.errors import ConfigError, Error
from dtrain.files import replace_file, writing
from dtrain.link.journal import Journal
from dtrain.link.status import LOCK
from dtrain.storage.checkpoints import CHECKPOINTS, Checkpoints, check_format

_SETTINGS = Path(CHECKPOINTS, "settings.json")  # beside the checkpoints, so that they suffice for a resume


class RunDir:
    """Owns a run's folder until it is closed: the lock, the stored settings, the journal and the checkpoints."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path, self._lock = path, FileLock(path / LOCK)
        with writing(path):
            try:
                self._lock.acquire(timeout=1)  # long enough to outlast a reader that is only looking
            except Timeout:
                raise ConfigError(
                    f"Another process is training in {path}. Stop it, or choose another model_dir."
                ) from None
        self.checkpoints, self.journal = Checkpoints(path, keep), Journal(path)

    @classmethod
    def create(cls, path: Path | None, ctx: Opt) -> Self:
        """For a new run: in the given folder, or else in a new one under `work_dir`."""
        run_dir = cls(_make(path, ctx.work_dir, ctx.name, ctx.tag), ctx.keep)
        if read_stored(run_dir.path):
            run_dir.close()
            raise ConfigError(f"Another process has started a run in {path} meanwhile. Start again to resume it.")
        return run_dir

    def store(self, stored: StoredSettings, ini: str) -> None:
        with writing(self.path):
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)
            replace_file(self.path / _SETTINGS, stored.model_dump_json(indent=1).encode(), sync=True)
            replace_file(self.path / "config.ini", ini.encode())
        self.checkpoints.link()

    def close(self) -> None:
        self.checkpoints.close()
        self.journal.close()
        self._lock.release()


def read_stored(folder: Path) -> StoredSettings | None:
    """None if no run has started there."""

    class Versioned(BaseModel):
        format: int

    path = folder / _SETTINGS
    try:
        check_format(Versioned.model_validate_json(text := path.read_bytes()).format, path)
        return StoredSettings.model_validate_json(text)
    except FileNotFoundError:
        if not any((folder / CHECKPOINTS).glob("step-*")):
            return None
        raise Error(f"{path} is missing, so the checkpoints beside it cannot be resumed. Restore it.") from None
    except OSError as error:
        raise ConfigError(f"model_dir = {folder}: {error.strerror}.") from None
    except ValidationError:
        raise Error(f"{path} is damaged. Restore it from a copy of the run.") from None


def of_job(work_dir: Path, job: str) -> Path | None:
    """The newest run that a launcher's job started."""
    for path in sorted(work_dir.glob(f"*/{_SETTINGS}"), key=lambda path: -path.stat().st_mtime):
        if f'"{job}"' in path.read_text(errors="replace"):
            return path.parent.parent
    return None


def _make(folder: Path | None, work_dir: Path, *labels: str) -> Path:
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
