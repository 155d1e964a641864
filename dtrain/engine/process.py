"""The device, and the process-wide switches that a run sets for as long as it lasts."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

from dtrain import seeding
from dtrain.cluster.local import Cluster
from dtrain.config.opt import Opt
from dtrain.config.spec import RunSpec
from dtrain.errors import ConfigError

_IN_USE = threading.RLock()


def choose_device(ctx: Opt, local_rank: int, size: int) -> torch.device:
    """A host's ranks take its GPUs in order, from `gpu0` or from the index in `device`.

    They count round the GPUs that they see, since a launcher or a wrapper may show each only its own.
    """
    gpus = torch.cuda.device_count() if ctx.device != "cpu" and torch.cuda.is_available() else 0
    mps = torch.backends.mps.is_available() and size == 1
    name = ctx.device if ctx.device != "auto" else "cuda" if gpus else "mps" if mps else "cpu"
    if name == "mps" and not mps:
        raise ConfigError("device = mps: it needs an Apple GPU and a single process. Choose cpu or auto.")
    if not name.startswith("cuda"):
        return torch.device(name)
    first = int(name.partition(":")[2] or ctx.gpu0)
    if first >= gpus:
        raise ConfigError(
            f"device = {ctx.device}: this process needs GPU {first}, and torch sees {gpus}. Try device = cpu."
        )
    return torch.device("cuda", first + local_rank % (gpus - first))


def refuse_shared_gpu(device: torch.device, cluster: Cluster) -> None:
    """NCCL cannot join two ranks on one GPU. Only the UUID tells, as each rank may number the GPUs in its own way."""
    uuids = cluster.exchange(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "")
    for rank, uuid in enumerate(uuids):
        if uuid and uuids.index(uuid) < rank:
            raise ConfigError(
                f"Ranks {uuids.index(uuid)} and {rank} would share one GPU ({uuid}). Start one rank for each GPU, show"
                " each rank its own, or set device = cpu."
            )


def choose_threads(spec: RunSpec, cluster: Cluster) -> int:
    """The count changes the last bits, so a run keeps it for as long as it has the same ranks and the cores."""
    stored, cores = spec.stored, psutil.cpu_count() or 1
    kept = (
        stored.threads
        if stored and stored.workers == cluster.size and stored.threads * cluster.local_size <= cores
        else 0
    )
    return spec.config.ctx.threads or kept or cluster.threads or torch.get_num_threads()


@contextmanager
def exclusive() -> Iterator[None]:
    """Keep other threads' trainers out, since the random streams, torch's switches and the log are the process's."""
    if not _IN_USE.acquire(blocking=False):
        raise ConfigError(
            "Another thread of this process is using a trainer, and the two would share their random streams."
            " Run them in turn, or in processes of their own."
        )
    try:
        yield
    finally:
        _IN_USE.release()


@contextmanager
def claimed(spec: RunSpec, cluster: Cluster) -> Iterator[torch.device]:
    """The run's device. Afterwards the switches and the random streams are as they were."""
    ctx = spec.config.ctx
    device = choose_device(ctx, cluster.local_rank, cluster.size)
    cluster.check_device(device)
    refuse_shared_gpu(device, cluster)
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(choose_threads(spec, cluster))
        if ctx.deterministic and not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            undo.enter_context(cuda_switches(ctx.precision))
        undo.enter_context(seeding.undisturbed(device))
        undo.enter_context(memory_kept(device))
        yield device


@contextmanager
def cuda_switches(precision: str) -> Iterator[None]:
    """What the settings do not ask for stays as torch or the user has it.

    So under fp32, matrix products are exact and convolutions use TF32. And cuDNN does not time its kernels, which
    it would do again for every new shape.
    """
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    with ExitStack() as undo:
        if torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = False  # the fastest kernel may be another at the next start
        if precision == "tf32" and matmul.fp32_precision != "tf32":
            # torch has an old and a new switch, and raises if they disagree. The old one sets both.
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            undo.callback(setattr, matmul, "allow_tf32", False)
            matmul.allow_tf32 = True
        yield


@contextmanager
def memory_kept(device: torch.device, largest: int = 32 << 20) -> Iterator[None]:
    """glibc hands a step's activations back to the system, and the next step pays for each page again. Keep them.

    By default that holds up to the `largest` size that glibc would come to keep by itself.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or any(n.startswith("MALLOC_") for n in os.environ):
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, largest)
    libc.mallopt(trim_threshold, 1 << 30)
    try:
        yield
    finally:
        libc.mallopt(trim_threshold, 64 << 20)
