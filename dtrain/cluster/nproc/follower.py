"""The program of the ranks that `nproc` starts: receive the chief's call, make it, and report any failure."""

import os
import signal
import threading
import time

import torch

from dtrain.cluster.distributed import Distributed
from dtrain.cluster.join import join_cluster
from dtrain.cluster.nproc import shipping
from dtrain.cluster.nproc.meeting import Meeting, is_loss_of_a_rank, rank_environment
from dtrain.config import context

WATCH_SECONDS = 0.2  # between two looks at the chief's process


def main(chief_pid: int, port: int, size: int, timeout: float) -> None:
    threading.Thread(target=_end_with_chief, args=(chief_pid,), daemon=True).start()
    rank = int(os.environ["RANK"]) + 1  # the launcher counts only those that it starts
    os.environ.update(rank_environment(rank, size, port))
    meeting = Meeting.attend(port)
    try:
        cluster = join_cluster(timeout)
        assert isinstance(cluster, Distributed)
        devices: list[torch.device] = cluster.broadcast([])  # by rank
        call, ctx = shipping.unpack(*cluster.receive_pickle(), {devices[0]: devices[rank]})
        with context.replace_ctx(ctx):
            call(cluster)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or is_loss_of_a_rank(error):
            os._exit(0)  # for any other status, the launcher would end the rank that has yet to report the cause
        meeting.report(rank, error)
        os._exit(1)  # an orderly exit would wait for the collectives that are under way


def _end_with_chief(chief_pid: int) -> None:
    """Kill this process and its loader workers once the chief is gone. The launcher has given them a process group."""
    while os.getppid() == chief_pid:
        time.sleep(WATCH_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)
