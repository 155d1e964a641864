"""torch's launcher, run on a thread of the chief, where it takes over no signal."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from dtrain.cluster.nproc.meeting import LOOPBACK
from dtrain.errors import describe_error, describe_exit

POLL_SECONDS = 0.05


class Launcher:
    """Starts the followers, and waits for their end. `on_failure` is called on its thread if one of them fails."""

    def __init__(self, size: int, port: int, timeout: float, on_failure: Callable[[], None]) -> None:
        self._config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=size - 1,
            run_id="dtrain",
            rdzv_backend="static",
            rdzv_endpoint=f"{LOOPBACK}:{port}",
            rdzv_configs={"rank": 0},
            local_addr=LOOPBACK,
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
        )
        self._program = f"from dtrain.cluster.nproc.follower import main; main{os.getpid(), port, size, timeout}"
        self._on_failure = on_failure
        self._ended = threading.Event()
        self.failure = ""  # how the first follower to fail has ended, in a sentence
        self._killed_pids: set[int] = set()  # by `kill_followers`, which is no failure of theirs

    @contextmanager
    def running(self) -> Iterator["Launcher"]:
        """Start the followers. Those that are left at the end of the block are killed."""
        with _launcher_silenced():
            threading.Thread(target=self._run, name="dtrain-launcher", daemon=True).start()
            try:
                yield self
            finally:
                self.kill_followers()

    def wait(self, seconds: float = POLL_SECONDS) -> bool:
        """Wait for the end of all followers, and return whether it has come."""
        return self._ended.wait(seconds)

    def _run(self) -> None:
        try:
            elastic_launch(self._config, sys.executable)("-u", "-c", self._program)
        except ChildFailedError as error:
            first = next(iter(error.failures.values()))  # the launcher has ended the rest
            if first.pid not in self._killed_pids:
                self.failure = f"Rank {first.local_rank + 1} {describe_exit(first.exitcode)}."
            self._on_failure()
        except Exception as error:
            self.failure = f"torch's launcher has failed: {describe_error(error)}"
        finally:
            self._ended.set()

    def kill_followers(self) -> None:
        """Kill those that are left, each with its loader workers, and wait for their end."""
        while not self._ended.is_set():  # they may be yet to start
            for child in psutil.Process().children():
                with suppress(psutil.Error, ProcessLookupError):
                    if self._program in child.cmdline():
                        self._killed_pids.add(child.pid)
                        os.killpg(child.pid, signal.SIGKILL)
            self.wait()


@contextmanager
def _launcher_silenced() -> Iterator[None]:
    """Drop the launcher's log, which would repeat a failure in its own words."""
    logger = logging.getLogger("torch.distributed.elastic")
    handler = logging.NullHandler()
    propagated = logger.propagate
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
