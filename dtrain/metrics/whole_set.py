"""Metrics that are not sums: a user's function, or a torchmetrics object. They are computed in validation only."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError
from dtrain.metrics.joining import join_outputs
from dtrain.metrics.meter import SCORED_STEP, select_output
from dtrain.utils import nests


class WholeSetMetrics:
    """Computes the metrics that are not sums, over one validation.

    A torchmetrics object is updated with each batch. A function is called once, with the outputs of all ranks.
    """

    def __init__(self, metrics: Mapping[str, Any], cluster: Cluster) -> None:
        self.cluster = cluster
        self.objects = {name: metric for name, metric in metrics.items() if hasattr(metric, "compute")}
        self.functions = {name: metric for name, metric in metrics.items() if name not in self.objects}
        self._batches: list[tuple[int, int, Any, Any]] = []  # the arguments of each `add`, on the host
        for metric in self.objects.values():
            metric.reset()

    def add(self, number: int, samples: int, output: Any, target: Any) -> None:
        """Record a batch. `number` is its place in the set, so that a function gets the samples in order."""
        if output is None:
            return
        for name, metric in self.objects.items():
            _call_metric(name, metric.update, *select_output(name, output, target))
        if self.functions:
            self._batches.append(nests.map_tensors(copy_to_host, (number, samples, output, target)))

    def values(self) -> dict[str, float]:
        """The value of each metric over all ranks, each of which must call this."""
        scores = self._call_functions() if self.functions else {}
        for name, metric in self.objects.items():
            with synced_over(self.cluster, metric):
                scores[name] = metric.compute()
        return dict(pair for name, score in scores.items() for pair in _flatten_score(name, score))

    def _call_functions(self) -> dict[str, Any]:
        batches = [batch for of_rank in self.cluster.all_gather(self._batches) for batch in of_rank]
        if not batches:
            return {}
        batches.sort(key=lambda batch: batch[0])
        sizes = [samples for _, samples, _, _ in batches]
        scores = {}
        for name, function in self.functions.items():
            pairs = [select_output(name, output, target) for _, _, output, target in batches]
            outputs, targets = zip(*pairs, strict=True)
            scores[name] = _call_metric(name, function, join_outputs(outputs, sizes), join_outputs(targets, sizes))
        return scores


def _call_metric(name: str, function: Callable[[Any, Any], Any], output: Any, target: Any) -> Any:
    """Call a user's metric. It may do without a target, so a missing one is named only if the metric fails."""
    try:
        return function(output, target)
    except (AttributeError, TypeError, ValueError) as error:
        if target is not None:
            raise
        raise ConfigError(
            f"The metric {name} raised {error!r:.200}, and the step's target is missing. Return {SCORED_STEP}."
        ) from error


@contextmanager
def synced_over(cluster: Cluster, module: nn.Module) -> Iterator[None]:
    """Show the torchmetrics objects in a module how to gather on this cluster. They merge the ranks themselves."""

    def gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
        parts = cluster.all_gather(tensor.cpu())
        non_empty = [part for part in parts if part.numel()]
        return [part.to(tensor.device) for part in non_empty or parts]

    overrides: dict[str, Callable[..., Any]] = {
        "dist_sync_fn": gather,
        "distributed_available_fn": lambda: cluster.size > 1,
    }
    # Not a dict, since a torchmetrics object's hash changes as it is updated.
    originals = [
        (member, {key: vars(member)[key] for key in overrides})
        for member in module.modules()
        if "dist_sync_fn" in vars(member)
    ]
    try:
        for member, _ in originals:
            vars(member).update(overrides)
        yield
    finally:
        for member, original in originals:
            vars(member).update(original)


def copy_to_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU, with 16-bit floats widened to float32."""
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).to("cpu", copy=True)


def _flatten_score(name: str, score: Any) -> list[tuple[str, float]]:
    """Split a score by class, or a collection of scores, into single numbers named `name/key`."""
    if not isinstance(score, Mapping):
        tensor = torch.as_tensor(score)
        if tensor.numel() == 1:
            return [(name, float(score))]
        score = dict(enumerate(tensor.flatten()))
    return [pair for key, value in score.items() for pair in _flatten_score(f"{name}/{key}", value)]
