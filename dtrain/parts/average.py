"""An average of the model's weights, which is what validation scores and the model files hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.config.opt import Opt
from dtrain.curves import Extent, Length


class Average:
    """EMA or the equal mean of SWA, as the settings say. `extent` gives the run's length, which may change."""

    def __init__(self, model: nn.Module, ctx: Opt, extent: Callable[[], Extent]) -> None:
        self.decay = ctx.average_decay if ctx.average == "ema" else None
        start = Length.parse(ctx.average_start or ("75%" if ctx.average == "swa" else "0 steps"))
        self._start = lambda: extent().step_at(start, "average_start")
        self._start()  # raises now if the time cannot be told
        self.count = 0
        norms = (layer for layer in model.modules() if getattr(layer, "track_running_stats", False))
        statistics = (buffer for layer in norms for buffer in layer.buffers(recurse=False))
        self._live = [tensor for tensor in (*model.parameters(), *statistics) if tensor.is_floating_point()]
        # Steps of a thousandth would be lost in 16 bits.
        self.tensors = [t.detach().to(torch.promote_types(t.dtype, torch.float32), copy=True) for t in self._live]

    @torch.no_grad()
    def update(self, step: int) -> None:
        if not self.count and step <= self._start():
            return
        self.count += 1
        # EMA starts with a short memory, or it would take thousands of steps to forget the first weights.
        decay = 1 - 1 / self.count if self.decay is None else min(self.decay, (self.count - 1) / (self.count + 9))
        live = [now.to(mean.dtype) for now, mean in zip(self._live, self.tensors, strict=True)]
        torch._foreach_lerp_(self.tensors, live, 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averaged weights inside, and its own again afterwards."""
        live = self._live if self.count else []
        raw = [tensor.detach().clone() for tensor in live]
        _copy(live, self.tensors)
        try:
            yield
        finally:
            _copy(live, raw)

    def adopt(self) -> None:
        """Give the model the averaged weights for good."""
        _copy(self._live if self.count else [], self.tensors)

    def keep_statistics(self) -> None:
        """Inside `applied`: take over norm statistics that were measured for the averaged weights."""
        _copy(self.tensors, self._live)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "raw": self._live, "mean": self.tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        _copy(self._live, state["raw"])
        _copy(self.tensors, state["mean"])


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=False):
        target.copy_(source)
