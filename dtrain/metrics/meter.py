"""Accumulates what steps report, without reading from the device until it is drained."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.errors import ConfigError
from dtrain.link.messages import RESERVED
from dtrain.metrics import criteria
from dtrain.metrics.by_source import SourceMeter
from dtrain.metrics.criteria import Labels
from dtrain.metrics.named import Additive, Sums, ratio
from dtrain.utils import nests

MAX_PENDING_ELEMENTS = 1 << 18  # elements of output that may wait to be scored together
SCORED_STEP = "dt.Step(loss, output=..., target=...)"  # for messages: what metrics are computed from

# One reported mean: the index of its step, its value, and what it is a mean over. A plain tuple is the cheapest.
_Mean = tuple[int, Any, Any]


@dataclass(slots=True)
class Step:
    """What `Estimator.step` may return in place of the bare loss."""

    loss: Any = None  # a mean, as a tensor. Only validation can do without one.
    count: Any = None  # what it is a mean over; by default, the samples
    metrics: Mapping[str, Any] | None = None  # more means over that count, or pairs of (mean, its own count)
    output: Any = None  # with `target`, what the metrics of `build_metrics` are computed from
    target: Any = None
    sample_losses: Any = None  # for each source's loss in a Mix: each sample's loss, or a pair of (losses, counts)

    def counted(self, samples: int) -> float | Tensor:
        """The count that the loss is a mean over, in a pass of so many samples."""
        if type(self.count) is Labels:
            return self.count.counted()
        return samples if self.count is None else self.count


def select_output(name: str, output: Any, target: Any) -> tuple[Any, Any]:
    """The output and the target for a metric. Of several outputs, "age/mae" gets those named "age"."""
    output_name = name.rpartition("/")[0]
    if isinstance(output, Mapping):
        if output_name not in output:
            raise ConfigError(f"The metric {name} must name one of the outputs, as in {next(iter(output))}/{name}.")
        if not isinstance(target, Mapping):
            return output[output_name], target
        if output_name not in target:
            raise ConfigError(f"The metric {name} needs a target named {output_name}, and the step's has none.")
        return output[output_name], target[output_name]
    return output, target


def _select_tensors(name: str, output: Any, target: Any) -> tuple[Tensor, Tensor]:
    """`select_output` for a built-in metric, which compares two tensors."""
    output, target = select_output(name, output, target)
    for role, value in (("output", output), ("target", target)):
        if not isinstance(value, Tensor):
            found = "missing" if value is None else f"of the type {type(value).__name__}"
            raise ConfigError(
                f"The metric {name} compares two tensors, but the step's {role} is {found}. Return {SCORED_STEP}."
            )
    return output, target


@dataclass
class MetricSums:
    """The sums that each metric is computed from. Those of several intervals or ranks add up."""

    sums: dict[str, Sums] = field(default_factory=dict)

    @classmethod
    def merge(cls, tallies: Iterable["MetricSums"]) -> "MetricSums":
        """Add several tallies up into a new one."""
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    def add(self, other: "MetricSums") -> None:
        for name, sums in other.sums.items():
            self.sums[name] = self.sums[name] + sums if name in self.sums else sums

    def values(self, metrics: Mapping[str, Additive]) -> dict[str, float]:
        """The value of each metric. One that is not among `metrics`, such as the loss, is a weighted mean."""
        return {name: metrics[name].value(sums) if name in metrics else ratio(sums) for name, sums in self.sums.items()}


class Meter:
    """Accumulates the losses and metrics of steps on their device, until `drain` reads them."""

    def __init__(self, metrics: Mapping[str, Additive]) -> None:
        self.metrics = metrics
        self.steps = 0  # the caller counts them
        self._means: defaultdict[str, list[_Mean]] = defaultdict(list)
        self._pending: list[tuple[Any, Any]] = []  # outputs with their targets, not yet scored
        self._pending_elements = 0
        self._sums: dict[str, Tensor] = {}
        self._loss_names: set[str] = set()
        self.latest_output: Any = None  # of the latest pass
        self._latest: list[Any] = []  # the latest step's outputs with their targets, or their sums
        self._latest_step = -1
        self.by_source: SourceMeter | None = None  # in training on a Mix

    def add(self, step: Step, samples: float, loss_name: str = "loss") -> None:
        """Record the result of one pass over so many samples."""
        count = samples if step.count is None else step.count
        output = step.output
        if self._latest_step != self.steps:
            self._count_latest()
            self._latest_step = self.steps
        self.latest_output = output
        if step.loss is not None:
            self._loss_names.add(loss_name)
            self._means[loss_name].append((self.steps, step.loss.detach(), count))
            if self.by_source is not None and loss_name == "loss":
                self.by_source.add(step)
        if step.metrics:
            if loss_name in step.metrics:
                raise _taken(loss_name)
            self._add_means(self.steps, step.metrics, count)
        if output is None or not self.metrics:
            return
        size = output.numel() if isinstance(output, Tensor) and isinstance(step.target, Tensor) else None
        if size is not None and size <= MAX_PENDING_ELEMENTS:
            # Scoring many small batches at once costs far less than scoring each.
            self._latest.append((output.detach(), step.target))
        else:
            self._latest.append(self._sums_of(output, step.target))

    def _count_latest(self) -> None:
        """Add the latest step's outputs to the others. Until now it could be dropped."""
        for scored in self._latest:
            if isinstance(scored, dict):
                self._add_sums(scored)
            else:
                self._pending.append(scored)
                self._pending_elements += scored[0].numel()
                if self._pending_elements > MAX_PENDING_ELEMENTS:
                    self._score_pending()
        self._latest = []

    def add_placeholders(self) -> None:
        """Give hooks NaN for each metric of a step that this rank sits out. Only `clear` may follow, not `drain`."""
        self.drop_unfinished()
        self._count_latest()
        self._latest_step = self.steps
        for name in {"loss", *self._means, *self.metrics}:
            self._means[name].append((self.steps, math.nan, 1))

    def add_to_latest(self, metrics: Mapping[str, Any], samples: float) -> None:
        """Record more means for the step that was counted last, which had so many samples."""
        if not self._loss_names.isdisjoint(metrics):
            raise _taken(min(self._loss_names.intersection(metrics)))
        if self._latest_step != self.steps - 1:
            self._latest_step = self.steps - 1
            self._latest = []
        self._add_means(self._latest_step, metrics, samples)

    def _add_means(self, step: int, metrics: Mapping[str, Any], count: Any) -> None:
        for name, value in metrics.items():
            mean, own_count = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
            # Copied, in case one is a view of a parameter.
            self._means[name].append((step, _copy(mean), count if own_count is None else _copy(own_count)))

    def track_sources(self, names: Sequence[str], criterion: Any, keeps_order: bool, is_default_step: bool) -> None:
        """Also report the share and the loss of each of these sources of a Mix, if there are any."""
        self.by_source = SourceMeter(names, criterion, keeps_order, is_default_step) if names else None

    def expect_sources(self, sources: Sequence[np.ndarray], passes: Sequence[tuple[Any, int]]) -> None:
        """Before a step: take note of the source of each sample in each of its passes, if the data is a Mix."""
        if self.by_source is not None:
            self.by_source.begin_step(sources, passes)

    def latest_values(self) -> dict[str, float]:
        """The metrics of the latest step on this rank. Asking reads them from the device."""
        tally = MetricSums()
        for name, entries in self._means.items():
            if of_latest_step := list(takewhile(lambda entry: entry[0] == self._latest_step, reversed(entries))):
                tally.sums[name] = _weighted_rows(name, of_latest_step).sum(1)
        for scored in self._latest:
            sums = scored if isinstance(scored, dict) else self._sums_of(*scored)
            tally.add(MetricSums({name: value.cpu().numpy().astype(np.float64) for name, value in sums.items()}))
        return tally.values(self.metrics) if self._latest_step >= self.steps - 1 else {}

    def drop_unfinished(self) -> None:
        """Forget a step that was never counted."""
        self.latest_output = nests.map_tensors(Tensor.detach, self.latest_output)  # which frees its activations
        if self._latest_step == self.steps:
            self._latest = []
            if self.by_source is not None:
                self.by_source.drop_step()
        for name, entries in list(self._means.items()):
            entries[:] = (entry for entry in entries if entry[0] < self.steps)
            if not entries:
                del self._means[name]

    def _score_pending(self) -> None:
        """Score the pending outputs, with consecutive ones of the same shape as one batch."""
        for _, same_shape in groupby(self._pending, lambda pair: (pair[0].shape[1:], pair[1].shape[1:])):
            columns = (torch.cat(column) if len(column) > 1 else column[0] for column in zip(*same_shape, strict=True))
            self._add_sums(self._sums_of(*columns))
        self._pending.clear()
        self._pending_elements = 0

    @torch.no_grad()
    def _sums_of(self, output: Any, target: Any) -> dict[str, Tensor]:
        by_name = {name: metric.sums(*_select_tensors(name, output, target)) for name, metric in self.metrics.items()}
        return {name: sums for name, sums in by_name.items() if sums.numel()}  # none where a metric does not apply

    def _add_sums(self, by_name: Mapping[str, Tensor]) -> None:
        for name, sums in by_name.items():
            wide = sums.double() if sums.is_floating_point() and not sums.is_mps else sums
            self._sums[name] = self._sums[name] + wide if name in self._sums else wide

    def drain(self) -> tuple[MetricSums, Sums]:
        """Read and reset all that was added: the tally, and two rows with each step's summed loss and its count."""
        self._count_latest()
        self._score_pending()
        tally = MetricSums()
        by_step = np.zeros((2, self.steps))
        for name, entries in self._means.items():
            if not isinstance(name, str) or name in RESERVED or name in self._sums:
                raise ConfigError(f"{name!r} is taken or is not text, so it cannot name a metric. Rename it.")
            rows = _weighted_rows(name, entries)
            with np.errstate(invalid="ignore", over="ignore"):
                tally.sums[name] = rows.sum(1)
            if name == "loss":
                step_indices = [entry[0] for entry in entries]
                by_step = np.stack([np.bincount(step_indices, weights=row, minlength=self.steps) for row in rows])
        tally.sums |= {name: sums.cpu().numpy().astype(np.float64) for name, sums in self._sums.items()}
        if self.by_source is not None:
            tally.sums |= {name: sums for name, sums in self.by_source.drain().items() if name not in tally.sums}
        self.clear()
        return tally, by_step

    def clear(self) -> None:
        """Forget all that was added."""
        self._means.clear()
        self._sums.clear()
        self._pending.clear()
        self._pending_elements = 0
        self.steps = 0
        self._latest_step = -1
        self._latest = []
        if self.by_source is not None:
            self.by_source.clear()


def _taken(name: str) -> ConfigError:
    return ConfigError(f"{name!r} is taken, so it cannot name a metric. Rename it.")


def _weighted_rows(name: str, entries: list[_Mean]) -> Sums:
    """Two rows: each mean times its count, and that count."""
    _, values, counts = zip(*entries, strict=True)
    if labels := [count for count in counts if type(count) is Labels]:
        label_counts = iter(criteria.read_counts(labels))
        counts = tuple(next(label_counts) if type(count) is Labels else count for count in counts)
    weights = _to_array(counts, "count" if name == "loss" else f"count for {name}")
    if (weights < 0).any():
        raise ConfigError(f"The count for {name} is {weights.min()}. It should be how many things that is a mean over.")
    with np.errstate(invalid="ignore", over="ignore"):
        totals = np.where(weights > 0, _to_array(values, name) * weights, 0)  # a mean of nothing is NaN
        return np.stack([totals, weights])


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _to_array(values: tuple[Any, ...], name: str) -> Sums:
    """Read scalars into an array, with one transfer if all are tensors. `name` is for the error."""
    try:
        all_tensors = all(isinstance(value, Tensor) for value in values)
        numbers = torch.stack(values).tolist() if all_tensors else list(map(float, values))
        return np.array(numbers, float).reshape(len(values))
    except (RuntimeError, TypeError, ValueError):
        raise ConfigError(f"The {name} of a step must be a single number, not {values[0]!r:.60}.") from None
