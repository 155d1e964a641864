"""The trainer's side of the loggers: starting, watching and ending their processes."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from time import monotonic

from dtrain import log
from dtrain.errors import ConfigError

LOGGERS = "loggers"  # their folder in the run's
CLOSE_TIMEOUT_SECONDS = 60.0  # that a run's end waits for them


def check_installed(names: Collection[str]) -> None:
    """Raise ConfigError if the library of one of these loggers is missing."""
    for name in names:
        if not importlib.util.find_spec(name):
            raise ConfigError(f"The logger {name} is not installed. Install it with: pip install {name}")


class LoggerProcesses:
    """Runs a process for each logger. They catch up and end when this is closed, or when the trainer dies."""

    def __init__(self, folder: Path, names: Collection[str]) -> None:
        self._folder = folder / LOGGERS
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        for name in names:
            self._folder.mkdir(exist_ok=True)
            with (self._folder / f"{name}.log").open("ab") as output:
                self._processes[name] = subprocess.Popen(
                    [sys.executable, "-P", "-m", "dtrain.reporting.loggers.feed", name, folder],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    bufsize=0,
                    process_group=0,  # Ctrl-C is for the trainer, whose last messages are still to be logged
                )

    def poll(self) -> None:
        """Reap the processes that have ended, and warn of any that failed."""
        for name, process in list(self._processes.items()):
            exit_code = process.poll()
            if exit_code is None:
                continue
            assert process.stdin
            process.stdin.close()
            del self._processes[name]
            if exit_code:
                message = "The logger %s has failed; see %s. The run's next start sends what it has missed."
                log.std.warning(message, name, self._folder / f"{name}.log")

    def close(self) -> None:
        """Tell the loggers to catch up and end, and wait for them until the timeout."""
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
        self.poll()
