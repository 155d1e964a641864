"""Choosing the back end from the launcher's environment."""

from dtrain.cluster.horovod import Horovod
from dtrain.cluster.launch import launch
from dtrain.cluster.local import Cluster
from dtrain.cluster.torch import Torch

_joined: list[Cluster] = []


def join(timeout: float) -> Cluster:
    """A process joins its cluster once, and all its trainers share it."""
    started = launch()
    if started.size == 1:
        return Cluster()
    if not _joined:
        cluster = (Horovod if started.launcher in ("horovodrun", "mpirun") else Torch)(started, timeout)
        cluster.share_cores()
        _joined.append(cluster)
    return _joined[0]
