"""The device, and the process-wide switches that a run sets for as long as it lasts."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from dtrain import seeding
from dtrain.cluster.local import Cluster
from dtrain.config.opt import Opt
from dtrain.config.spec import RunSpec
from dtrain.errors import ConfigError

_IN_USE = threading.RLock()


def choose_device(ctx: Opt, local_rank: int, size: int) -> torch.device:
    """A host's ranks take its GPUs in order, from `gpu0` or from the index in `device`."""
    gpus = torch.cuda.device_count() if ctx.device != "cpu" and torch.cuda.is_available() else 0
    mps = torch.backends.mps.is_available() and size == 1
    name = ctx.device if ctx.device != "auto" else "cuda" if gpus else "mps" if mps else "cpu"
    if name == "mps" and not mps:
        raise ConfigError("device = mps: it needs an Apple GPU and a single process. Choose cpu or auto.")
    if not name.startswith("cuda"):
        return torch.device(name)
    own_gpu = gpus == 1 and "SLURM_GPUS_PER_TASK" in os.environ  # Slurm shows each task only its own
    index = 0 if own_gpu else int(name.partition(":")[2] or ctx.gpu0) + local_rank
    if index >= gpus:
        raise ConfigError(
            f"device = {ctx.device}: this process needs GPU {index}, and torch sees {gpus}. Try device = cpu."
        )
    return torch.device("cuda", index)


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
    device = choose_device(spec.config.ctx, cluster.local_rank, cluster.size)
    cluster.check_device(device)
    cudnn = torch.backends.cudnn
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), cudnn.benchmark
    deterministic = spec.config.ctx.deterministic or before[1]
    if device.type == "cuda":
        torch.cuda.set_device(device)
        cudnn.benchmark = not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_num_threads(choose_threads(spec, cluster))
    if deterministic != before[1]:
        torch.use_deterministic_algorithms(True)
    try:
        with seeding.undisturbed(device), memory_kept(device):
            yield device
    finally:
        torch.set_num_threads(before[0])
        if deterministic != before[1]:
            torch.use_deterministic_algorithms(False)
        cudnn.benchmark = before[2]


@contextmanager
def memory_kept(device: torch.device) -> Iterator[None]:
    """glibc hands a step's activations back to the system, and the next step pays for each page again. Keep them."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or any(n.startswith("MALLOC_") for n in os.environ):
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, 32 << 20)  # as high as glibc would let it rise by itself
    libc.mallopt(trim_threshold, 1 << 30)
    try:
        yield
    finally:
        libc.mallopt(trim_threshold, 64 << 20)
