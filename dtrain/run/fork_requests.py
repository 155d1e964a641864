"""The `fork` command: the chief starts its own app again, as a fork in a new folder beside the run.

The words come from the process's memory and from checked settings, and no shell reads them. The fork is a run of its
own, which outlives its parent. The command is answered once the fork trains, or has failed to start.
"""

import fcntl
import os
import re
import secrets
import shlex
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from dtrain import log
from dtrain.checkpointing.checkpointer import Checkpointer
from dtrain.config.config import Config
from dtrain.config.form import check_fork_setting
from dtrain.config.paths import address_of, url_of
from dtrain.config.sources import FLAG
from dtrain.engine.build import Engine
from dtrain.errors import ConfigError, Diverged, Error, describe_exit
from dtrain.link.command_line import as_flag
from dtrain.link.messages import MAX_FORKS, Command, ForkOrder
from dtrain.link.status import STATUS, is_live
from dtrain.run.invocation import Invocation, Origin, secret_entries, setting_from_file
from dtrain.storage.changes import USER
from dtrain.storage.run_dir import RunDir, read_stored
from dtrain.storage.tree import Info

OUTPUT = "output.txt"  # in a fork's folder: what it prints. Its processes hold a lock on it
FOLDER_VARIABLE = "DTRAIN_FORK_FOLDER"  # the only folder that the started process may train in
_ERROR_BYTES = 1 << 16  # of the output's end, in which the cause of a failure is looked for
_ERROR_LINE = re.compile(
    r"(?m)^(?:\[rank\d+\]: )?(?:error(?: on rank \d+)?: (.*)|((?!torch\.distributed)[\w.]+(?:Error|Exception)\b.*))"
)


def require_fork_folder(config: Config) -> None:
    """In a process that was started as a fork, raise ConfigError if the app's code has chosen another folder."""
    expected = os.environ.pop(FOLDER_VARIABLE, None)
    folder = config.ctx.model_dir
    if expected and expected != (folder and address_of(folder)):
        raise ConfigError("The app does not take model_dir from its command line, so that cannot start a fork.")


@dataclass
class _Starting:
    """A fork that has not begun to train yet."""

    process: subprocess.Popen[bytes]
    held: list[Info]  # the checkpoint that it will copy, if there is one


@dataclass
class _Request:
    """A command that awaits its answer. Every rank has it, so that all number their acks alike."""

    command: Command
    step: int
    folder: Path


class ForkRequests:
    """Starts forks, and answers their commands. Every rank calls its methods; only the chief has a `run_dir`."""

    def __init__(self, engine: Engine, checkpointer: Checkpointer, run_dir: RunDir | None) -> None:
        self._config = engine.steering.config
        self._changes = engine.steering.changes
        self._cluster = engine.runtime.cluster
        self._checkpointer = checkpointer
        self._run_dir = run_dir
        self._invocation: Invocation | None = None
        self._waiting: list[_Request] = []
        self._starting: dict[Path, _Starting] = {}  # on the chief, by their folders
        self._has_started_any = False
        self._refusal = "a dry run has no checkpoints"  # of every request, or ""

    def allow(self, origin: Origin) -> None:
        """Start forks from now on, if the way that the run was started lets it."""
        self._invocation = origin.invocation
        self._refusal = origin.no_forks

    def obey(self, command: Command, by: str) -> None:
        """Start a fork, which `poll` answers for. A ConfigError means that nothing was started."""
        if by != USER:  # the fork's own hooks would ask again
            raise ConfigError("a hook cannot fork")
        order = ForkOrder.model_validate(command.val)
        order.expand_lr(self._config.values)
        self._cluster.from_chief(lambda: self._check(order))
        if order.at == "now":
            try:
                self._checkpointer.save()
            except Diverged as error:
                raise ConfigError(str(error)) from None
        self._checkpointer.wait()
        if self._checkpointer.sender.has_parcels:  # the fork needs every rank's shards
            self._checkpointer.send()
        self._waiting.append(self._cluster.from_chief(lambda: self._start(command, order)))

    def poll(self) -> None:
        """Answer for the forks that have begun to train, or have ended before that."""
        if not self._waiting:
            return
        failures = self._cluster.from_chief(self._take_outcomes)
        for request in [request for request in self._waiting if request.folder in failures]:
            self._waiting.remove(request)
            self._answer(request, failures[request.folder])

    def close(self) -> None:
        """Answer for the forks that are still starting as the run ends. They go on by themselves."""
        failures = self._take_outcomes()
        while self._waiting:
            request = self._waiting.pop(0)
            self._answer(request, failures.get(request.folder, ""), starting=request.folder not in failures)
        if self._run_dir and self._has_started_any and (running := running_forks(self._run_dir.path)):
            viz = shlex.join(["dtrain", "viz", address_of(self._run_dir.path)])
            log.std.info("These forks train on: %s. To watch them: %s", ", ".join(map(address_of, running)), viz)

    def _answer(self, request: _Request, failure: str, **fields: Any) -> None:
        self._changes.acknowledge(
            request.command, USER, request.step, failure, fork=address_of(request.folder), **fields
        )

    # The rest runs on the chief.

    def _check(self, order: ForkOrder) -> None:
        if self._refusal:
            raise ConfigError(self._refusal)
        assert self._run_dir
        for key, text in order.settings.items():
            check_fork_setting(self._config, key, text)
        if len(running := running_forks(self._run_dir.path)) >= MAX_FORKS:
            names = ", ".join(folder.name for folder in running)
            raise ConfigError(f"at most {MAX_FORKS} forks train at a time. Stop one of {names}")

    def _start(self, command: Command, order: ForkOrder) -> _Request:
        assert self._run_dir and self._invocation
        tree = self._run_dir.checkpoints.tree
        line, step = tree.fork_point(order.at)
        try:
            folder = _make_folder(self._run_dir.path)
            place = {"model_dir": address_of(folder), "fork_from": address_of(self._run_dir.path)}
            process = self._spawn(folder, order.settings | place | {"fork_at": f"{step}@{line}"})
        except OSError as error:
            raise ConfigError(f"the fork could not be started: {error}") from None
        held = tree.along(tree.route(line, step))[-1:]
        tree.being_forked += held
        self._has_started_any = True
        self._starting[folder] = _Starting(process, held)
        return _Request(command, step, folder)

    def _spawn(self, folder: Path, settings: dict[str, str]) -> subprocess.Popen[bytes]:
        assert self._invocation
        words = [*self._invocation.words, *(as_flag(key, text) for key, text in settings.items())]
        for entry in secret_entries(self._config):
            words += (
                [as_flag(entry.key, entry.value)] if entry.origin == FLAG else setting_from_file(entry, self._config)
            )
        with (folder / OUTPUT).open("ab") as output:
            with suppress(OSError):  # without locks, a fork counts only once it trains
                fcntl.flock(output, fcntl.LOCK_SH)
            process = subprocess.Popen(
                words,
                cwd=self._invocation.cwd,
                env=self._invocation.environment | {FOLDER_VARIABLE: address_of(folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # a signal for the parent is not meant for it
            )
        threading.Thread(target=process.wait, name="dtrain-fork", daemon=True).start()
        return process

    def _take_outcomes(self) -> dict[Path, str]:
        """The forks that are no longer starting, each with the cause of its failure or ""."""
        failures = {}
        for folder, fork in list(self._starting.items()):
            assert self._run_dir
            status = fork.process.returncode  # first, since a short fork may write its status and end meanwhile
            if _has_begun(folder):
                failures[folder] = ""
            elif status is not None:
                failures[folder] = _describe_failure(folder, status)
            else:
                continue
            for checkpoint in fork.held:
                self._run_dir.checkpoints.tree.being_forked.remove(checkpoint)
            del self._starting[folder]
        return failures


def running_forks(folder: Path) -> list[Path]:
    """The other forks that commands have started from a run, its parent or its forks, and that have not ended."""
    pattern = re.compile(rf"{re.escape(_family(folder))}-fork-\w+")
    try:
        return sorted(
            other
            for other in folder.parent.iterdir()
            if pattern.fullmatch(other.name) and other != folder and (_is_locked(other / OUTPUT) or is_live(other))
        )
    except OSError:
        return []


def _family(folder: Path) -> str:
    """The name of the run that a fork descends from, or of the run itself."""
    return re.sub(r"-fork-\w+$", "", folder.name)


def _is_locked(file: Path) -> bool:
    try:
        with file.open("r+b") as opened:
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _make_folder(parent: Path) -> Path:
    """Make a new folder beside the parent's. In object storage, there may be runs that this machine has not seen."""
    for number in count(1):
        folder = parent.with_name(f"{_family(parent)}-fork-{secrets.token_hex(3) if url_of(parent) else number}")
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            continue
    raise AssertionError


def _has_begun(folder: Path) -> bool:
    """Whether a fork has taken its own settings, after any of its parent's steps that it had to train again."""
    with suppress(Error):
        stored = read_stored(folder) if (folder / STATUS).exists() else None
        return bool(stored and stored.fork and not stored.fork.legs)
    return False


def _describe_failure(folder: Path, status: int) -> str:
    """The last error in the output of a fork that has ended before it trained, or else how it has ended."""
    cause = f"it {describe_exit(status)}"
    try:
        with (folder / OUTPUT).open("rb") as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _ERROR_BYTES))
            errors = _ERROR_LINE.findall(output.read().decode(errors="replace"))
    except OSError:
        errors = []
    if errors:
        cause = log.masked("".join(errors[-1]))[:1000].rstrip(".")
    return f"the fork could not start: {cause}. Its output is in {folder / OUTPUT}"
