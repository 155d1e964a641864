"""Sharing a host's cores or GPUs among the trials that run side by side."""

from typing import Any

import torch

from dtrain.cluster import launch
from dtrain.config.opt import Opt

MAX_DEFAULT_JOBS = 4  # on a CPU, since each holds a model and its data


class Machine:
    """Knows how many trials run at once, and where. Under a launcher, each of its tasks runs one by default."""

    def __init__(self, ctx: Opt, jobs: int | None, trials: int) -> None:
        self._ctx, cores = ctx, torch.get_num_threads()
        self._gpus = max(0, torch.cuda.device_count() - ctx.gpu0) if ctx.device in ("auto", "cuda") else 0
        on_gpu = self._gpus or ctx.device not in ("auto", "cpu")
        fitting = self._gpus or 1 if on_gpu else min(MAX_DEFAULT_JOBS, max(1, cores // (ctx.threads or 1)))
        self.jobs = min(jobs or (1 if launch.size() > 1 else fitting), trials)
        self.threads = ctx.threads or max(1, cores // self.jobs)

    def settings(self, slot: int, new: bool) -> dict[str, Any]:
        """A trial that has begun keeps its threads, since their number changes the last bits."""
        settings = {"threads": self.threads} if new else {}
        if self._gpus:
            settings["gpu0"] = self._ctx.gpu0 + (launch.local_rank() * self.jobs + slot) % self._gpus
        return settings

    def __str__(self) -> str:
        where = f"on {self._gpus} GPU{'s' * (self._gpus > 1)}" if self._gpus else f"with threads = {self.threads}"
        return f"{self.jobs} at a time, {where}"
