"""The process-wide settings, such as torch's threads and flags, that a run changes for as long as it lasts."""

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

_TRAINER_LOCK = threading.RLock()

# The parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MAX_DYNAMIC_MMAP_THRESHOLD = 32 << 20  # the highest that glibc would raise it to by itself
_TRIM_THRESHOLD_IN_RUN = 1 << 30
_TRIM_THRESHOLD_AFTER_RUN = 64 << 20


def choose_threads(spec: RunSpec, cluster: Cluster) -> int:
    """The number of torch's threads for this rank.

    It changes the last bits, so a resumed run keeps its number as long as it has as many ranks, and enough cores.
    """
    stored = spec.stored
    cores = psutil.cpu_count() or 1
    previous = 0
    if stored and stored.workers == cluster.size and stored.threads * cluster.local_size <= cores:
        previous = stored.threads
    return spec.config.ctx.threads or previous or cluster.threads or torch.get_num_threads()


@contextmanager
def trainer_lock() -> Iterator[None]:
    """Lock out other threads' trainers, since the RNGs, torch's flags and the log belong to the process."""
    if not _TRAINER_LOCK.acquire(blocking=False):
        raise ConfigError(
            "Another thread of this process is using a trainer, and the two would share their random streams."
            " Run them in turn, or in processes of their own."
        )
    try:
        yield
    finally:
        _TRAINER_LOCK.release()


@contextmanager
def configured_for_run(spec: RunSpec, cluster: Cluster) -> Iterator[torch.device]:
    """Set the process up for a run, and yield the run's device. torch's flags and the RNGs are restored on exit."""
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
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)
        if device.type == "cuda":
            undo.enter_context(cuda_flags(ctx.precision))
        undo.enter_context(seeding.fork_rng(device))
        undo.enter_context(retain_freed_memory(device))
        yield device


@contextmanager
def cuda_flags(precision: str) -> Iterator[None]:
    """Set the CUDA flags that determinism and `precision` need, and leave the rest as torch or the user has them.

    So under fp32, matrix products are exact and convolutions use TF32. And cuDNN does not benchmark its kernels,
    which it would do again for every new shape.
    """
    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        if torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = False  # the fastest kernel may be another at the next start
        if precision == "tf32" and matmul.fp32_precision != "tf32":
            # torch has an old and a new flag, and raises if they disagree. The old one sets both.
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            undo.callback(setattr, matmul, "allow_tf32", False)
            matmul.allow_tf32 = True
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Disable TF32, for comparing results: its rounding depends on the kernel, and so on the batch's size.

    torch has an old flag, `allow_tf32`, and a new one, `fp32_precision`. Both are set, since reading the old one
    raises if they disagree, as in `cudnn.flags`.
    """
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        for backend, operators in ((matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn])):
            if any(operator.fp32_precision == "tf32" for operator in operators):
                for operator in operators:
                    undo.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
                undo.callback(setattr, backend, "allow_tf32", True)
                backend.allow_tf32 = False
                for operator in operators:
                    operator.fp32_precision = "ieee"
        yield


@contextmanager
def retain_freed_memory(device: torch.device, mmap_threshold: int = _MAX_DYNAMIC_MMAP_THRESHOLD) -> Iterator[None]:
    """Make glibc's malloc keep freed allocations of up to `mmap_threshold` bytes for reuse.

    It otherwise returns a step's activations to the system, and the next step pays for each page again.
    """
    user_tunes_malloc = any(name.startswith("MALLOC_") for name in os.environ)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or user_tunes_malloc:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
    libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_IN_RUN)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_AFTER_RUN)
