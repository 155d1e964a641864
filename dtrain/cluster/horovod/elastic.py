"""A worker of an elastic horovodrun job.

When the hosts change, horovodrun leaves the surviving workers alive, and starts the program afresh on new hosts. Here
the survivors start it afresh too, as under torchrun. So all ranks make the same calls in the same order, and nothing
that a program has derived from its rank goes stale.
"""

import atexit
import os
import select
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import psutil

from dtrain.cluster import restart_note
from dtrain.cluster.launch import detect_launch
from dtrain.errors import LostContact
from dtrain.utils import private

# The fields of the rank assignment with which horovodrun answers, in order.
_ASSIGNMENT_FIELDS = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
_LISTENER_VARIABLE = "DTRAIN_HOROVOD_LISTENER"  # the descriptor of the notification socket from before a restart
_STDOUT = 1


class ElasticWorker:
    """Listens for horovodrun's notifications that the hosts have changed, and restarts this process at exit."""

    def __init__(self) -> None:
        from horovod.common.elastic import notification_manager

        self._hosts_changed = False
        self._rejoining = False
        self._on_change: Callable[[], None] = lambda: None
        self._driver_address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"]
        self._working_directory = _initial_working_directory()
        notification_manager.register_listener(self)
        notification_manager.init()
        self._listener = private.notification_socket(notification_manager)
        # horovodrun announces a change only once. One that came during the restart waits at the old socket.
        if descriptor := os.environ.pop(_LISTENER_VARIABLE, None):
            with socket.socket(fileno=int(descriptor)) as old_listener:
                self._hosts_changed |= _has_event(old_listener.fileno(), select.POLLIN)
        atexit.register(self._rejoin)  # now, so that it runs after Horovod's own shutdown

    def on_hosts_updated(self, *_: Any) -> None:
        """Record a change of hosts. Horovod calls this, on a separate thread."""
        self._hosts_changed = True
        self._on_change()

    @contextmanager
    def watching_hosts(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Have the chief call `on_change` when the hosts change, or at once if they already have."""
        self._on_change = on_change
        if self._hosts_changed:
            on_change()
        try:
            yield
        finally:
            self._on_change = lambda: None

    def rejoin_at_exit(self, enabled: bool = True) -> None:
        """Choose whether this process, as it exits, starts again as a worker of the same job."""
        self._rejoining = enabled

    def wait_for_all(self, timeout: float) -> None:
        """Wait until every rank has started, or raise LostContact.

        `hvd.init` aborts the process if a rank stays away. After this error the others can go on without it.
        """
        from horovod.runner.http.http_client import put_data_into_kvstore, read_data_from_kvstore

        launch_info = detect_launch()
        deadline = time.monotonic() + timeout
        put_data_into_kvstore(*self._driver_address, "dtrain", launch_info.rank, True)
        for rank in range(launch_info.size):
            while True:
                with suppress(RuntimeError):  # that rank has not started yet
                    read_data_from_kvstore(*self._driver_address, "dtrain", rank)
                    break
                if time.monotonic() > deadline:
                    self.rejoin_at_exit()
                    raise LostContact(f"Rank {rank} has not started within cluster_timeout.")
                time.sleep(0.1)

    def _rejoin(self) -> None:
        """Wait for a rank among the present hosts, and replace this process with a new start of its program."""
        # If no one reads the output, horovodrun has dropped this worker, and must not hear of it again.
        if not self._rejoining or _has_event(_STDOUT, select.POLLERR):
            return
        host = os.environ["HOROVOD_HOSTNAME"]
        slot = os.environ["HOROVOD_LOCAL_RANK"]
        with urlopen(f"http://{':'.join(self._driver_address)}/rank_and_size/{host}:{slot}") as response:
            assignment = dict(zip(_ASSIGNMENT_FIELDS, response.read().decode().split(","), strict=True))
        if assignment["RANK"] == "-1":
            print(f"{host} has left the job.", flush=True)
            return
        rank = assignment["RANK"]
        size = assignment["SIZE"]
        print(f"The hosts have changed. Starting again as rank {rank} of {size}.", flush=True)
        self._listener.set_inheritable(True)
        environment = psutil.Process().environ() | {f"HOROVOD_{name}": value for name, value in assignment.items()}
        environment |= {_LISTENER_VARIABLE: str(self._listener.fileno()), restart_note.VARIABLE: restart_note.read()}
        os.chdir(self._working_directory)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _initial_working_directory() -> Path:
    """The directory that this process was started in, which the program may have left since.

    Python has put it before the script's name in `__file__`, if that name was relative.
    """
    prefix = getattr(sys.modules["__main__"], "__file__", "").removesuffix(sys.argv[0])
    return Path(prefix) if prefix.endswith(os.sep) else Path.cwd()


def _has_event(descriptor: int, event: int) -> bool:
    """Whether `poll` reports this event, or an error, on the descriptor right now."""
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(0))
