"""Collects what steps report without reading from the device, until it is drained."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.errors import ConfigError
from dtrain.link.messages import RESERVED
from dtrain.metrics.named import Additive, Sums, ratio

MAX_WAITING = 1 << 18  # numbers of output that may wait to be scored together


@dataclass(slots=True)
class Step:
    """What `Estimator.step` may return in place of the bare loss."""

    loss: Tensor  # a mean
    count: float | Tensor | None = None  # what it is a mean over; by default, the samples
    metrics: Mapping[str, float | Tensor] | None = None  # more means over the same count
    output: Any = None  # with `target`, what the metrics of `build_metrics` are computed from
    target: Any = None


def pick(name: str, output: Any, target: Any) -> tuple[Any, Any]:
    """What a metric is fed. Where there are several outputs, the metric "age/mae" gets those named "age"."""
    head = name.rpartition("/")[0]
    if isinstance(output, Mapping):
        if head not in output:
            raise ConfigError(f"The metric {name} must name one of the outputs, as in {next(iter(output))}/{name}.")
        return output[head], target[head] if isinstance(target, Mapping) else target
    return output, target


@dataclass
class Tally:
    """Sums by metric. Those of several stretches or ranks add up."""

    sums: dict[str, Sums] = field(default_factory=dict)

    @classmethod
    def of(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    def add(self, other: "Tally") -> None:
        for name, sums in other.sums.items():
            self.sums[name] = self.sums[name] + sums if name in self.sums else sums

    def values(self, metrics: Mapping[str, Additive]) -> dict[str, float]:
        return {name: (metrics[name].value if name in metrics else ratio)(sums) for name, sums in self.sums.items()}


class Meter:
    """With `fleeting`, a step's tensors are overwritten by the next, as they are under CUDA graphs."""

    def __init__(self, metrics: Mapping[str, Additive], fleeting: bool = False) -> None:
        self.metrics, self._keep = metrics, _copy if fleeting else Tensor.detach
        self.steps = 0  # the caller counts them
        self._means: defaultdict[str, list[tuple[int, Any, Any]]] = defaultdict(list)
        self._waiting: list[tuple[Any, Any]] = []
        self._waiting_size = 0
        self._sums: dict[str, Tensor] = {}

    def add(self, step: Step, count: float | Tensor, loss_name: str = "loss") -> None:
        self._means[loss_name].append((self.steps, self._keep(step.loss), count))
        if step.metrics:
            if loss_name in step.metrics:
                raise ConfigError(f"{loss_name!r} is taken, so it cannot name a metric. Rename it.")
            for name, value in step.metrics.items():  # copied, in case one is a view of a parameter
                self._means[name].append((self.steps, _copy(value) if isinstance(value, Tensor) else value, count))
        output = step.output
        if output is None or not self.metrics:
            return
        if isinstance(output, Tensor) and isinstance(step.target, Tensor):
            # Scoring many small batches at once costs far less than scoring each.
            self._waiting.append((self._keep(output), step.target))
            self._waiting_size += output.numel()
            if self._waiting_size > MAX_WAITING:
                self._score_waiting()
        else:
            self._score(output, step.target)

    def drop_unfinished(self) -> None:
        """Forget the means of a step that was never counted."""
        for name, entries in list(self._means.items()):
            entries[:] = (entry for entry in entries if entry[0] < self.steps)
            if not entries:
                del self._means[name]

    def _score_waiting(self) -> None:
        for _, alike in groupby(self._waiting, lambda pair: (pair[0].shape[1:], pair[1].shape[1:])):
            self._score(*(torch.cat(column) if len(column) > 1 else column[0] for column in zip(*alike, strict=True)))
        self._waiting.clear()
        self._waiting_size = 0

    @torch.no_grad()
    def _score(self, output: Any, target: Any) -> None:
        for name, metric in self.metrics.items():
            sums = metric.sums(*pick(name, output, target))
            if sums.numel():  # none where a metric does not apply
                wide = sums.double() if sums.is_floating_point() and not sums.is_mps else sums
                self._sums[name] = self._sums[name] + wide if name in self._sums else wide

    def drain(self) -> tuple[Tally, Sums]:
        """All that was added since the last call: its sums, and each step's summed loss and count as two rows."""
        self._score_waiting()
        tally, by_step = Tally(), np.zeros((2, self.steps))
        for name, entries in self._means.items():
            if not isinstance(name, str) or name in RESERVED or name in self._sums:
                raise ConfigError(f"{name!r} is taken or is not text, so it cannot name a metric. Rename it.")
            steps, values, counts = zip(*entries, strict=True)
            weights = _numbers(counts, "count")
            with np.errstate(invalid="ignore", over="ignore"):
                totals = np.where(weights > 0, _numbers(values, name) * weights, 0)  # a mean of nothing is NaN
                tally.sums[name] = np.array([totals.sum(), weights.sum()])
            if name == "loss":
                by_step = np.stack([np.bincount(steps, row, self.steps) for row in (totals, weights)])
        tally.sums |= {name: sums.cpu().numpy().astype(np.float64) for name, sums in self._sums.items()}
        self._means.clear()
        self._sums.clear()
        self.steps = 0
        return tally, by_step


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _numbers(values: tuple[Any, ...], name: str) -> Sums:
    try:
        same = all(isinstance(value, Tensor) for value in values)
        return np.array(torch.stack(values).tolist() if same else list(map(float, values)), float).reshape(len(values))
    except (RuntimeError, TypeError, ValueError):
        raise ConfigError(f"The {name} of a step must be a single number, not {values[0]!r:.60}.") from None
