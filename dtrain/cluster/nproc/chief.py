"""Making a call on several ranks, with this process as rank 0."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed as dist

from dtrain.cluster import join, launch, process
from dtrain.cluster.devices import choose_device
from dtrain.cluster.distributed import Distributed
from dtrain.cluster.local import Cluster
from dtrain.cluster.nproc import shipping
from dtrain.cluster.nproc.meeting import Meeting, is_loss_of_a_rank, rank_environment
from dtrain.cluster.nproc.second_ctrl_c import on_second_ctrl_c
from dtrain.config.config import Config
from dtrain.errors import Error, LostContact

if TYPE_CHECKING:
    from dtrain.cluster.nproc.launcher import Launcher

T = TypeVar("T")

REPORT_SECONDS = 10.0  # how long the chief waits to be told why a follower is gone
EXIT_SECONDS = 30.0  # and for the followers to exit after their call


def rank_count(config: Config) -> int:
    """The number of ranks that this process is to train with. It is 1 if a launcher has settled that already."""
    if "nproc" in config.schema.shadowed or config.schema["nproc"].by_app:  # it may count anything, such as loaders
        return 1
    nproc = config.ctx.nproc
    started = launch.detect_launch()
    is_lone_slurm_task = started.launcher == "srun" and started.size == 1
    if started.launcher and not is_lone_slurm_task:
        return 1
    if nproc != "auto":
        return nproc
    first = choose_device(config.ctx, 0, 1)
    return 1 if first.type == "cpu" else max(1, torch.accelerator.device_count() - (first.index or 0))


def call_on_ranks(call: Callable[[Cluster], T], size: int, config: Config) -> T:
    """Make the call here and on `size` - 1 new processes, which get copies of it. Returns this process's result.

    A follower's failure is raised here. No follower is left afterwards, and the process is again one that runs alone.
    """
    from dtrain.cluster.nproc.launcher import Launcher  # which takes long to import

    if dist.is_initialized():
        raise config.setting_error("nproc", "the program has set up torch.distributed itself. Leave out one of the two")
    timeout = config.ctx.cluster_timeout
    devices = [choose_device(config.ctx, rank, size) for rank in range(size)]
    with process.trainer_lock(), ExitStack() as stack:
        packed = shipping.pack(call)
        meeting = Meeting.host(timeout)
        variables = rank_environment(0, size, meeting.port)
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        variables["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ""  # which the launcher sets, and would leave behind
        stack.enter_context(_environment(variables))
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch makes it put the rank before each line
        stack.callback(join.leave_cluster)
        launcher = stack.enter_context(Launcher(size, meeting.port, timeout, join.abort_cluster).running())
        _wait_for_arrivals(meeting, launcher, size - 1, timeout)
        with on_second_ctrl_c(launcher.kill_followers), _followers_failure_first(meeting, launcher):
            cluster = join.join_cluster(timeout)
            assert isinstance(cluster, Distributed)
            cluster.on_lost_contact = partial(_name_the_cause, meeting)
            cluster.broadcast(devices)
            cluster.send_pickle(*packed)
            del packed
            result = call(cluster)
        join.leave_cluster()  # NCCL's ranks leave together
        launcher.wait(EXIT_SECONDS)
        if failure := meeting.failure:
            raise failure.as_error()
        return result


def _wait_for_arrivals(meeting: Meeting, launcher: "Launcher", count: int, timeout: float) -> None:
    """Wait for the followers' imports. Unlike the wait in torch's rendezvous, this ends at a failure or at Ctrl-C."""
    deadline = monotonic() + timeout
    while meeting.arrivals < count:
        if launcher.wait():
            raise Error(f"The ranks of nproc could not start. {launcher.failure}")
        if monotonic() > deadline:
            raise Error("The ranks of nproc have not started within cluster_timeout.")


def _name_the_cause(meeting: Meeting) -> None:
    """Raise LostContact with a follower's own error, if it has left one, so that the run's status has that."""
    if failure := meeting.failure:
        raise LostContact(f"Rank {failure.rank} has failed: {failure.summary}") from None


@contextmanager
def _followers_failure_first(meeting: Meeting, launcher: "Launcher") -> Iterator[None]:
    """If the block raises because a follower has failed, raise that failure instead."""
    try:
        yield
    except Exception as error:
        if not is_loss_of_a_rank(error):
            raise
        deadline = monotonic() + REPORT_SECONDS
        while not (launcher.wait() or meeting.failure) and monotonic() < deadline:
            pass
        launcher.kill_followers()
        if failure := meeting.failure:
            raise failure.as_error() from None
        if launcher.failure:
            raise LostContact(launcher.failure) from None
        raise


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the duration of the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
