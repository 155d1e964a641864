"""An average of the model's weights, which is what validation scores and the model files hold."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain import optim
from dtrain.cluster import shards
from dtrain.config.opt import Opt
from dtrain.curves import Extent, Length
from dtrain.steering.groups import count_groups
from dtrain.storage.references import sharded_like
from dtrain.utils import private

_EMA_WARM_UP = 9  # the decay of update n is at most (n - 1) / (n + 9)


class Lerp(NamedTuple):
    """An update of the average, which moves each of `means` by `weight` towards its tensor in `live`."""

    means: list[Tensor]
    live: list[Tensor]
    weight: float


class WeightAverage:
    """The weights that are scored: the EMA or SWA's equal mean of what is trained, or a schedule-free optimizer's.

    With neither, it holds nothing.
    """

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer], ctx: Opt) -> None:
        self.enabled = ctx.average != "none"
        self._decay = ctx.average_decay if ctx.average == "ema" else None  # None for an equal mean
        default_start = "75%" if ctx.average == "swa" else "0 steps"
        self._start = Length.parse(ctx.average_start or default_start)
        self._count = 0  # of updates
        self.has_lerped = False  # whether a compiled step has done what `next_lerp` returned
        self._model = model
        self._optimizers = list(optimizers)
        self._schedule_free: list[Any] = list(filter(optim.has_train_eval_modes, self._optimizers))

        norms = (layer for layer in model.modules() if getattr(layer, "track_running_stats", False))
        statistics = (buffer for layer in norms for buffer in layer.buffers(recurse=False))
        averaged = [tensor for tensor in (*model.parameters(), *statistics) if tensor.is_floating_point()]
        schedule_free_params = [
            param for optimizer in self._schedule_free for param in optim.parameters(optimizer) if param.requires_grad
        ]
        self._built = averaged + schedule_free_params
        self._schedule_free_indices = range(len(averaged), len(self._built))
        self._live = self._built  # the tensors that training uses: those, and then the weights of added layers
        self._group_count = count_groups(self._optimizers)
        self._means: dict[int, Tensor] = {}  # by index in `_live`

    @property
    def needs_norm_statistics(self) -> bool:
        """Whether the scored weights are far from any that a training batch has passed through."""
        if self._count:
            return self._decay is None
        return bool(self._schedule_free)

    def _find_added_weights(self) -> None:
        """Take in the model's new weights from the groups that were added in mid-run."""
        self._group_count = count_groups(self._optimizers)
        new = set(self._model.parameters()) - set(self._built)
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups if group.get("added"))
        means = self.means()
        self._live = self._built + [param for group in groups for param in group["params"] if param in new]
        self._means = {
            index: means[tensor]
            for index, tensor in enumerate(self._live)
            if tensor in means and index not in self._schedule_free_indices
        }

    def _replaced_indices(self) -> list[int]:
        """The indices in `_live` of the tensors that have another value for scoring."""
        return [*self._means, *self._schedule_free_indices]

    def replaces(self, tensor: Tensor) -> bool:
        """Whether this tensor has another value for scoring than for training."""
        return any(tensor is self._live[index] for index in self._replaced_indices())

    def means(self) -> dict[Tensor, Tensor]:
        """The average of each of the model's tensors that has one so far."""
        return {self._live[index]: mean for index, mean in self._means.items()}

    def first_step(self, extent: Extent) -> int:
        """The first step whose weights enter the average."""
        return extent.step_at(self._start, "average_start") + 1

    @torch.no_grad()
    def update(self, step: int, extent: Extent) -> None:
        """Add the weights of this step to the average, if averaging has begun."""
        if self.has_lerped:
            self.has_lerped = False
            self._count += 1
            return
        if count_groups(self._optimizers) != self._group_count:
            self._find_added_weights()
        if not self._count and step < self.first_step(extent):
            return
        self._means |= {index: _upcast_copy(self._live[index]) for index in self._lacking_means()}
        means, live, weight = self._lerp()
        self._count += 1
        if means:
            upcast = [shards.local(tensor).to(mean.dtype) for mean, tensor in zip(means, live, strict=True)]
            private.foreach("lerp_")(list(map(shards.local, means)), upcast, weight)

    def next_lerp(self) -> Lerp | None:
        """The next update, unless it has more to do, as the first has, or nothing."""
        if not self._count or count_groups(self._optimizers) != self._group_count or self._lacking_means():
            return None
        return self._lerp()

    def _lacking_means(self) -> list[int]:
        """The indices of the tensors that need a mean and have none. A frozen weight is its own, until it thaws."""
        return [
            index
            for index, tensor in enumerate(self._live)
            if index not in self._means and index not in self._schedule_free_indices
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        ]

    def _lerp(self) -> Lerp:
        count = self._count + 1
        # EMA starts with a short memory, or it would take thousands of steps to forget the first weights.
        decay = 1 - 1 / count if self._decay is None else min(self._decay, (count - 1) / (count + _EMA_WARM_UP))
        return Lerp(list(self._means.values()), [self._live[index] for index in self._means], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights, and restore its training weights on exit. The host keeps those."""
        raw = {
            index: shards.local(self._live[index]).detach().to("cpu", copy=True) for index in self._replaced_indices()
        }
        self.copy_to_model()
        try:
            yield
        finally:
            for optimizer in self._schedule_free:
                optimizer.train()
            for index, value in raw.items():  # also after `train`, since going to eval mode and back rounds
                shards.local(self._live[index]).detach().copy_(value)

    def copy_to_model(self) -> None:
        """Give the model the averaged weights, and keep no copy of its training weights."""
        for optimizer in self._schedule_free:
            optimizer.eval()
        self._assign(self._means)

    def store_norm_statistics(self) -> None:
        """Store norm statistics that were measured for the averaged weights. Call this inside `applied`."""
        buffer_indices = (index for index, tensor in enumerate(self._live) if not isinstance(tensor, nn.Parameter))
        self._means |= {index: _upcast_copy(self._live[index]) for index in buffer_indices}

    def state_dict(self) -> dict[str, Any]:
        self._find_added_weights()  # so that the indices are those that a restore finds
        return {
            "count": self._count,
            "raw": {index: self._live[index] for index in self._replaced_indices()},
            "mean": self._means,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._find_added_weights()
        self._count = state["count"]
        self._assign({index: sharded_like(raw, self._live[index]) for index, raw in state["raw"].items()})
        self._means = {}  # the device may have no room for both
        self._means = {
            index: sharded_like(mean, self._live[index], overwrite=False).to(self._live[index].device, copy=True)
            for index, mean in state["mean"].items()
        }

    @torch.no_grad()
    def _assign(self, values: Mapping[int, Tensor]) -> None:
        for index, value in values.items():
            self._live[index].copy_(value)


def _upcast_copy(tensor: Tensor) -> Tensor:
    """A copy in at least float32, since steps of a thousandth would be lost in 16 bits."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
