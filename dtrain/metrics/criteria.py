"""Prepares targets for torch's losses, which broadcast or go to zero in silence when a shape is off."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dtrain.errors import ConfigError

CLASS_LOSSES = nn.CrossEntropyLoss | nn.NLLLoss
BINARY_LOSSES = nn.BCELoss | nn.BCEWithLogitsLoss
ELEMENTWISE_LOSSES = nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss | BINARY_LOSSES

_MODULE_OF_FUNCTION = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}
_OTHER_LOSS_HINT = "Give another loss, such as F.mse_loss for amounts or nn.BCEWithLogitsLoss() for yes-or-no answers."


def as_module(criterion: Any) -> Any:
    """Replace one of torch's loss functions by the module that does the same, so that one check knows both.

    Any other loss is returned as it is. Raises ConfigError for something that is no loss.
    """
    if isinstance(criterion, type) or not (criterion is None or callable(criterion)):
        raise ConfigError(f"The loss is {criterion!r:.80}. Give a function or a module, as in nn.MSELoss().")
    return next(
        (module_class() for function, module_class in _MODULE_OF_FUNCTION.items() if criterion is function), criterion
    )


def conform_target(criterion: Any, output: Any, target: Any, first: bool) -> Any:
    """Give the target the shape and type that the loss expects. Its values are checked only in the `first` call."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return target
    if first and isinstance(criterion, CLASS_LOSSES | ELEMENTWISE_LOSSES) and criterion.reduction != "mean":
        raise ConfigError(f'The loss has reduction="{criterion.reduction}", and dtrain needs the mean.')
    if isinstance(criterion, CLASS_LOSSES):
        return _class_targets(output, target, first)
    if not isinstance(criterion, ELEMENTWISE_LOSSES):
        return target
    if target.shape != output.shape:
        if target.squeeze().shape != output.squeeze().shape:
            raise ConfigError(
                f"The model's output has the shape {list(output.shape)}, and its target {list(target.shape)}."
            )
        target = target.reshape(output.shape)
    return target if target.is_floating_point() else target.to(torch.promote_types(output.dtype, torch.float32))


def _class_targets(output: Tensor, target: Tensor, first: bool) -> Tensor:
    """The target as a cross-entropy takes it: int64 labels, or a probability for each class."""
    if output.ndim < 2 or output.shape[1] < 2:
        raise ConfigError(f"Cross-entropy needs a score for each class, and the model gives one. {_OTHER_LOSS_HINT}")
    if target.ndim == output.ndim and target.shape[1] == 1:
        target = target.squeeze(1)
    if target.dtype == torch.int64 and target.ndim < output.ndim:
        return target
    if target.shape == output.shape:  # the probability of each class
        if first and not (target.min() >= 0 and ((target.sum(1) - 1).abs() < 0.01).all()):
            raise ConfigError(
                f"The targets are neither labels nor probabilities, as cross-entropy needs. {_OTHER_LOSS_HINT}"
            )
        return target if target.is_floating_point() else target.to(output.dtype)
    if first and (target != target.long()).any():
        raise ConfigError(
            f"The targets are not whole numbers, so they are no labels for cross-entropy. {_OTHER_LOSS_HINT}"
        )
    return target.long()


class Labels(NamedTuple):
    """The labels of a pass, standing in for the count that its cross-entropy is a mean over.

    They are counted and checked later, by `read_counts`, so that a step need not wait for the device.
    """

    target: Tensor  # or with a `total`, only the least and the greatest label
    ignored: int
    classes: int
    total: Tensor | None = None

    def counted(self) -> Tensor:
        """The count, as a tensor on the device."""
        return (self.target != self.ignored).sum() if self.total is None else self.total


def prepare_labels(criterion: Any, output: Any, target: Any) -> tuple[Any, Labels | None]:
    """The target to give to the loss, and for a cross-entropy what that is a mean over.

    A label out of range would make a GPU useless to the process, and looking for one would wait for the GPU. So there,
    and in compiled code, it is brought into range, and `read_counts` finds it at the next sync point, before any save.
    """
    are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    if not (are_tensors and isinstance(criterion, CLASS_LOSSES) and target.dtype == torch.int64):
        return target, None
    ignored = criterion.ignore_index
    classes = output.shape[1]
    raises_plainly = target.is_cpu and not torch.compiler.is_compiling()
    safe_target = target if raises_plainly else _in_range(target, ignored, classes)
    if criterion.weight is None and target.ndim == 1:
        return safe_target, Labels(target, ignored, classes)
    counted = target != ignored
    labels = target * counted
    total = counted if criterion.weight is None else criterion.weight[labels.clamp(0, classes - 1)] * counted
    extremes = torch.stack(labels.aminmax()) if labels.numel() else labels
    return safe_target, Labels(extremes, ignored, classes, total.sum())


def _in_range(target: Tensor, ignored: int, classes: int) -> Tensor:
    """Clamp the labels to valid classes, and keep the ignored label."""
    if ignored < 0:  # the usual case, in one kernel less
        return F.threshold(target, -1, ignored).clamp_max_(classes - 1)
    return torch.where(target == ignored, target, target.clamp(0, classes - 1))


def read_counts(passes: Sequence[Labels]) -> list[float | Tensor]:
    """The count of each pass, with one read from the device. Raises ConfigError for a label out of range."""
    sizes = [part.target.numel() for part in passes]
    labels = torch.cat([part.target for part in passes]).cpu().numpy()
    counted = labels != np.repeat([part.ignored for part in passes], sizes)
    classes = np.repeat([part.classes for part in passes], sizes)
    invalid = np.flatnonzero(counted & ((labels < 0) | (labels >= classes)))
    if invalid.size:
        raise out_of_range_error(f"Target {labels[invalid[0]]} is out of bounds.", classes[invalid[0]])
    running_count = np.append(0, counted.cumsum())
    boundaries = np.cumsum([0, *sizes])
    counts = np.diff(running_count[boundaries]).tolist()
    return [count if part.total is None else part.total for part, count in zip(passes, counts, strict=True)]


def out_of_range_error(cause: object, classes: int) -> ConfigError:
    return ConfigError(f"{cause} With {classes} outputs, labels go from 0 to {classes - 1}.")


def probabilities(criterion: Any, scores: Tensor) -> Tensor:
    """Turn a row of scores for each sample into each class's probability.

    A single score is that of the second of two classes.
    """
    logits = scores.logit() if isinstance(criterion, nn.BCELoss) else scores
    return torch.cat([-logits, logits], 1).sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
