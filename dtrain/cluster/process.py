"""The process-wide switches that a run sets for as long as it lasts."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch

from dtrain.cluster.devices import choose_device, refuse_shared_gpu
from dtrain.cluster.local import Cluster
from dtrain.config.spec import RunSpec
from dtrain.errors import ConfigError
from dtrain.utils import seeding

_IN_USE = threading.RLock()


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
def without_tf32() -> Iterator[None]:
    """For comparing results: its rounding depends on the kernel, and so on the batch's size.

    torch has old switches and new ones. Reading an old one raises if they disagree, as in `cudnn.flags`.
    """
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        for old, new in ((matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn])):
            if any(switch.fp32_precision == "tf32" for switch in new):
                for switch in new:
                    undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                undo.callback(setattr, old, "allow_tf32", True)
                old.allow_tf32 = False
                for switch in new:
                    switch.fp32_precision = "ieee"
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
