"""The trainer's side of the loggers."""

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
PATIENCE_SECONDS = 60.0  # that a run's end waits for them


def check_installed(names: Collection[str]) -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise ConfigError(f"The logger {name} is not installed. Install it with: pip install {name}")


class LoggerProcesses:
    """Owns a process for each logger. They catch up and end when this is closed, or when the trainer dies."""

    def __init__(self, folder: Path, names: Collection[str]) -> None:
        self._folder, self._processes = folder / LOGGERS, {}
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
                    process_group=0,  # Ctrl-C is for the trainer, whose last words are still to be logged
                )

    def poll(self) -> None:
        """Warn of any that has failed."""
        for name, process in list(self._processes.items()):
            if (status := process.poll()) is not None:
                assert process.stdin
                process.stdin.close()
                del self._processes[name]
                if status:
                    message = "The logger %s has failed; see %s. The run's next start sends what it has missed."
                    log.std.warning(message, name, self._folder / f"{name}.log")

    def close(self) -> None:
        deadline = monotonic() + PATIENCE_SECONDS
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
