"""An average of the model's weights, which is what validation scores and the model files hold."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain import optim
from dtrain.cluster import shards
from dtrain.config.opt import Opt
from dtrain.curves import Extent, Length
from dtrain.storage.references import sharded_like
from dtrain.utils import private


class Average:
    """Owns the weights that are scored: the EMA or SWA's equal mean of what is trained, or a schedule-free optimizer's.

    With neither, it holds nothing.
    """

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer], ctx: Opt) -> None:
        self.wanted = ctx.average != "none"
        self._decay = ctx.average_decay if ctx.average == "ema" else None
        self._start = Length.parse(ctx.average_start or ("75%" if ctx.average == "swa" else "0 steps"))
        self._count = 0
        norms = (layer for layer in model.modules() if getattr(layer, "track_running_stats", False))
        statistics = (buffer for layer in norms for buffer in layer.buffers(recurse=False))
        self._live = [tensor for tensor in (*model.parameters(), *statistics) if tensor.is_floating_point()]
        self._means: dict[int, Tensor] = {}  # by index in `_live`
        self._averaged = len(self._live)
        self._modal: list[Any] = list(filter(optim.has_modes, optimizers))
        self._live += [
            param for optimizer in self._modal for param in optim.parameters(optimizer) if param.requires_grad
        ]

    @property
    def needs_statistics(self) -> bool:
        """Whether the scored weights are far from any that a training batch has passed through."""
        return self._decay is None if self._count else bool(self._modal)

    def _replaced(self) -> list[int]:
        return [*self._means, *range(self._averaged, len(self._live))]

    def covers(self, tensor: Tensor) -> bool:
        return any(tensor is self._live[index] for index in self._replaced())

    def first_step(self, extent: Extent) -> int:
        return extent.step_at(self._start, "average_start") + 1

    @torch.no_grad()
    def update(self, step: int, extent: Extent) -> None:
        if not self._count and step < self.first_step(extent):
            return
        # A frozen weight is its own average, until it is thawed.
        for index, now in enumerate(self._live[: self._averaged]):
            if index not in self._means and (now.requires_grad or not isinstance(now, nn.Parameter)):
                self._means[index] = _widened(now)
        self._count += 1
        # EMA starts with a short memory, or it would take thousands of steps to forget the first weights.
        count = self._count
        decay = 1 - 1 / count if self._decay is None else min(self._decay, (count - 1) / (count + 9))
        live = [shards.local(self._live[index]).to(mean.dtype) for index, mean in self._means.items()]
        if live:
            private.foreach("lerp_")(list(map(shards.local, self._means.values())), live, 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averaged weights inside, and its own again afterwards."""
        raw = {index: self._live[index].detach().clone() for index in self._replaced()}
        self.adopt()
        try:
            yield
        finally:
            for optimizer in self._modal:
                optimizer.train()
            self._put(raw)  # since going there and back rounds

    def adopt(self) -> None:
        """Give the model the averaged weights for good."""
        for optimizer in self._modal:
            optimizer.eval()
        self._put(self._means)

    def keep_statistics(self) -> None:
        """Inside `applied`: take over norm statistics that were measured for the averaged weights."""
        statistics = (i for i, tensor in enumerate(self._live) if not isinstance(tensor, nn.Parameter))
        self._means |= {index: _widened(self._live[index]) for index in statistics}

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "raw": {index: self._live[index] for index in self._replaced()},
            "mean": self._means,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._put({index: sharded_like(raw, self._live[index]) for index, raw in state["raw"].items()})
        self._means = {
            index: sharded_like(mean, self._live[index], overwrite=False).to(self._live[index].device, copy=True)
            for index, mean in state["mean"].items()
        }

    @torch.no_grad()
    def _put(self, values: Mapping[int, Tensor]) -> None:
        for index, value in values.items():
            self._live[index].copy_(value)


def _widened(tensor: Tensor) -> Tensor:
    """Steps of a thousandth would be lost in 16 bits."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
