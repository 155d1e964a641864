"""Finding, making and holding a run folder, and what it remembers from one start to the next."""

import os
import re
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from dtrain.config import ini
from dtrain.config.opt import Opt
from dtrain.config.paths import url_of
from dtrain.config.sources import GivenValue, from_ini
from dtrain.config.spec import FORMAT, RunSpec, StoredSettings
from dtrain.errors import ConfigError, Error
from dtrain.link.address import LINK
from dtrain.link.journal import JOURNAL, Journal
from dtrain.link.messages import Message, encode
from dtrain.link.status import LOCK, STATUS, encode_status, is_our_lock
from dtrain.log import MASK
from dtrain.remote.manifest import Manifest
from dtrain.remote.mirror import Mirror, Plan
from dtrain.remote.working_copy import WorkingCopy
from dtrain.storage import remote_runs
from dtrain.storage.changes import ChangeLog
from dtrain.storage.checkpoint_store import CheckpointStore
from dtrain.storage.checkpoints import CHECKPOINTS, TREE, check_format
from dtrain.storage.lock import Lock
from dtrain.storage.retention import describe_kept
from dtrain.storage.top_level_files import TOP_LEVEL
from dtrain.storage.tree import FROZEN, Move
from dtrain.utils.files import DRAFT_PREFIX, explain_write_errors, replace_file

CONFIG = "config.ini"
LOG = "log.txt"
_SETTINGS = Path(CHECKPOINTS, "settings.json")  # beside the checkpoints, so that they suffice for a resume


class RunDir:
    """A run's folder, locked until it is closed, with its stored settings, its journal and its checkpoints.

    A working copy has a `mirror`. It is brought up to date on opening, and all of it is sent on closing.
    """

    def __init__(self, path: Path, keep: int) -> None:
        self.path = path.absolute()  # a hook may change the working folder
        self.shown = path  # as messages name it
        self.mirror: Mirror | None = None
        with ExitStack() as stack:
            with explain_write_errors(path):
                stack.callback(Lock(path).release)
                self._descriptor = os.open(path, os.O_RDONLY)  # which follows the folder if that is moved
            stack.callback(os.close, self._descriptor)
            if url_of(path):
                self.mirror = Mirror(WorkingCopy(path, remote_runs.RunLayout()), self._plan_round)
                stack.callback(self.mirror.release)
            self.stored = _read_as_written(path)
            self.checkpoints = CheckpointStore(path, keep)
            stack.callback(self.checkpoints.close)
            self._send_what_ranks_need()
            self._held = stack.pop_all()
        self._journal = Journal(path)

    def _plan_round(self, names: Collection[str], stored: Manifest) -> Plan:
        return remote_runs.plan_round(self.checkpoints.tree, names, stored)

    def _send_what_ranks_need(self) -> None:
        """Send a sharded checkpoint that an earlier start has left unsent, since other hosts read it from the store."""
        latest = self.checkpoints.tree.latest()
        if self.mirror and latest and not latest.whole and latest.name != self.mirror.checkpoint:
            self.mirror.flush()

    @classmethod
    def create(cls, path: Path | None, ctx: Opt) -> Self:
        """Make the folder of a new run: the given one, or else a new one under `work_dir`."""
        folder = new_folder(ctx.work_dir, ctx.name, ctx.tag) if path is None else _claim_folder(path)
        run_dir = cls(folder, ctx.keep)
        if run_dir.stored:
            run_dir.close()
            raise ConfigError(f"Another process has started a run in {path} meanwhile. Start again to resume it.")
        return run_dir

    def store(self, stored: StoredSettings, text: str) -> None:
        """Write the run's settings, with `text` as its config.ini."""
        here = self.path.resolve()
        paths = {key: (absolute, os.path.relpath(absolute, here)) for key, (absolute, _) in stored.paths.items()}
        self.stored = stored.model_copy(update={"paths": paths})
        self._write_settings(text)

    def _write_settings(self, text: str) -> None:
        """Write config.ini, then settings.json. After a kill between the two, the first reads as an edit."""
        assert self.stored
        with explain_write_errors(self.shown):
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)
            replace_file(self.path / CONFIG, text.encode())
            replace_file(self.path / _SETTINGS, self.stored.model_dump_json(indent=1).encode(), sync=True)

    def append(self, messages: Sequence[Message], sync: bool = False) -> None:
        """Add messages, each with its kind in "t", to the journal in one write."""
        with explain_write_errors(self.shown):
            self._journal.append(b"".join(encode(message["t"], **message) for message in messages), sync)

    @property
    def was_moved(self) -> bool:
        """Whether the folder has been moved or renamed since it was opened, and not deleted."""
        try:
            lock = os.stat(LOCK, dir_fd=self._descriptor)
        except OSError:
            return False
        return not ((self.path / LOCK).exists() and os.path.samestat(lock, (self.path / LOCK).stat()))

    def write_status_after_move(self, status: dict[str, Any]) -> None:
        """Write status.json into the folder, wherever that is now."""
        draft = f"{DRAFT_PREFIX}{STATUS}"
        with explain_write_errors(self.shown):
            with open(draft, "wb", opener=partial(os.open, mode=0o666, dir_fd=self._descriptor)) as file:
                file.write(encode_status(status))
            os.replace(draft, STATUS, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def finish_rollbacks(self, changes: ChangeLog) -> None:
        """Make the rollbacks that the journal has, and that a kill kept from reaching the tree."""
        if self.checkpoints.tree.replay_rollbacks(changes.rollbacks):
            self.checkpoints.write_tree()

    def revert_settings(self, values: dict[str, Any], move: Move) -> None:
        """Store the settings as they hold after a rollback, so that giving an undone one again is a change."""
        assert self.stored
        reverted = {key: value for key, value in values.items() if self.stored.values.get(key, value) != value}
        if not reverted:
            return
        config = self.path / CONFIG
        text = config.read_text(encoding="utf-8") if config.exists() else ""
        for key, value in reverted.items():
            text = ini.replace_value(text, key, self.stored.values[key], value)
        changed = {key: (self.stored.values[key], value) for key, value in reverted.items()}
        self.stored.values |= reverted
        self._write_settings(text)
        self.append([{"t": "settings", "s": move.step, "line": move.line, "changed": changed}])

    def describe_checkpoints(self) -> dict[str, Any]:
        """The fields of a `save` message."""
        tree = self.checkpoints.tree
        pinned = tree.pinned_rollback_target()
        harmed = [pin for pin in (*tree.pins_along(), *tree.pins_along(spikes=True)) if pin.worse or pin.spike]
        return {
            "checkpoints": [info.step for info in tree.along()],
            "pinned": pinned.step if pinned else None,
            "unrecovered": [pin.step for pin in harmed if not pin.recovered],
            "kept": describe_kept(tree, self.checkpoints.keep),
        }

    def close(self) -> None:
        with self._held:
            self.checkpoints.close()
            self._journal.close()
            if self.mirror:
                self.mirror.send_rest()


def settings_fields(spec: RunSpec) -> dict[str, Any]:
    """The fields of StoredSettings that follow from the settings alone."""
    config = spec.config
    relative = [key for key in config.paths() if not config.values[key].is_absolute()]
    return {
        "format": FORMAT,
        "values": config.json_values(),
        "origins": config.origins(),
        "secrets": config.given_secrets(),
        "job": spec.job,
        "paths": {key: (os.path.normpath(config.cwd / config.values[key]), "") for key in relative},
    }


def read_stored(folder: Path) -> StoredSettings | None:
    """A run's stored settings, or None if none has started there. Relative paths are as seen from here."""
    stored = _read_as_written(folder)
    return stored and stored.with_relocated_paths(folder)


def _read_as_written(folder: Path) -> StoredSettings | None:
    class Versioned(BaseModel):
        format: int

    path = folder / _SETTINGS
    try:
        text = path.read_bytes()
        check_format(Versioned.model_validate_json(text).format, path)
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


def edits(folder: Path) -> Iterator[GivenValue]:
    """The entries of the run's config.ini that are not as its last start wrote them."""
    stored = _read_as_written(folder)
    if stored and (folder / CONFIG).exists():
        for entry in from_ini(folder / CONFIG):
            if entry.value not in (ini.format_value(stored.values.get(entry.key, MASK)), ini.format_value(MASK)):
                yield entry


def of_job(work_dir: Path, job: str) -> Path | None:
    """The newest run that a launcher's job started."""
    remote_runs.refresh_below(work_dir, journal=False, depth=1)
    for path in sorted(work_dir.glob(f"*/{_SETTINGS}"), key=lambda path: -path.stat().st_mtime):
        if f'"{job}"' in path.read_text(errors="replace"):
            return path.parent.parent
    return None


def _claim_folder(folder: Path) -> Path:
    """Make the folder that the user has named. Raises ConfigError rather than write over a file of theirs."""
    names = (CONFIG, LOG, STATUS, JOURNAL, LINK, *TOP_LEVEL, f"{CHECKPOINTS}/{TREE}", f"{CHECKPOINTS}/{FROZEN}", LOCK)
    clashes = [name for name in names if os.path.lexists(folder / name)]
    # Our own lock, or an empty one, shows that a start was killed before it stored anything.
    only_empty_lock = clashes == [LOCK] and not (folder / LOCK).stat().st_size
    if clashes and not (is_our_lock(folder) or only_empty_lock or url_of(folder)):
        raise ConfigError(f"model_dir = {folder}: it is not a run, and its {clashes[0]} would be lost. Choose another.")
    with explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def new_folder(work_dir: Path, *labels: str) -> Path:
    """Make a folder under `work_dir` that is named for the labels and the time."""
    words = [re.sub(r"[^\w.%+=-]+", "_", label)[:40].strip("._") for label in labels]
    stem = "-".join([*filter(None, words), time.strftime("%Y%m%d-%H%M%S")])
    if url_of(work_dir):  # where other machines may choose a name in the same second
        stem += f"-{secrets.token_hex(2)}"
    with explain_write_errors(work_dir):
        work_dir.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            folder = work_dir / (stem if number == 1 else f"{stem}-{number}")
            try:
                folder.mkdir()
                return folder
            except FileExistsError:
                continue
    raise AssertionError
