"""The torch.distributed back end, under torchrun or srun: Gloo on the CPU, and NCCL for CUDA tensors."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from dtrain.cluster.distributed import Distributed
from dtrain.cluster.launch import Launch
from dtrain.errors import ConfigError, Error

EXIT_SECONDS = 5  # that a rank which has failed may take to exit


class Torch(Distributed):
    name = "torch.distributed"

    def __init__(self, launch: Launch, timeout: float) -> None:
        super().__init__()
        if not dist.is_available():
            raise ConfigError(f"{launch.launcher} needs torch.distributed, which this build of torch lacks.")
        self.rank, self.size = launch.rank, launch.size
        self._store: dist.Store | None = None
        self._latest: deque[Any] = deque(maxlen=4)
        self.local_rank = int(os.environ.get("SLURM_LOCALID" if launch.launcher == "srun" else "LOCAL_RANK", 0))
        if launch.launcher == "srun":
            _meet_on_first_node()
        if not dist.is_initialized():
            self._connect(timedelta(seconds=timeout))
        self._group: Any = None if "gloo" in dist.get_backend_config() else dist.new_group(backend="gloo")

    def _connect(self, timeout: timedelta) -> None:
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise ConfigError(f"This is rank {self.rank} of {self.size}, but {missing[0]} does not say where to meet.")
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        try:
            shared, *_ = next(dist.rendezvous("env://", self.rank, self.size, timeout=timeout))
            self._store = store = _unused_part(shared, self.rank, self.size, timeout)
            _avoid_loopback(store, self.rank, self.size)
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        except (RuntimeError, OSError) as error:
            place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise Error(f"The {self.size} ranks could not meet at {place}: {error}") from None
        atexit.register(self._leave)

    def _leave(self) -> None:
        """An orderly shutdown waits for collectives under way, which the others may never finish after a failure."""
        uncaught = getattr(sys, "last_value", None)
        if self.failed or isinstance(uncaught, Exception):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(EXIT_SECONDS)  # the group's destructor may wait too
        elif dist.is_initialized():
            dist.destroy_process_group()

    def _gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty(self.size, len(tensor))
        self._kept(dist.all_gather(list(gathered), tensor, self._group, async_op=True)).wait()
        return gathered

    def _broadcast(self, tensor: Tensor) -> None:
        self._kept(dist.broadcast(tensor, 0, None if tensor.is_cuda else self._group, async_op=True)).wait()

    def _start_sum(self, tensor: Tensor) -> Callable[[], Any]:
        return self._kept(dist.all_reduce(tensor, group=None if tensor.is_cuda else self._group, async_op=True)).wait

    def _start_meeting(self, name: str) -> Callable[[], bool] | None:
        if (store := self._store) is None:  # the program has set torch.distributed up itself
            return None
        store.add(key := f"meet {name}", 1)
        return lambda: store.add(key, 0) % self.size == 0

    def _kept(self, work: Any) -> Any:
        """If Gloo's thread were the last to let go of a tensor just as Python exits, it would abort the process."""
        self._latest.append(work)
        return work


def _unused_part(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """torchrun's store may outlive a restart, with dead ranks' addresses in it, and its hosts count restarts apart.

    So the chief numbers this start, and tells the others. Each asks under a new ticket, where no old answer can lie.
    """
    if rank:
        start = store.get(f"dtrain/answer{store.add('dtrain/tickets', 1)}").decode()
        store.add(f"{start}/told", 1)
        return dist.PrefixStore(start, store)
    start, answered = f"dtrain/start{store.add('dtrain/starts', 1)}", 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (told := store.add(f"{start}/told", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {told + 1} came within cluster_timeout.")
        while answered < store.add("dtrain/tickets", 0):
            store.set(f"dtrain/answer{(answered := answered + 1)}", start)
        time.sleep(0.01)
    return dist.PrefixStore(start, store)


def _meet_on_first_node() -> None:
    step = int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ.get("SLURM_STEP_ID", 0))
    os.environ.setdefault("MASTER_PORT", str(15000 + step % 15000))
    if "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ.get("SLURM_STEP_NODELIST", "")]
        try:
            os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        except (OSError, subprocess.CalledProcessError, IndexError) as error:
            raise ConfigError(f"scontrol could not name the job's first node ({error}). Set MASTER_ADDR.") from None


def _avoid_loopback(store: dist.Store, rank: int, size: int) -> None:
    """Gloo offers its peers the address of its host's name, which on many systems is a loopback one.

    There, choose the interface that leads to the address by which the other hosts know the first.
    """
    seen = ""
    with suppress(OSError):
        seen = socket.gethostbyname(os.environ["MASTER_ADDR"])
    store.set(f"master{rank}", seen)
    with suppress(OSError):
        if "GLOO_SOCKET_IFNAME" in os.environ or not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return
    addresses = (address.decode() for address in store.multi_get([f"master{other}" for other in range(size)]))
    if master := next((address for address in addresses if address and not address.startswith("127.")), None):
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((master, 9))  # only looks up the route
            own = probe.getsockname()[0]
        for name, bound in psutil.net_if_addrs().items():
            if any(entry.address == own for entry in bound):
                os.environ["GLOO_SOCKET_IFNAME"] = name
