"""Choosing the back end from the launcher's environment."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from dtrain.cluster.distributed import Distributed
from dtrain.cluster.horovod.backend import Horovod
from dtrain.cluster.horovod.elastic import ElasticWorker
from dtrain.cluster.launch import detect_launch, is_elastic_horovod
from dtrain.cluster.local import Cluster
from dtrain.cluster.torch import Torch

_joined: list[Distributed] = []  # at most one


def join_cluster(timeout: float) -> Cluster:
    """Return the cluster. The first call connects to the other ranks, and all trainers of a process share it."""
    launch_info = detect_launch()
    worker = elastic_worker()
    if launch_info.size == 1:
        return Cluster()
    if not _joined:
        if worker:
            worker.wait_for_all(timeout)
        backend = Horovod if launch_info.launcher in ("horovodrun", "mpirun") else Torch
        with batch_scheduling():
            cluster = backend(launch_info, timeout)
        if worker:
            cluster.on_lost_contact = worker.rejoin_at_exit
        cluster.divide_cores()
        _joined.append(cluster)
    return _joined[0]


def leave_cluster() -> None:
    """Close the connections to the other ranks, so that this process can join others. Only for torch.distributed."""
    while _joined:
        cluster = _joined.pop()
        assert isinstance(cluster, Torch)
        cluster.close()


def abort_cluster() -> None:
    """From any thread, end the waits for a rank that is gone. Only for torch.distributed."""
    for cluster in _joined:
        assert isinstance(cluster, Torch)
        cluster.abort()


@cache
def elastic_worker() -> ElasticWorker | None:
    """This process as a worker of an elastic horovodrun, if it is one."""
    return ElasticWorker() if is_elastic_horovod() else None


def mark_failed() -> None:
    """Record that this process is about to exit with a failure, so that it does not wait for the other ranks."""
    for cluster in _joined:
        cluster.failed = True


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Give SCHED_BATCH to the threads that start inside, so that they preempt no running one on waking. Linux only.

    Gloo's socket thread otherwise preempts the one that holds its lock, and retries that lock for a whole time slice.
    Where the ranks use every core, that is most of the time that a small collective takes.
    """
    with ExitStack() as undo:
        if hasattr(os, "SCHED_BATCH"):
            with suppress(OSError):  # a sandbox may forbid it
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
