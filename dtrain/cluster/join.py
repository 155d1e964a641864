"""Choosing the back end from the launcher's environment."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from dtrain.cluster.distributed import Distributed
from dtrain.cluster.horovod.backend import Horovod
from dtrain.cluster.horovod.elastic import ElasticWorker
from dtrain.cluster.launch import is_elastic_horovod, launch
from dtrain.cluster.local import Cluster
from dtrain.cluster.torch import Torch

_joined: list[Distributed] = []


def join(timeout: float) -> Cluster:
    """A process joins its cluster once, and all its trainers share it."""
    started, worker = launch(), elastic_worker()
    if started.size == 1:
        return Cluster()
    if not _joined:
        if worker:
            worker.wait_for_all(timeout)
        with patient_threads():
            cluster = (Horovod if started.launcher in ("horovodrun", "mpirun") else Torch)(started, timeout)
        if worker:
            cluster.on_lost_contact = worker.rejoin_at_exit
        cluster.share_cores()
        _joined.append(cluster)
    return _joined[0]


@cache
def elastic_worker() -> ElasticWorker | None:
    """This process as a worker of an elastic horovodrun, if it is one."""
    return ElasticWorker() if is_elastic_horovod() else None


def give_up() -> None:
    """This process is about to exit with a failure, and must not wait for the others."""
    for cluster in _joined:
        cluster.failed = True


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that start inside do not push a running one off its core when they wake. Linux only.

    Gloo's socket thread otherwise displaces the one that holds its lock, and retries that lock for a whole time slice.
    Where the ranks use every core, that is most of the time that a small exchange takes.
    """
    with ExitStack() as undo:
        if hasattr(os, "SCHED_BATCH"):
            with suppress(OSError):  # a sandbox may forbid it
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
