"""The torch.distributed back end, under torchrun or srun: Gloo on the CPU, and an accelerator's own, such as NCCL."""

import atexit
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dtrain.cluster.distributed import Distributed
from dtrain.cluster.launch import Launch
from dtrain.cluster.rendezvous import avoid_loopback, fresh_prefix_store, set_master_from_slurm
from dtrain.errors import ConfigError, Error

EXIT_SECONDS = 5  # how long a rank that has failed may take to exit
WORK_HANDLES_KEPT = 4


class Torch(Distributed):
    """A cluster on torch.distributed. It uses the program's process group, or makes one if there is none."""

    name = "torch.distributed"

    def __init__(self, launch: Launch, timeout: float) -> None:
        super().__init__()
        if not dist.is_available():
            raise ConfigError(f"{launch.launcher} needs torch.distributed, which this build of torch lacks.")
        self.rank = launch.rank
        self.size = launch.size
        self._store: dist.Store | None = None
        self._recent_work: deque[Any] = deque(maxlen=WORK_HANDLES_KEPT)
        self.local_rank = int(os.environ.get("SLURM_LOCALID" if launch.launcher == "srun" else "LOCAL_RANK", 0))
        if launch.launcher == "srun":
            set_master_from_slurm()
        if not dist.is_initialized():
            self._connect(timedelta(seconds=timeout))
        # The group for CPU tensors. None is the default group.
        self._cpu_group: Any = None if "gloo" in dist.get_backend_config() else dist.new_group(backend="gloo")

    def _connect(self, timeout: timedelta) -> None:
        """Make the default process group."""
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise ConfigError(f"This is rank {self.rank} of {self.size}, but {missing[0]} does not say where to meet.")
        backend = _choose_backends()
        try:
            shared_store, *_ = next(dist.rendezvous("env://", self.rank, self.size, timeout=timeout))
            store = fresh_prefix_store(shared_store, self.rank, self.size, timeout)
            self._store = store
            avoid_loopback(store, self.rank, self.size)
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        except (RuntimeError, OSError) as error:
            address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise Error(f"The {self.size} ranks could not meet at {address}: {error}") from None
        atexit.register(self._shut_down)

    def close(self) -> None:
        """Destroy the process group that this cluster has made, without waiting for the end of the process."""
        atexit.unregister(self._shut_down)
        dist.destroy_process_group()
        self._store = None

    def abort(self) -> None:
        """Abort the collectives under way. Gloo notices by itself that a rank is gone, and NCCL does not."""
        if group := dist.group.WORLD:
            group.abort()

    def _shut_down(self) -> None:
        """Destroy the process group, or after a failure limit the time that exiting may take.

        An orderly shutdown waits for collectives under way, which the others may never finish after a failure.
        """
        uncaught = getattr(sys, "last_value", None)
        if self.failed or isinstance(uncaught, Exception):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(EXIT_SECONDS)  # the group's destructor may wait too
        elif dist.is_initialized():
            dist.destroy_process_group()

    def _all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty(self.size, len(tensor))
        self._keep_alive(dist.all_gather(list(gathered), tensor, self._cpu_group, async_op=True)).wait()
        return gathered

    def _gather(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        incoming = list(lengths) if self.is_chief else [0] * self.size
        outgoing = [len(tensor)] + [0] * (self.size - 1)
        gathered = tensor.new_empty(sum(incoming))
        work = dist.all_to_all_single(gathered, tensor, incoming, outgoing, self._cpu_group, async_op=True)
        self._keep_alive(work).wait()
        return gathered

    def _broadcast(self, tensor: Tensor) -> None:
        group = self._cpu_group if tensor.is_cpu else None
        self._keep_alive(dist.broadcast(tensor, 0, group, async_op=True)).wait()

    def _start_all_reduce(self, tensor: Tensor) -> Callable[[], Any]:
        group = self._cpu_group if tensor.is_cpu else None
        return self._keep_alive(dist.all_reduce(tensor, group=group, async_op=True)).wait

    def _start_barrier(self, name: str) -> Callable[[], bool] | None:
        store = self._store
        if store is None:  # the program has set torch.distributed up itself
            return None
        key = f"meet {name}"
        store.add(key, 1)
        return lambda: store.add(key, 0) % self.size == 0

    def _keep_alive(self, work: Any) -> Any:
        """Hold a reference to a collective's work handle, and so to its tensors. Returns the handle.

        If Gloo's thread were the last to release a tensor just as Python exits, it would abort the process.
        """
        self._recent_work.append(work)
        return work


def _choose_backends() -> str:
    """Gloo, and the accelerator's own back end if torch has been built with it."""
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        own = dist.Backend.default_device_backend_map.get(accelerator.type, "gloo")
        if own != "gloo" and dist.is_backend_available(own):
            return f"cpu:gloo,{accelerator.type}:{own}"
    return "gloo"
