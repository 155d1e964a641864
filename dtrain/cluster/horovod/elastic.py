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

from dtrain.cluster import notes
from dtrain.cluster.launch import launch
from dtrain.errors import LostContact
from dtrain.utils import private

_PLACE = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")  # as horovodrun answers
_OLD_LISTENER = "DTRAIN_HOROVOD_LISTENER"


class ElasticWorker:
    """Owns the line on which horovodrun announces other hosts, and this process's restart."""

    def __init__(self) -> None:
        from horovod.common.elastic import notification_manager

        self._hosts_changed = self._rejoining = False
        self._on_change: Callable[[], None] = lambda: None
        self._driver = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"]
        self._folder = _first_working_folder()
        notification_manager.register_listener(self)
        notification_manager.init()
        self._listener = private.notification_socket(notification_manager)
        # horovodrun announces a change only once. One that came during the restart waits at the old socket.
        if descriptor := os.environ.pop(_OLD_LISTENER, None):
            with socket.socket(fileno=int(descriptor)) as old:
                self._hosts_changed |= _has_event(old.fileno(), select.POLLIN)
        atexit.register(self._rejoin)  # now, so that it runs after Horovod's own shutdown

    def on_hosts_updated(self, *_: Any) -> None:
        """Horovod calls this, on a thread of its own."""
        self._hosts_changed = True
        self._on_change()

    @contextmanager
    def watching(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Inside, the chief calls the function when the hosts change, or at once if they have."""
        self._on_change = on_change
        if self._hosts_changed:
            on_change()
        try:
            yield
        finally:
            self._on_change = lambda: None

    def rejoin_at_exit(self, wanted: bool = True) -> None:
        self._rejoining = wanted

    def wait_for_all(self, timeout: float) -> None:
        """`hvd.init` aborts the process if a rank stays away. After this error the others can go on without it."""
        from horovod.runner.http.http_client import put_data_into_kvstore, read_data_from_kvstore

        started, deadline = launch(), time.monotonic() + timeout
        put_data_into_kvstore(*self._driver, "dtrain", started.rank, True)
        for rank in range(started.size):
            while True:
                with suppress(RuntimeError):  # it has not come yet
                    read_data_from_kvstore(*self._driver, "dtrain", rank)
                    break
                if time.monotonic() > deadline:
                    self.rejoin_at_exit()
                    raise LostContact(f"Rank {rank} has not started within cluster_timeout.")
                time.sleep(0.1)

    def _rejoin(self) -> None:
        """Wait for a place among the present hosts, and replace this process with a new start of its program."""
        # If no one reads the output, horovodrun has counted this worker out, and must not hear of it again.
        if not self._rejoining or _has_event(1, select.POLLERR):
            return
        host, slot = os.environ["HOROVOD_HOSTNAME"], os.environ["HOROVOD_LOCAL_RANK"]
        with urlopen(f"http://{':'.join(self._driver)}/rank_and_size/{host}:{slot}") as answer:
            place = dict(zip(_PLACE, answer.read().decode().split(","), strict=True))
        if place["RANK"] == "-1":
            print(f"{host} has left the job.", flush=True)
            return
        print(f"The hosts have changed. Starting again as rank {place['RANK']} of {place['SIZE']}.", flush=True)
        self._listener.set_inheritable(True)
        environment = psutil.Process().environ() | {f"HOROVOD_{name}": value for name, value in place.items()}
        environment |= {_OLD_LISTENER: str(self._listener.fileno()), notes.VARIABLE: notes.read()}
        os.chdir(self._folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _first_working_folder() -> Path:
    """The program may have left it since. Python has put it before the script's name, if that was relative."""
    before = getattr(sys.modules["__main__"], "__file__", "").removesuffix(sys.argv[0])
    return Path(before) if before.endswith(os.sep) else Path.cwd()


def _has_event(descriptor: int, event: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(0))
