"""The metrics that have names. Each is a function of sums, so batches and ranks combine by adding."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dtrain.errors import ConfigError, did_you_mean
from dtrain.metrics.confusion import CONFUSION

Sums = NDArray[np.float64]
Predict = Callable[[Tensor], Tensor]

_HIGHER = re.compile(r"top\d+|acc|accuracy|f1|m?iou|dice|auc|auroc|map|precision|recall|r2|psnr|ssim|bleu")
_LOWER = re.compile(r"loss|error|cross_entropy|entropy|perplexity|mae|mse|rmse")


def direction(name: str) -> str | None:
    """ "max" or "min", if the last word of a metric's name tells."""
    word = re.split(r"[/_]", name.lower())[-1]
    return "max" if _HIGHER.fullmatch(word) else "min" if _LOWER.fullmatch(word) else None


def ratio(sums: Sums) -> float:
    return float(sums[0]) / float(sums[1]) if sums[1] else math.nan


class Additive(NamedTuple):
    """`sums(output, target)` adds up over samples, and `value` turns the total into the score."""

    sums: Callable[[Tensor, Tensor], Tensor]
    value: Callable[[Sums], float] = ratio


def by_name(name: str, pred: Predict, ignore: int) -> Additive:
    """`pred` gives the labels for an output, whose classes are along dimension 1. Targets of `ignore` do not count."""

    def by_class(sums: Callable[..., Tensor], *first: Any) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda output, target: sums(*first, ignore, _classes_second(output, target), target)

    table = {
        "top1": Additive(by_class(_top, 1, pred)),
        "accuracy": Additive(by_class(_top, 1, pred)),
        "cross_entropy": Additive(by_class(_cross_entropy)),
        "perplexity": Additive(by_class(_cross_entropy), lambda sums: math.exp(min(ratio(sums), 700))),
        "f1": Additive(by_class(_overlap, pred), lambda s: _over_classes(2 * s[0], s[1] + s[2])),
        "iou": Additive(by_class(_overlap, pred), lambda s: _over_classes(s[0], s[1] + s[2] - s[0])),
        "mae": Additive(partial(_error, 1)),
        "mse": Additive(partial(_error, 2)),
        "rmse": Additive(partial(_error, 2), lambda sums: math.sqrt(ratio(sums))),
    }
    if name.lower() in table:
        return table[name.lower()]
    if top := re.fullmatch(r"top([1-9]\d{0,5})", name.lower()):
        return Additive(by_class(_top, int(top[1]), pred))
    known = [*table, CONFUSION]
    raise ConfigError(f"{name} is not a metric; choose from topK, {', '.join(known)}.{did_you_mean(name, known)}")


def _classes_second(output: Tensor, target: Tensor) -> Tensor:
    """A sequence model has them last, as in [batch, time, vocab], which the target's shape shows."""
    last = output.ndim > 2 and target.shape == output.shape[:-1] and target.shape[1:] != output.shape[2:]
    return output.movedim(-1, 1) if last else output


def whole_labels(output: Tensor, target: Tensor, count: int) -> Tensor:
    """So many whole labels, also from the soft ones that mixup makes."""
    labels = target.argmax(1) if target.shape == output.shape and target.numel() != count else target
    if labels.numel() != count:
        shapes = f"An output of shape {list(output.shape)} cannot be scored against {list(target.shape)}"
        raise ConfigError(f"{shapes}. Classes lie along dimension 1.")
    return (labels.round() if labels.is_floating_point() else labels).long()


def _top(k: int, pred: Predict, ignore: int, output: Tensor, target: Tensor) -> Tensor:
    if k == 1:
        guesses = pred(output)
        labels = whole_labels(output, target, guesses.numel())
        counted, hits = labels != ignore, guesses.reshape(labels.shape) == labels
    else:  # Counting the classes that score lower is much quicker than sorting them.
        labels = whole_labels(output, target, output.numel() // output.shape[1])
        counted = labels != ignore
        hits = (output < output.gather(1, (labels * counted).unsqueeze(1))).sum(1) >= output.shape[1] - k
    return torch.stack([(hits & counted).sum(), counted.sum()])


def _cross_entropy(ignore: int, output: Tensor, target: Tensor) -> Tensor:
    if output.ndim < 2 or output.shape[1] < 2:
        raise ConfigError("The metric cross_entropy needs a score for each class, and the model gives one.")
    soft = target.is_floating_point()
    wide = output.to(torch.promote_types(output.dtype, torch.float32))
    each = F.cross_entropy(
        wide, target if soft else target.long(), ignore_index=-100 if soft else ignore, reduction="none"
    )
    return torch.stack([each.sum(), each.new_full((), each.numel()) if soft else (target != ignore).sum()])


def _overlap(pred: Predict, ignore: int, output: Tensor, target: Tensor) -> Tensor:
    """By class: how often it was rightly predicted, predicted, and true."""
    guesses = pred(output).long()
    labels = whole_labels(output, target, guesses.numel())
    if guesses.ndim > 1 and guesses.shape == output.shape:  # a yes or a no for each class
        guesses, labels = (((t == 1) & (labels != ignore)).transpose(0, 1).flatten(1) for t in (guesses, labels))
        return torch.stack([(guesses & labels).sum(1), guesses.sum(1), labels.sum(1)])
    guesses, labels = guesses.flatten(), labels.flatten()
    counted = labels != ignore
    counts = labels.new_zeros(3, max(2, output.shape[1] if output.ndim > 1 else 0))
    counts[0].scatter_add_(0, guesses, (counted & (guesses == labels)).long())
    counts[1].scatter_add_(0, guesses, counted.long())
    counts[2].scatter_add_(0, labels * counted, counted.long())
    return counts


def _over_classes(part: Any, whole: Any) -> float:
    """The plain mean over the classes that occur, as truth or as prediction."""
    return float(np.mean(part[whole > 0] / whole[whole > 0])) if whole.any() else math.nan


def _error(power: int, output: Tensor, target: Tensor) -> Tensor:
    if output.numel() != target.numel():
        raise ConfigError(f"An output of shape {list(output.shape)} cannot be scored against {list(target.shape)}.")
    errors = output.to(torch.promote_types(output.dtype, torch.float32)) - target.reshape(output.shape)
    return torch.stack([errors.abs().pow(power).sum(), errors.new_full((), errors.numel())])
