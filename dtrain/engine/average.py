"""An average of the model's weights, which is what validation scores and the model files hold."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.config.opt import Opt
from dtrain.curves import Extent, Length


class Average:
    """Owns the EMA or SWA's equal mean of what is trained. With `average = none` it holds nothing."""

    def __init__(self, model: nn.Module, ctx: Opt) -> None:
        self.wanted = ctx.average != "none"
        self._decay = ctx.average_decay if ctx.average == "ema" else None
        self._start = Length.parse(ctx.average_start or ("75%" if ctx.average == "swa" else "0 steps"))
        self._count = 0
        norms = (layer for layer in model.modules() if getattr(layer, "track_running_stats", False))
        statistics = (buffer for layer in norms for buffer in layer.buffers(recurse=False))
        self._live = [tensor for tensor in (*model.parameters(), *statistics) if tensor.is_floating_point()]
        self._means: dict[int, Tensor] = {}  # by index in `_live`

    @property
    def has_swa_mean(self) -> bool:
        """Whether there is an equal mean yet."""
        return bool(self._count) and self._decay is None

    def covers(self, tensor: Tensor) -> bool:
        return any(tensor is self._live[index] for index in self._means)

    def first_step(self, extent: Extent) -> int:
        return extent.step_at(self._start, "average_start") + 1

    @torch.no_grad()
    def update(self, step: int, extent: Extent) -> None:
        if not self._count and step < self.first_step(extent):
            return
        for index, now in enumerate(self._live):  # a frozen weight is its own average, until it is thawed
            if index not in self._means and (now.requires_grad or not isinstance(now, nn.Parameter)):
                self._means[index] = _widened(now)
        self._count += 1
        # EMA starts with a short memory, or it would take thousands of steps to forget the first weights.
        count = self._count
        decay = 1 - 1 / count if self._decay is None else min(self._decay, (count - 1) / (count + 9))
        live = [self._live[index].to(mean.dtype) for index, mean in self._means.items()]
        if live:
            torch._foreach_lerp_(list(self._means.values()), live, 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averaged weights inside, and its own again afterwards."""
        raw = {index: self._live[index].detach().clone() for index in self._means}
        self.adopt()
        try:
            yield
        finally:
            self._put(raw)

    def adopt(self) -> None:
        """Give the model the averaged weights for good."""
        self._put(self._means)

    def keep_statistics(self) -> None:
        """Inside `applied`: take over norm statistics that were measured for the averaged weights."""
        self._means = {index: _widened(self._live[index]) for index in self._means}

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "raw": {index: self._live[index] for index in self._means}, "mean": self._means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._put(state["raw"])
        self._means = {index: mean.to(self._live[index].device, copy=True) for index, mean in state["mean"].items()}

    @torch.no_grad()
    def _put(self, values: Mapping[int, Tensor]) -> None:
        for index, value in values.items():
            self._live[index].copy_(value)


def _widened(tensor: Tensor) -> Tensor:
    """Steps of a thousandth would be lost in 16 bits."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
