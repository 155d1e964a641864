"""The Horovod back end, under horovodrun or mpirun."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtrain.cluster.distributed import Distributed
from dtrain.cluster.launch import Launch
from dtrain.errors import ConfigError


class Horovod(Distributed):
    """A cluster on Horovod. Making one raises ConfigError if Horovod is missing, or does not fit the launcher."""

    name = "horovod"

    def __init__(self, launch: Launch, timeout: float) -> None:
        super().__init__()
        # Horovod reads these as it is imported. By default it gives up on a rank that is 30 s late to start,
        # and waits for ever for one that is stuck later.
        for name in ("HOROVOD_GLOO_TIMEOUT_SECONDS", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"):
            os.environ.setdefault(name, str(round(timeout)))
        os.environ.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", str(max(1, round(timeout / 2))))
        fix = "Run `dtrain install-horovod` on every host, or launch with torchrun."
        try:
            import horovod.torch as hvd

            has_mpi = hvd.mpi_built()
        except (ImportError, AttributeError, OSError) as error:
            raise ConfigError(f"{launch.launcher} needs Horovod, which cannot be loaded ({error}). {fix}") from None
        if launch.launcher == "mpirun" and not has_mpi:
            raise ConfigError(f"mpirun needs a Horovod that was built with MPI, and this one was not. {fix}")
        hvd.init()
        if hvd.size() != launch.size:
            raise ConfigError(f"{launch.launcher} started {launch.size} ranks, and Horovod sees {hvd.size()}. {fix}")
        self._hvd = hvd
        self._in_flight = 0  # all-reduces that have not been waited for
        self.rank = hvd.rank()
        self.size = hvd.size()
        self.local_rank = hvd.local_rank()

    def check_device(self, device: torch.device) -> None:
        if device.type == "cuda" and not self._hvd.cuda_built():
            raise ConfigError(
                "This Horovod was built for the CPU. Run `HOROVOD_GPU_OPERATIONS=NCCL dtrain install-horovod` on every"
                " host, or train with device = cpu."
            )

    # Horovod skips its negotiation for a name that it has seen with the same shape, so names recur.

    def _all_gather(self, tensor: Tensor) -> Tensor:
        return self._hvd.allgather(tensor, name=f"gather.{len(tensor)}")

    def _gather(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        gathered, _ = self._hvd.alltoall(tensor, [len(tensor)] + [0] * (self.size - 1), name="gather_on_chief")
        return gathered

    def _broadcast(self, tensor: Tensor) -> None:
        self._hvd.broadcast_(tensor, 0, name=f"broadcast.{len(tensor)}")

    def _start_barrier(self, name: str) -> Callable[[], bool]:
        handle = self._hvd.allreduce_async_(torch.zeros(1), name=f"meet.{name}")
        return lambda: self._hvd.poll(handle)

    def _start_all_reduce(self, tensor: Tensor) -> Callable[[], Any]:
        name = f"sum.{self._in_flight}.{tensor.dtype}.{list(tensor.shape)}"
        handle = self._hvd.allreduce_async_(tensor, name=name, op=self._hvd.Sum)
        self._in_flight += 1

        def wait() -> None:
            self._in_flight -= 1
            self._hvd.synchronize(handle)

        return wait
