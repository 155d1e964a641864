"""Sharing a host's cores or GPUs among the trials that run side by side."""

from typing import Any

import torch

from dtrain.cluster import launch
from dtrain.config.opt import Opt

MAX_DEFAULT_CPU_JOBS = 4  # since each holds a model and its data


class Resources:
    """Decides how many trials run at once on this host, and which GPU and how many threads each gets.

    With `same_bits`, the threads are those of the default number of jobs, whatever `jobs` is.
    """

    def __init__(self, ctx: Opt, jobs: int | None, trial_count: int, same_bits: bool) -> None:
        self._ctx = ctx
        may_take_any_gpu = ctx.device != "cpu" and ":" not in ctx.device
        self._gpu_count = max(0, torch.accelerator.device_count() - ctx.gpu0) if may_take_any_gpu else 0
        cores = torch.get_num_threads()
        default_jobs = min(self._default_jobs(cores), trial_count)
        self.jobs = min(jobs or default_jobs, trial_count)
        self.threads = ctx.threads or max(1, cores // (default_jobs if same_bits else self.jobs))

    def trial_settings(self, slot: int, has_threads: bool) -> dict[str, Any]:
        """The settings that give a trial the share of the worker in `slot`."""
        settings = {}
        if not has_threads:  # a trial keeps its own or its parent's, since their number changes the last bits
            settings["threads"] = self.threads
        if self._gpu_count:
            settings["gpu0"] = self._ctx.gpu0 + (launch.local_rank() * self.jobs + slot) % self._gpu_count
        return settings

    def __str__(self) -> str:
        if not self._gpu_count:
            return f"{self.jobs} at a time, with threads = {self.threads}"
        unit = "GPUs" if self._gpu_count > 1 else "GPU"
        return f"{self.jobs} at a time, on {self._gpu_count} {unit}"

    def _default_jobs(self, cores: int) -> int:
        if launch.size() > 1:  # each of a launcher's tasks runs one trial
            return 1
        if self._gpu_count:
            return self._gpu_count
        if self._ctx.device not in ("auto", "cpu"):
            return 1
        return min(MAX_DEFAULT_CPU_JOBS, max(1, cores // (self._ctx.threads or 1)))
