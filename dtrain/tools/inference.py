"""A model's output and each sample's loss for a batch, whatever the batch's form, and for a whole split."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain.data.splits.base import Split
from dtrain.errors import ConfigError, join_names
from dtrain.estimator import ClassEstimator, Estimator, as_step, has_own_predict_step, known_loss
from dtrain.metrics import criteria
from dtrain.metrics.joining import join_outputs
from dtrain.metrics.whole_set import copy_to_host
from dtrain.run.data_outline import model_split_name
from dtrain.utils import nests


class Predictions(NamedTuple):
    """What `Trainer.predict` returns with `loss=True`. Each field has a row for each sample, in the input's order."""

    output: Any
    target: Any
    loss: Any


def _is_single_tensor(batch: Any) -> bool:
    """Whether the batch is one tensor, or a tuple or list with one item."""
    return isinstance(batch, Tensor) or (isinstance(batch, tuple | list) and len(batch) == 1)


def _overrides_unpack(estimator: Estimator) -> bool:
    return type(estimator).unpack is not Estimator.unpack


def _sample_shapes(batch: Any) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in nests.tensors(batch)]


def packs_targets(estimator: Estimator, split: str) -> bool:
    """Whether the estimator's `unpack` takes both the input and the target out of a split's single tensors.

    A test split may do without targets, which its shape shows unless it is padded.
    """
    train = estimator.data.train
    test = estimator.data.test
    if not _overrides_unpack(estimator) or not train:
        return False
    train_batch = train.peek()
    if not _is_single_tensor(train_batch):
        return False
    if split != "test" or not test or test.pipeline.collate:
        return True
    return _sample_shapes(test.peek()) == _sample_shapes(train_batch)


def unpack_batch(estimator: Estimator, batch: Any, packed: bool) -> tuple[Any, Any]:
    """A batch's input and its target, which is None if it has none, as is common in a test split.

    A single tensor is the input, unless it is `packed` with its target.
    """
    if _is_single_tensor(batch) and not packed:
        inputs = batch if isinstance(batch, Tensor) else batch[0]
        return inputs, None
    try:
        return estimator.unpack(copy(batch))  # it may pop a dict's entries
    except KeyError as error:
        if not isinstance(batch, Mapping):
            raise
        return _input_without_target(estimator, batch, error), None
    except ConfigError:
        raise ConfigError(
            f"A batch is not an (input, target) pair. Give {type(estimator).__name__} an unpack method that"
            " returns what its forward takes, and the target."
        ) from None


def _input_without_target(estimator: Estimator, batch: Mapping[Any, Any], missing: KeyError) -> Any:
    """The input of a dict that lacks a key, provided that the key is the target's."""
    with suppress(LookupError, AttributeError, TypeError):
        inputs, target = estimator.unpack({**batch, missing.args[0]: None})
        if target is None:
            return inputs
    raise ConfigError(
        f"The samples have no {missing}, which {type(estimator).__name__}.unpack reads. Add it, or if it is a target,"
        " have unpack return None for the target where it is missing."
    ) from missing


class Predictor:
    """Calls an estimator's model on a batch of any form. Use it in eval mode.

    With `packed`, a batch that is a single tensor holds its target too.
    """

    def __init__(self, estimator: Estimator, autocast: Callable[[], Any], packed: bool) -> None:
        self._estimator = estimator
        self._autocast = autocast
        self._packed = packed
        cls = type(estimator)
        self._overrides_unpack = _overrides_unpack(estimator)
        self._overrides_forward = cls.forward is not Estimator.forward
        # With the default steps the loss is the criterion's, so each sample's takes no pass of its own.
        self.has_default_steps = (
            cls.step in (Estimator.step, ClassEstimator.step) and cls.valid_step is Estimator.valid_step
        )
        self._has_predict_step = has_own_predict_step(estimator)
        self._training_keys: set[Any] | None = None

    def __call__(self, batch: Any, samples: int, with_loss: bool = False) -> Predictions:
        """Predict for a batch of so many samples. The loss is None unless it is asked for and the batch has targets."""
        try:
            return self._predict(batch, samples, with_loss)
        except Exception as error:
            if note := _difference_from_data(self._estimator, batch):
                error.add_note(note)
            raise

    def _predict(self, batch: Any, samples: int, with_loss: bool) -> Predictions:
        with self._autocast():
            if self._has_predict_step:
                if with_loss:
                    raise ConfigError("predict_step gives only outputs, so predict cannot give each sample's loss.")
                return Predictions(self._estimator.predict_step(batch), None, None)
            if isinstance(batch, Mapping) and not self._overrides_unpack:
                has_targets = self._has_training_keys(batch)
                output, target = self._predict_mapping(batch, has_targets)
            else:
                inputs, target = unpack_batch(self._estimator, batch, self._packed)
                output = self._estimator.forward(inputs)
                has_targets = target is not None
            losses = self._sample_losses(batch, samples, output, target) if with_loss and has_targets else None
        return Predictions(output, target, losses)

    def _has_training_keys(self, batch: Mapping[Any, Any]) -> bool:
        """Whether a dict has every key of a training batch, and so has its targets."""
        if self._training_keys is None:
            train = self._estimator.data.train
            train_batch = train.peek() if train else None
            self._training_keys = set(train_batch) if isinstance(train_batch, Mapping) else set()
        return bool(self._training_keys) and self._training_keys <= batch.keys()

    def _predict_mapping(self, batch: Mapping[Any, Any], has_targets: bool) -> tuple[Any, Any]:
        """The output and target that `valid_step` reports, or else the model's output for the entries as keywords."""
        if has_targets:
            step = as_step(self._estimator.valid_step(batch), scoring=True)
            if step and step.output is not None:
                return step.output, step.target
        try:
            output = self._estimator.forward(batch) if self._overrides_forward else self._estimator.model(**batch)
        except TypeError as error:
            raise ConfigError(
                f"The model does not take a batch's entries as keywords: {error}. Give"
                f" {type(self._estimator).__name__} a forward method that takes the batch."
            ) from error
        return getattr(output, "logits", output), None

    def _sample_losses(self, batch: Any, samples: int, output: Any, target: Any) -> Tensor:
        """Each sample's loss. It is NaN where a custom step returns none."""
        if self.has_default_steps:
            return self.criterion_losses(output, target, samples)
        nan = torch.tensor(math.nan, device=self._estimator.device)
        losses = []
        for sample in _split_into_samples(batch, samples):
            step = as_step(self._estimator.valid_step(sample), scoring=True)
            losses.append(nan if step is None or step.loss is None else step.loss.reshape(()))
        return torch.stack(losses)

    def criterion_losses(self, output: Any, target: Any, samples: int) -> Tensor:
        """Each sample's loss by the criterion. It is NaN for a label that is no class, such as a test set's -1."""
        estimator = self._estimator
        known = known_loss(estimator)
        target = criteria.conform_target(known, output, target, first=False)
        if isinstance(known, criteria.CLASS_LOSSES) and not target.is_floating_point():
            is_no_class = (target < 0) | (target >= output.shape[1])
            target = target.masked_fill(is_no_class, known.ignore_index)
        with self._autocast():
            pairs = _split_into_samples((output, target), samples)
            return torch.stack([estimator.criterion(*pair).reshape(()) for pair in pairs])


def _sample_forms(batch: Any) -> list[str]:
    """The type and shape of each tensor of a sample, as in "float32 [3, 32, 32]"."""
    return [f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape[1:])}" for tensor in nests.tensors(batch)]


def _difference_from_data(estimator: Estimator, batch: Any) -> str:
    """Say how a batch's samples differ from those of the run's data, or return "" if they have the same form."""
    name = model_split_name(estimator.data)
    if name is None:
        return ""
    known = _sample_forms(getattr(estimator.data, name).peek())
    given = _sample_forms(batch)
    if not known or set(given) <= set(known):
        return ""
    return (
        f"A sample of the input has {join_names(given, 4)}, and one of the {name} split has {join_names(known, 4)}."
        " predict takes a tensor or an array with a row for each sample, so give a single sample as x[None]."
    )


def _split_into_samples(nest: Any, samples: int) -> Sequence[Any]:
    """Batches of one sample each."""
    if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (samples,) for leaf in nests.leaves(nest)):
        raise ConfigError("A loss for each sample needs batches and outputs of tensors with a row for each sample.")
    return nests.split(nest, [1] * samples)


def read_passes(split: Split) -> Generator[tuple[Any, int], None, None]:
    """The batch of each pass over a split, in order, with its number of samples."""
    with closing(split.read()) as batches:
        for batch in batches:
            yield from batch.passes


def predict_tensors(predictor: Predictor, split: Split, with_loss: bool) -> Any:
    """The outputs for a whole split on the CPU, or `with_loss` its Predictions."""

    def predict_batch(batch: Any, samples: int) -> tuple[Any, int]:
        predictions = predictor(batch, samples, with_loss)
        if with_loss and predictions.loss is None:
            raise ConfigError("The samples have no targets, so they have no loss. Give them as (inputs, targets).")
        return nests.map_tensors(copy_to_host, predictions if with_loss else predictions.output), samples

    parts = [predict_batch(batch, samples) for batch, samples in read_passes(split)]
    count = len(parts)
    if not count:
        raise ConfigError("The input holds no samples to predict from.")
    batch_sizes = {samples for _, samples in parts}
    if count > 1 and len(batch_sizes) == 1:
        # Only a batch of another size shows which dimension of an output runs over the samples. It is not returned.
        split.batch_size = 3 if batch_sizes == {2} else 2
        with suppress(Exception), closing(read_passes(split)) as small:  # the model may take batches of one size only
            parts.append(predict_batch(*next(small)))
    outputs, sizes = zip(*parts, strict=True)
    return join_outputs(outputs, sizes, count)
