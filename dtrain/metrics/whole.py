"""Metrics that are not sums: a user's function, or a torchmetrics object. They are computed in validation only."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.cluster.local import Cluster
from dtrain.metrics.joining import join
from dtrain.metrics.meter import pick
from dtrain.utils import nests


class WholeSet:
    """One validation's worth of such metrics."""

    def __init__(self, metrics: Mapping[str, Any], cluster: Cluster) -> None:
        self.cluster = cluster
        self.objects = {name: metric for name, metric in metrics.items() if hasattr(metric, "compute")}
        self.functions = {name: metric for name, metric in metrics.items() if name not in self.objects}
        self._seen: list[tuple[int, int, Any, Any]] = []
        for metric in self.objects.values():
            metric.reset()

    def add(self, number: int, samples: int, output: Any, target: Any) -> None:
        """`number` is the batch's, so that a function gets the samples in the set's order."""
        if output is None:
            return
        for name, metric in self.objects.items():
            metric.update(*pick(name, output, target))
        if self.functions:
            self._seen.append(nests.map_tensors(on_host, (number, samples, output, target)))

    def values(self) -> dict[str, float]:
        scores: dict[str, Any] = {}
        if self.functions:
            seen = sorted((entry for part in self.cluster.exchange(self._seen) for entry in part), key=lambda e: e[0])
            sizes = [samples for _, samples, _, _ in seen]
            for name, function in self.functions.items() if seen else ():
                pairs = [pick(name, output, target) for _, _, output, target in seen]
                scores[name] = function(*(join(column, sizes) for column in zip(*pairs, strict=True)))
        for name, metric in self.objects.items():
            scores[name] = self._compute(metric)
        return dict(pair for name, score in scores.items() for pair in _flat(name, score))

    def _compute(self, metric: nn.Module) -> Any:
        """torchmetrics merges ranks itself, once it is shown how to gather on this cluster."""

        def gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
            parts = self.cluster.exchange(tensor.cpu())
            return [part.to(tensor.device) for part in [part for part in parts if part.numel()] or parts]

        borrowed: dict[str, Callable[..., Any]] = {
            "dist_sync_fn": gather,
            "distributed_available_fn": lambda: self.cluster.size > 1,
        }
        members = {m: {key: vars(m)[key] for key in borrowed} for m in metric.modules() if "dist_sync_fn" in vars(m)}
        try:
            for member in members:
                vars(member).update(borrowed)
            return metric.compute()  # type: ignore[operator]
        finally:
            for member, own in members.items():
                vars(member).update(own)


def on_host(tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).to("cpu", copy=True)


def _flat(name: str, score: Any) -> list[tuple[str, float]]:
    """A score by class, or a collection of scores, becomes several."""
    if not isinstance(score, Mapping) and (several := torch.as_tensor(score)).numel() != 1:
        score = dict(enumerate(several.flatten()))
    if isinstance(score, Mapping):
        return [pair for key, value in score.items() for pair in _flat(f"{name}/{key}", value)]
    return [(name, float(score))]
