"""The built-in metrics. Each is a function of sums, so batches and ranks combine by adding.

To add one, write the function that gives a batch's sums, and enter it in the table in `by_name`. Put its name in
utils/directions.py, and in the help of the setting `metrics`.
"""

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
Predict = Callable[[Tensor], Tensor]  # from an output to the predicted labels

_MAX_EXPONENT = 700  # math.exp overflows soon after


def ratio(sums: Sums) -> float:
    """The mean from a total and a count, or NaN for a count of 0."""
    return float(sums[0]) / float(sums[1]) if sums[1] else math.nan


class Additive(NamedTuple):
    """A metric whose `sums(output, target)` add up over samples. `value` turns their total into the score."""

    sums: Callable[[Tensor, Tensor], Tensor]
    value: Callable[[Sums], float] = ratio


def by_name(name: str, pred: Predict, ignore: int) -> Additive:
    """The built-in metric of a name. Raises ConfigError if there is none.

    `pred` gives the labels for an output, whose classes are along dimension 1. Targets of `ignore` do not count.
    """

    def over_classes(sums: Callable[..., Tensor], *arguments: Any) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda output, target: sums(*arguments, ignore, _move_classes_to_dim_1(output, target), target)

    table = {
        "top1": Additive(over_classes(_top_k_sums, 1, pred)),
        "accuracy": Additive(over_classes(_top_k_sums, 1, pred)),
        "cross_entropy": Additive(over_classes(_cross_entropy_sums)),
        "perplexity": Additive(over_classes(_cross_entropy_sums), _perplexity),
        "f1": Additive(over_classes(_overlap_sums, pred), _f1),
        "iou": Additive(over_classes(_overlap_sums, pred), _iou),
        "mae": Additive(partial(_error_sums, 1)),
        "mse": Additive(partial(_error_sums, 2)),
        "rmse": Additive(partial(_error_sums, 2), _root_of_ratio),
    }
    if name.lower() in table:
        return table[name.lower()]
    if top_k := re.fullmatch(r"top([1-9]\d{0,5})", name.lower()):
        return Additive(over_classes(_top_k_sums, int(top_k[1]), pred))
    known = [*table, CONFUSION]
    raise ConfigError(f"{name} is not a metric; choose from topK, {', '.join(known)}.{did_you_mean(name, known)}")


def _move_classes_to_dim_1(output: Tensor, target: Tensor) -> Tensor:
    """Move the classes to dimension 1 if the target's shape shows them last, as in [batch, time, vocab]."""
    classes_are_last = output.ndim > 2 and target.shape == output.shape[:-1] and target.shape[1:] != output.shape[2:]
    return output.movedim(-1, 1) if classes_are_last else output


def hard_labels(output: Tensor, target: Tensor, count: int) -> Tensor:
    """The target as `count` integer labels, also if it has the soft labels that mixup makes."""
    labels = target.argmax(1) if target.shape == output.shape and target.numel() != count else target
    if labels.numel() != count:
        shapes = f"An output of shape {list(output.shape)} cannot be scored against {list(target.shape)}"
        raise ConfigError(f"{shapes}. Classes lie along dimension 1.")
    return (labels.round() if labels.is_floating_point() else labels).long()


def _top_k_sums(k: int, pred: Predict, ignore: int, output: Tensor, target: Tensor) -> Tensor:
    """The number of labels that are among the k highest scores, and the number of labels."""
    if k == 1:
        predictions = pred(output)
        labels = hard_labels(output, target, predictions.numel())
        counted = labels != ignore
        hits = predictions.reshape(labels.shape) == labels
    else:  # Counting the classes that score lower is much quicker than sorting them.
        labels = hard_labels(output, target, output.numel() // output.shape[1])
        counted = labels != ignore
        label_scores = output.gather(1, (labels * counted).unsqueeze(1))
        hits = (output < label_scores).sum(1) >= output.shape[1] - k
    return torch.stack([(hits & counted).sum(), counted.sum()])


def _cross_entropy_sums(ignore: int, output: Tensor, target: Tensor) -> Tensor:
    """The summed cross-entropy, and the number of targets."""
    if output.ndim < 2 or output.shape[1] < 2:
        raise ConfigError("The metric cross_entropy needs a score for each class, and the model gives one.")
    soft = target.is_floating_point()
    wide = output.to(torch.promote_types(output.dtype, torch.float32))
    losses = F.cross_entropy(
        wide, target if soft else target.long(), ignore_index=-100 if soft else ignore, reduction="none"
    )
    count = losses.new_full((), losses.numel()) if soft else (target != ignore).sum()
    return torch.stack([losses.sum(), count])


def _perplexity(sums: Sums) -> float:
    return math.exp(min(ratio(sums), _MAX_EXPONENT))


def _overlap_sums(pred: Predict, ignore: int, output: Tensor, target: Tensor) -> Tensor:
    """Three rows with a count for each class: its true positives, its predictions and its labels."""
    predictions = pred(output).long()
    labels = hard_labels(output, target, predictions.numel())
    if predictions.ndim > 1 and predictions.shape == output.shape:  # a yes or a no for each class
        counted = labels != ignore
        predictions = ((predictions == 1) & counted).transpose(0, 1).flatten(1)
        labels = ((labels == 1) & counted).transpose(0, 1).flatten(1)
        return torch.stack([(predictions & labels).sum(1), predictions.sum(1), labels.sum(1)])
    predictions = predictions.flatten()
    labels = labels.flatten()
    counted = labels != ignore
    counts = labels.new_zeros(3, max(2, output.shape[1] if output.ndim > 1 else 0))
    counts[0].scatter_add_(0, predictions, (counted & (predictions == labels)).long())
    counts[1].scatter_add_(0, predictions, counted.long())
    counts[2].scatter_add_(0, labels * counted, counted.long())
    return counts


def _f1(sums: Sums) -> float:
    true_positives, predicted, actual = sums
    return _macro_average(2 * true_positives, predicted + actual)


def _iou(sums: Sums) -> float:
    true_positives, predicted, actual = sums
    return _macro_average(true_positives, predicted + actual - true_positives)


def _macro_average(numerators: Any, denominators: Any) -> float:
    """The unweighted mean of a ratio over the classes that occur, as truth or as prediction."""
    occurs = denominators > 0
    return float(np.mean(numerators[occurs] / denominators[occurs])) if denominators.any() else math.nan


def _root_of_ratio(sums: Sums) -> float:
    return math.sqrt(ratio(sums))


def _error_sums(power: int, output: Tensor, target: Tensor) -> Tensor:
    """The sum of the absolute errors, each raised to `power`, and their number."""
    if output.numel() != target.numel():
        raise ConfigError(f"An output of shape {list(output.shape)} cannot be scored against {list(target.shape)}.")
    errors = output.to(torch.promote_types(output.dtype, torch.float32)) - target.reshape(output.shape)
    return torch.stack([errors.abs().pow(power).sum(), errors.new_full((), errors.numel())])
