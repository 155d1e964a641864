"""The trainer's side of the loggers: starting, watching and ending their processes."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from time import monotonic

from dtrain import log
from dtrain.errors import ConfigError
from dtrain.link.journal import JOURNAL

LOGGERS = "loggers"  # their folder in the run's
CLOSE_TIMEOUT_SECONDS = 60.0  # that a run's end waits for them
FIRST_RESTART_SECONDS = 5.0  # after a failure. It doubles with each further one
MAX_RESTART_SECONDS = 600.0


def check_installed(names: Collection[str]) -> None:
    """Raise ConfigError if the library of one of these loggers is missing."""
    for name in names:
        if not importlib.util.find_spec(name):
            raise ConfigError(f"The logger {name} is not installed. Install it with: pip install {name}")


def send_missed(folder: Path, names: Collection[str]) -> None:
    """Have the loggers that are behind a run's journal catch up, and wait for them."""
    behind = [name for name in names if _is_behind(folder, name)]
    if behind:
        log.std.info("Sending what %s has missed.", ", ".join(behind))
        LoggerProcesses(folder, behind).close()


def _is_behind(folder: Path, name: str) -> bool:
    offset = 0
    with suppress(FileNotFoundError):
        offset = json.loads((folder / LOGGERS / f"{name}.json").read_bytes())["offset"]
    return (folder / JOURNAL).exists() and offset < (folder / JOURNAL).stat().st_size


class LoggerProcesses:
    """Runs a process for each logger, and starts one again that has failed.

    They catch up and end when this is closed, or when the trainer dies.
    """

    def __init__(self, folder: Path, names: Collection[str]) -> None:
        self._run_folder = folder
        self._folder = folder / LOGGERS
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._pauses: dict[str, float] = {}  # of each logger that has failed, before its latest restart
        self._restart_at: dict[str, float] = {}  # of each that is waiting for one
        for name in names:
            self._start(name)

    def _start(self, name: str) -> None:
        self._restart_at.pop(name, None)
        self._folder.mkdir(exist_ok=True)
        with (self._folder / f"{name}.log").open("ab") as output:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", "dtrain.reporting.loggers.feed", name, self._run_folder],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                process_group=0,  # Ctrl-C is for the trainer, whose last messages are still to be logged
            )

    def poll(self) -> None:
        """Warn of each logger's first failure, and restart those whose pause is over."""
        for name in self._reap_failed():
            if name in self._pauses:
                self._pauses[name] = min(2 * self._pauses[name], MAX_RESTART_SECONDS)
            else:
                self._pauses[name] = FIRST_RESTART_SECONDS
                self._warn_of_failure(name, "It is started again, and sends what it has missed.")
            self._restart_at[name] = monotonic() + self._pauses[name]
        self._restart([name for name, due in self._restart_at.items() if due <= monotonic()])

    def _restart(self, names: Collection[str]) -> None:
        for name in names:
            with suppress(OSError):  # the run reports an unwritable folder itself
                self._start(name)

    def _reap_failed(self) -> list[str]:
        """Let go of the processes that have ended, and return the names of those that failed."""
        ended = {name: process for name, process in self._processes.items() if process.poll() is not None}
        for name, process in ended.items():
            assert process.stdin
            process.stdin.close()
            del self._processes[name]
        return [name for name, process in ended.items() if process.returncode]

    def _warn_of_failure(self, name: str, sequel: str) -> None:
        log.std.warning("The logger %s has failed; see %s. %s", name, self._folder / f"{name}.log", sequel)

    def close(self) -> None:
        """Tell the loggers to catch up and end, and wait for them until the timeout. A failed one gets a last try."""
        self._restart([*self._reap_failed(), *self._restart_at])
        deadline = monotonic() + CLOSE_TIMEOUT_SECONDS
        for process in self._processes.values():
            assert process.stdin
            with suppress(OSError):
                process.stdin.write(b"\n")  # closing the pipe would not do: forked loader workers may hold it open
        for name, process in self._processes.items():
            try:
                process.wait(max(0, deadline - monotonic()))
            except subprocess.TimeoutExpired:
                log.std.warning("The logger %s is behind, and goes on in the background.", name)
        for name in self._reap_failed():
            self._warn_of_failure(name, "The same command sends what it has missed, even if the run is finished.")
