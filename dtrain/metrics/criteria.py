"""Fitting targets to torch's own losses, which broadcast or go to zero in silence when a shape is off."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtrain.errors import ConfigError

BY_CLASS = nn.CrossEntropyLoss | nn.NLLLoss
BINARY = nn.BCELoss | nn.BCEWithLogitsLoss
BY_ELEMENT = nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss | BINARY

_MODULES = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}
_OTHER_LOSS = "Give another loss, such as F.mse_loss for amounts or nn.BCEWithLogitsLoss() for yes-or-no answers."


def recognised(criterion: Any) -> Any:
    """torch's functions as the modules that do the same, so that one check knows both."""
    if isinstance(criterion, type) or not (criterion is None or callable(criterion)):
        raise ConfigError(f"The loss is {criterion!r:.80}. Give a function or a module, as in nn.MSELoss().")
    return next((kind() for function, kind in _MODULES.items() if criterion is function), criterion)


def fitted(criterion: Any, output: Any, target: Any, first: bool) -> Any:
    """The target in the shape and type that the loss expects. Values are looked at only if this is the `first`."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return target
    if first and isinstance(criterion, BY_CLASS | BY_ELEMENT) and criterion.reduction != "mean":
        raise ConfigError(f'The loss has reduction="{criterion.reduction}", and dtrain needs the mean.')
    if isinstance(criterion, BY_CLASS):
        return _labels(output, target, first)
    if not isinstance(criterion, BY_ELEMENT):
        return target
    if target.shape != output.shape:
        if target.squeeze().shape != output.squeeze().shape:
            raise ConfigError(
                f"The model's output has the shape {list(output.shape)}, and its target {list(target.shape)}."
            )
        target = target.reshape(output.shape)
    return target if target.is_floating_point() else target.to(torch.promote_types(output.dtype, torch.float32))


def _labels(output: Tensor, target: Tensor, first: bool) -> Tensor:
    if output.ndim < 2 or output.shape[1] < 2:
        raise ConfigError(f"Cross-entropy needs a score for each class, and the model gives one. {_OTHER_LOSS}")
    if target.ndim == output.ndim and target.shape[1] == 1:
        target = target.squeeze(1)
    if target.dtype == torch.int64 and target.ndim < output.ndim:
        return target
    if target.shape == output.shape:  # the probability of each class
        if first and not (target.min() >= 0 and ((target.sum(1) - 1).abs() < 0.01).all()):
            raise ConfigError(
                f"The targets are neither labels nor probabilities, as cross-entropy needs. {_OTHER_LOSS}"
            )
        return target if target.is_floating_point() else target.to(output.dtype)
    if first and (target != target.long()).any():
        raise ConfigError(f"The targets are not whole numbers, so they are no labels for cross-entropy. {_OTHER_LOSS}")
    return target.long()


class Labels(NamedTuple):
    """Stands for what a cross-entropy is a mean over, so that a step need neither count its labels nor check them."""

    target: Tensor  # or with a `total`, only the least and the greatest label
    ignored: int
    classes: int
    total: Tensor | None = None

    def counted(self) -> Tensor:
        return (self.target != self.ignored).sum() if self.total is None else self.total


def labelled(criterion: Any, output: Any, target: Any) -> tuple[Any, Labels | None]:
    """The target to give to the loss, and for a cross-entropy what that is a mean over.

    A label out of range would make a GPU useless to the process, and looking for one would wait for the GPU. So there
    it is brought into range, and `read` finds it at the next sync point, before anything is saved.
    """
    tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    if not (tensors and isinstance(criterion, BY_CLASS) and target.dtype == torch.int64):
        return target, None
    ignored, classes = criterion.ignore_index, output.shape[1]
    safe = target if target.is_cpu else _in_range(target, ignored, classes)
    if criterion.weight is None and target.ndim == 1:
        return safe, Labels(target, ignored, classes)
    counted = target != ignored
    labels = target * counted
    total = counted if criterion.weight is None else criterion.weight[labels.clamp(0, classes - 1)] * counted
    return safe, Labels(torch.stack(labels.aminmax()) if labels.numel() else labels, ignored, classes, total.sum())


def _in_range(target: Tensor, ignored: int, classes: int) -> Tensor:
    if ignored < 0:  # the usual case, in one kernel less
        return F.threshold(target, -1, ignored).clamp_max_(classes - 1)
    return torch.where(target == ignored, target, target.clamp(0, classes - 1))


def read(passes: Sequence[Labels]) -> list[float | Tensor]:
    """The count of each, with the labels read from the device at once. Raises ConfigError for one out of range."""
    sizes = [own.target.numel() for own in passes]
    labels = torch.cat([own.target for own in passes]).cpu().numpy()
    counted = labels != np.repeat([own.ignored for own in passes], sizes)
    classes = np.repeat([own.classes for own in passes], sizes)
    for place in np.flatnonzero(counted & ((labels < 0) | (labels >= classes)))[:1]:
        raise out_of_range(f"Target {labels[place]} is out of bounds.", classes[place])
    counts = np.diff(np.append(0, counted.cumsum())[np.cumsum([0, *sizes])]).tolist()
    return [count if own.total is None else own.total for own, count in zip(passes, counts, strict=True)]


def out_of_range(cause: object, classes: int) -> ConfigError:
    return ConfigError(f"{cause} With {classes} outputs, labels go from 0 to {classes - 1}.")


def probabilities(criterion: Any, scores: Tensor) -> Tensor:
    """Of each class, from a row of scores for each sample. A single score is that of the second of two classes."""
    logits = scores.logit() if isinstance(criterion, nn.BCELoss) else scores
    return torch.cat([-logits, logits], 1).sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
