"""A model's output and each sample's loss for a batch, whatever the batch's form, and for a whole split."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain.data.splits.base import Split
from dtrain.errors import ConfigError
from dtrain.estimator import ClassEstimator, Estimator, as_step, known_loss
from dtrain.metrics import criteria
from dtrain.metrics.joining import join
from dtrain.metrics.whole import on_host
from dtrain.utils import nests


class Predictions(NamedTuple):
    """What `Trainer.predict` returns with `loss=True`. Each field has a row for each sample, in the input's order."""

    output: Any
    target: Any
    loss: Any


def _is_single(batch: Any) -> bool:
    return isinstance(batch, Tensor) or (isinstance(batch, tuple | list) and len(batch) == 1)


def _has_own_unpack(estimator: Estimator) -> bool:
    return type(estimator).unpack is not Estimator.unpack


def packs_targets(estimator: Estimator, split: str) -> bool:
    """Whether the estimator's own `unpack` takes both the input and the target out of a split's single tensors.

    A test split may do without targets, which its shape shows unless it is padded.
    """
    train, test = estimator.data.train, estimator.data.test
    if not _has_own_unpack(estimator) or not train or not _is_single(whole := train.peek()):
        return False
    if split != "test" or not test or test.pipeline.collate:
        return True
    return [t.shape[1:] for t in nests.tensors(test.peek())] == [t.shape[1:] for t in nests.tensors(whole)]


def unpacked(estimator: Estimator, batch: Any, packed: bool) -> tuple[Any, Any]:
    """The input and the target, which a test split often lacks. A single tensor is the input, unless it is `packed`."""
    if _is_single(batch) and not packed:
        return batch if isinstance(batch, Tensor) else batch[0], None
    try:
        return estimator.unpack(copy(batch))  # it may pop a dict's entries
    except KeyError as error:
        if not isinstance(batch, Mapping):
            raise
        return _unlabelled(estimator, batch, error), None
    except ConfigError:
        raise ConfigError(
            f"A batch is not an (input, target) pair. Give {type(estimator).__name__} an unpack method that"
            " returns what its forward takes, and the target."
        ) from None


def _unlabelled(estimator: Estimator, batch: Mapping[Any, Any], lacking: KeyError) -> Any:
    """The input of a dict that lacks a key, provided that the key is the target's."""
    with suppress(LookupError, AttributeError, TypeError):
        inputs, target = estimator.unpack({**batch, lacking.args[0]: None})
        if target is None:
            return inputs
    raise ConfigError(
        f"The samples have no {lacking}, which {type(estimator).__name__}.unpack reads. Add it, or if it is a target,"
        " have unpack return None for the target where it is missing."
    ) from lacking


class Answerer:
    """Knows how to call an estimator's model. Use it in eval mode. With `packed`, a single tensor has a target."""

    def __init__(self, estimator: Estimator, autocast: Callable[[], Any], packed: bool) -> None:
        self._packed = packed
        self._estimator, self._autocast, kind = estimator, autocast, type(estimator)
        self._unpacks, self._forwards = _has_own_unpack(estimator), kind.forward is not Estimator.forward
        # Whether the loss is the criterion's, so that each sample's takes no pass of its own.
        self.plain = kind.step in (Estimator.step, ClassEstimator.step) and kind.valid_step is Estimator.valid_step
        self._training_keys: set[Any] | None = None

    def __call__(self, batch: Any, samples: int, with_loss: bool = False) -> Predictions:
        """The loss is None unless it is asked for and the batch has targets."""
        with self._autocast():
            if isinstance(batch, Mapping) and not self._unpacks:
                whole = self._has_targets(batch)
                output, target = self._of_mapping(batch, whole)
            else:
                inputs, target = unpacked(self._estimator, batch, self._packed)
                output, whole = self._estimator.forward(inputs), target is not None
            losses = self._losses(batch, samples, output, target) if with_loss and whole else None
        return Predictions(output, target, losses)

    def _has_targets(self, batch: Mapping[Any, Any]) -> bool:
        """It has if it has all that a training batch has."""
        if self._training_keys is None:
            first = self._estimator.data.train and self._estimator.data.train.peek()
            self._training_keys = set(first) if isinstance(first, Mapping) else set()
        return bool(self._training_keys) and self._training_keys <= batch.keys()

    def _of_mapping(self, batch: Mapping[Any, Any], whole: bool) -> tuple[Any, Any]:
        """What the step reports, or else what the model gives for the entries as keywords."""
        if whole and (step := as_step(self._estimator.valid_step(batch), scoring=True)) and step.output is not None:
            return step.output, step.target
        try:
            output = self._estimator.forward(batch) if self._forwards else self._estimator.model(**batch)
        except TypeError as error:
            raise ConfigError(
                f"The model does not take a batch's entries as keywords: {error}. Give"
                f" {type(self._estimator).__name__} a forward method that takes the batch."
            ) from error
        return getattr(output, "logits", output), None

    def _losses(self, batch: Any, samples: int, output: Any, target: Any) -> Tensor:
        if self.plain:
            return self.by_criterion(output, target, samples)
        steps = (as_step(self._estimator.valid_step(one), scoring=True) for one in _one_by_one(batch, samples))
        none = torch.tensor(math.nan, device=self._estimator.device)
        return torch.stack([none if step is None or step.loss is None else step.loss.reshape(()) for step in steps])

    def by_criterion(self, output: Any, target: Any, samples: int) -> Tensor:
        """Each sample's loss. It is NaN for a label that is no class, such as a test set's -1."""
        estimator = self._estimator
        known = known_loss(estimator)
        target = criteria.fitted(known, output, target, first=False)
        if isinstance(known, criteria.BY_CLASS) and not target.is_floating_point():
            target = target.masked_fill((target < 0) | (target >= output.shape[1]), known.ignore_index)
        with self._autocast():
            return torch.stack(
                [estimator.criterion(*one).reshape(()) for one in _one_by_one((output, target), samples)]
            )


def _one_by_one(nest: Any, samples: int) -> Sequence[Any]:
    if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (samples,) for leaf in nests.leaves(nest)):
        raise ConfigError("A loss for each sample needs batches and outputs of tensors with a row for each sample.")
    return nests.split(nest, [1] * samples)


def passes(split: Split) -> Generator[tuple[Any, int], None, None]:
    with closing(split.read()) as batches:
        yield from (one for batch in batches for one in batch.passes)


def predict_tensors(answer: Answerer, split: Split, with_loss: bool) -> Any:
    """The outputs on the CPU, or `with_loss` the Predictions."""

    def answered(batch: Any, samples: int) -> tuple[Any, int]:
        found = answer(batch, samples, with_loss)
        if with_loss and found.loss is None:
            raise ConfigError("The samples have no targets, so they have no loss. Give them as (inputs, targets).")
        return nests.map_tensors(on_host, found if with_loss else found.output), samples

    parts = [answered(*one) for one in passes(split)]
    if not (count := len(parts)):
        raise ConfigError("The input holds no samples to predict from.")
    if count > 1 and len({samples for _, samples in parts}) == 1:  # only another size shows where the samples lie
        split.batch_size = 3 if parts[0][1] == 2 else 2
        with suppress(Exception), closing(passes(split)) as small:  # the model may take batches of one size only
            parts.append(answered(*next(small)))
    outputs, sizes = zip(*parts, strict=True)
    return join(outputs, sizes, count)
