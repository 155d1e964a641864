"""Scoring every validation sample exactly once."""

from collections.abc import Callable
from contextlib import closing
from itertools import islice
from time import perf_counter

from dtrain.data.split import Split
from dtrain.errors import ConfigError
from dtrain.metrics.meter import Meter, Tally
from dtrain.metrics.whole import WholeSet
from dtrain.parts.parts import Parts
from dtrain.training.callbacks import Callbacks
from dtrain.training.pace import next_stride
from dtrain.training.update import as_step

STATISTICS_STEPS = 200


class Abandoned(Exception):
    """A rank was asked to stop before the validation was through."""


def validate(parts: Parts, hooks: Callbacks, stopping: Callable[[], object] = bool) -> dict[str, float]:
    """The metrics over all ranks. With several sets, each name begins with its set's: "noisy/top1"."""
    scores: dict[str, float] = {}
    hooks.phase = "valid"
    try:
        with parts.evaluating():
            hooks.call("pre_epoch")
            for label, split in parts.data.valid_sets.items():
                scores |= {f"{label}/{k}".lstrip("/"): v for k, v in _score(parts, split, hooks, stopping).items()}
            hooks.metrics = dict(scores)
            hooks.call("post_epoch")
    finally:
        hooks.phase = "train"
    return scores


def _score(parts: Parts, split: Split, hooks: Callbacks, stopping: Callable[[], object]) -> dict[str, float]:
    cluster, meter, whole = (
        parts.cluster,
        Meter(parts.sum_metrics, parts.graphed),
        WholeSet(parts.whole_metrics, parts.cluster),
    )
    stride, due, since = 1, 1, perf_counter()
    with closing(split.read()) as batches:
        for number, batch in enumerate(batches, 1):
            hooks.call("pre_step")
            for inputs, samples in batch.passes:
                with parts.autocast():
                    result = parts.estimator.valid_step(inputs)
                if result is not None:
                    step = as_step(result)
                    meter.add(step, samples if step.count is None else step.count)
                    whole.add(number, step.output, step.target)
            meter.steps += 1
            hooks.call("post_step")
            if number == due and not batch.last:  # a scheduler's grace period may be shorter than a validation
                stops, strides = zip(
                    *cluster.exchange((bool(stopping()), next_stride(stride, perf_counter() - since))), strict=True
                )
                if any(stops):
                    raise Abandoned
                stride, due, since = strides[0], number + strides[0], perf_counter()
    total = Tally()
    for tally, _ in cluster.exchange(meter.drain()):
        total.add(tally)
    scores = total.values(parts.sum_metrics) | whole.values()
    if missing := [name for name in parts.config.ctx.metrics if name in parts.sum_metrics and name not in scores]:
        raise ConfigError(
            f"metrics = {missing[0]}: it needs a step that returns dt.Step(loss, output=..., target=...)."
        )
    return scores


def measure_statistics(parts: Parts) -> None:
    """Measure BatchNorm's statistics anew for SWA's weights, which no training batch has passed through."""
    norms = [
        layer for layer in parts.model.modules() if getattr(layer, "track_running_stats", False) and layer.training
    ]
    if not (parts.average and parts.average.decay is None and parts.average.count and norms):
        return
    momenta = {layer: layer.momentum for layer in norms}
    with parts.evaluating(), closing(parts.data.train.read()) as batches:
        try:
            for layer in norms:
                layer.train().reset_running_stats()  # type: ignore[operator]
                layer.momentum = None
            for batch in islice(batches, STATISTICS_STEPS):
                for inputs, _ in batch.passes:
                    with parts.autocast():
                        parts.estimator.valid_step(inputs)
            parts.average.keep_statistics()
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum
