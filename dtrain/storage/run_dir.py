"""Finding, making and holding a run folder, and what it remembers from one start to the next."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from dtrain.config import ini
from dtrain.config.opt import Opt
from dtrain.config.sources import Given, from_ini
from dtrain.config.spec import StoredSettings
from dtrain.errors import ConfigError, Error
from dtrain.link.address import LINK
from dtrain.link.journal import JOURNAL, Journal
from dtrain.link.messages import Message, encode
from dtrain.link.status import LOCK, STATUS, is_our_lock
from dtrain.log import MASK
from dtrain.storage.changes import ChangeLog
from dtrain.storage.checkpoints import CHECKPOINTS, TOP_LEVEL, TREE, Checkpoints, check_format
from dtrain.storage.lock import Lock
from dtrain.storage.tree import FROZEN
from dtrain.utils.files import replace_file, writing

CONFIG, LOG = "config.ini", "log.txt"
_SETTINGS = Path(CHECKPOINTS, "settings.json")  # beside the checkpoints, so that they suffice for a resume


class RunDir:
    """Owns a run's folder until it is closed: the lock, the stored settings, the journal and the checkpoints."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path, self.shown = path.absolute(), path  # a hook may change the working folder
        with writing(path):
            self._lock = Lock(path)
        try:
            self.stored, self.checkpoints = _read_as_written(path), Checkpoints(path, keep)
        except BaseException:
            self._lock.release()
            raise
        self._journal = Journal(path)

    @classmethod
    def create(cls, path: Path | None, ctx: Opt) -> Self:
        """For a new run: in the given folder, or else in a new one under `work_dir`."""
        run_dir = cls(new_folder(ctx.work_dir, ctx.name, ctx.tag) if path is None else _given_folder(path), ctx.keep)
        if run_dir.stored:
            run_dir.close()
            raise ConfigError(f"Another process has started a run in {path} meanwhile. Start again to resume it.")
        return run_dir

    def store(self, stored: StoredSettings, text: str) -> None:
        """`text` is config.ini's."""
        paths = {key: (whole, os.path.relpath(whole, self.path.resolve())) for key, (whole, _) in stored.paths.items()}
        self.stored = stored.model_copy(update={"paths": paths})
        self._write_settings(text)

    def _write_settings(self, text: str) -> None:
        """config.ini goes first: after a kill between the two, it reads as an edit, and is obeyed."""
        assert self.stored
        with writing(self.shown):
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)
            replace_file(self.path / CONFIG, text.encode())
            replace_file(self.path / _SETTINGS, self.stored.model_dump_json(indent=1).encode(), sync=True)

    def append(self, messages: Sequence[Message], sync: bool = False) -> None:
        """Add messages, each with its kind in "t", to the journal in one write."""
        with writing(self.shown):
            self._journal.append(b"".join(encode(message["t"], **message) for message in messages), sync)

    def finish_rollbacks(self, changes: ChangeLog) -> None:
        """Do any that a kill kept from reaching the checkpoints."""
        if self.checkpoints.tree.finish(changes.rollbacks):
            self.checkpoints.write_tree()

    def take_back(self, values: dict[str, Any]) -> None:
        """After a rollback, store the settings as they now hold, so that giving an undone one again is a change."""
        assert self.stored
        if values := {key: value for key, value in values.items() if self.stored.values.get(key, value) != value}:
            text = (self.path / CONFIG).read_text(encoding="utf-8") if (self.path / CONFIG).exists() else ""
            for key, value in values.items():
                text = ini.with_value(text, key, self.stored.values[key], value)
            self.stored.values |= values
            self._write_settings(text)

    def kept(self) -> dict[str, Any]:
        """The fields of a `save` message."""
        tree = self.checkpoints.tree
        steps, back = [info.step for info in tree.along()], tree.way_back()
        return {"checkpoints": steps, "pinned": back and back.step, "kept": tree.listing(self.checkpoints.keep)}

    def close(self) -> None:
        self.checkpoints.close()
        self._journal.close()
        self._lock.release()


def read_stored(folder: Path) -> StoredSettings | None:
    """None if no run has started there. Relative paths are as seen from the present working folder."""
    stored = _read_as_written(folder)
    return stored and stored.seen_from_here(folder)


def _read_as_written(folder: Path) -> StoredSettings | None:
    class Versioned(BaseModel):
        format: int

    path = folder / _SETTINGS
    try:
        check_format(Versioned.model_validate_json(text := path.read_bytes()).format, path)
        stored = StoredSettings.model_validate_json(text)
    except FileNotFoundError:
        if not any((folder / CHECKPOINTS).glob("step-*")):
            return None
        raise Error(f"{path} is missing, so the checkpoints beside it cannot be resumed. Restore it.") from None
    except OSError as error:
        raise ConfigError(f"model_dir = {folder}: {error.strerror}.") from None
    except ValidationError:
        raise Error(f"{path} is damaged. Restore it from a copy of the run.") from None
    stored.secrets += [key for key, value in stored.values.items() if value == MASK]  # as format 1 had a SecretStr
    stored.values = {key: value for key, value in stored.values.items() if value != MASK}
    return stored


def edits(folder: Path) -> Iterator[Given]:
    """The entries of the run's config.ini that are not as its last start wrote them."""
    if (stored := _read_as_written(folder)) and (folder / CONFIG).exists():
        for entry in from_ini(folder / CONFIG):
            if entry.value not in (ini.spelled(stored.values.get(entry.key, MASK)), ini.spelled(MASK)):
                yield entry


def of_job(work_dir: Path, job: str) -> Path | None:
    """The newest run that a launcher's job started."""
    for path in sorted(work_dir.glob(f"*/{_SETTINGS}"), key=lambda path: -path.stat().st_mtime):
        if f'"{job}"' in path.read_text(errors="replace"):
            return path.parent.parent
    return None


def _given_folder(folder: Path) -> Path:
    """Nothing of the user's is written over. Our own lock shows that a start was killed before it stored anything."""
    names = (CONFIG, LOG, STATUS, JOURNAL, LINK, *TOP_LEVEL, f"{CHECKPOINTS}/{TREE}", f"{CHECKPOINTS}/{FROZEN}", LOCK)
    clashes = [name for name in names if os.path.lexists(folder / name)]
    if clashes and not is_our_lock(folder) and (clashes != [LOCK] or (folder / LOCK).stat().st_size):
        raise ConfigError(f"model_dir = {folder}: it is not a run, and its {clashes[0]} would be lost. Choose another.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def new_folder(work_dir: Path, *labels: str) -> Path:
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
