"""Cross-validation: which samples each fold holds out. It does not depend on the seed, so that all runs compare."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dtrain import log
from dtrain.data import datasets, order
from dtrain.data.order import Indices
from dtrain.data.splits.columns import extract_arrays
from dtrain.errors import ConfigError
from dtrain.utils import seeding

LABEL_KEYS = ("label", "labels", "target", "y")  # of a sample that is a dict

Mask = NDArray[np.bool_]


class Fold(NamedTuple):
    """One of so many folds, counted from 0."""

    number: int
    total: int


class HeldOut(NamedTuple):
    """The samples that a fold validates on, and how they were chosen."""

    fold: Fold
    mask: Mask  # over all training samples
    is_stratified: bool
    is_grouped: bool

    def __str__(self) -> str:
        text = f"fold {self.fold.number} of {self.fold.total}, {'' if self.is_stratified else 'not '}stratified"
        return f"{text}, by group" if self.is_grouped else text


def choose_held_out(fold: Fold, size: int, labels: Any, groups: Any) -> HeldOut:
    """Divide `size` samples into folds with like shares of each label, and each group in one. Both may be None."""
    classes = np.zeros(size, np.int64) if labels is None else as_codes("stratify", labels, size)
    group_codes = None if groups is None else as_codes("groups", groups, size)
    units = size if group_codes is None else group_codes.max() + 1
    if units < fold.total:
        what = "samples" if groups is None else "groups"
        raise ConfigError(f"folds = {fold.total}: the training data has only {units} {what}. Give fewer folds.")
    if group_codes is None:
        assigned = _deal_samples(classes, fold.total)
    else:
        assigned = _deal_groups(classes, group_codes, fold.total)
    return HeldOut(fold, assigned == fold.number, labels is not None, groups is not None)


def as_codes(name: str, values: Any, size: int) -> Indices:
    """Number the distinct values of the argument `name`, which has one for each sample, from 0."""
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if array.shape not in ((size,), (size, 1)):
        raise ConfigError(
            f"{name} has the shape {list(array.shape)}. Give it one value for each of the {size:,} training samples."
        )
    array = array.reshape(size)
    return np.unique(array.astype(str) if array.dtype.hasobject else array, return_inverse=True)[1]


def _deal_samples(classes: Indices, total: int) -> Indices:
    """Return each sample's fold. The samples are shuffled, sorted by class, and dealt out in turn."""
    shuffled = order.permutation(len(classes), 0, 0)
    assigned = np.empty(len(classes), np.int64)
    assigned[shuffled[np.argsort(classes[shuffled], kind="stable")]] = np.arange(len(classes)) % total
    return assigned


def _deal_groups(classes: Indices, groups: Indices, total: int) -> Indices:
    """Return each sample's fold. From the largest group down, each goes to the fold that has least of its classes."""
    sizes = np.bincount(groups)
    class_sizes = np.bincount(classes)
    samples_by_group = np.split(np.argsort(groups, kind="stable"), sizes.cumsum()[:-1])
    shuffled = order.permutation(len(sizes), 0, 0)
    shares = np.zeros((total, len(class_sizes)))  # of each class, in each fold
    fold_sizes = np.zeros(total, np.int64)
    assigned = np.empty(len(groups), np.int64)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        samples = samples_by_group[group]
        own_classes, counts = np.unique(classes[samples], return_counts=True)
        own_shares = counts / class_sizes[own_classes]
        overlaps = (shares[:, own_classes] * own_shares).sum(1).round(12)  # so that no last bit decides a tie
        fold = np.lexsort((fold_sizes, overlaps))[0]
        shares[fold, own_classes] += own_shares
        fold_sizes[fold] += len(samples)
        assigned[samples] = fold
    return assigned


def warn_if_augmented(source: Any) -> None:
    """Warn if a Dataset draws random numbers for its first sample, since it would augment the held-out ones too."""
    if extract_arrays(source)[0] is not None:
        return
    with seeding.RngUseDetector(seeding.global_rngs()) as used:
        datasets.fetch_sample(datasets.shallow_copy(source), 0)
    if used:
        log.data.warning(
            "The training Dataset draws random numbers, so the fold is validated on augmented samples. Take the"
            " augmentation out of the Dataset, and give it as Data(..., transform=...)."
        )


def find_labels(source: Any) -> Indices | None:
    """Return the label of each sample of arrays or a Dataset, or None unless every target is one whole number."""
    arrays, indices = extract_arrays(source)
    if arrays is not None:
        labels = _whole_numbers(_target_of(arrays))
    else:
        dataset, indices = datasets.unwrap_subsets(source)
        labels = _whole_numbers(_listed_targets(dataset))
        if labels is None:
            return _read_labels(source)
    return labels if labels is None or indices is None else labels[indices]


def _listed_targets(dataset: Any) -> Any:
    """The targets of a dataset of a known class, which need not be read with their images. None for any other."""
    if getattr(dataset, "target_transform", None) is not None:
        return None
    if (listing := datasets.file_listing(dataset)) is not None:
        return [listing[index][1] for index in range(len(listing))]
    if datasets.is_read_like(dataset, "torchvision.datasets", "MNIST", "CIFAR10"):
        return dataset.targets
    return None


def _read_labels(dataset: Any) -> Indices | None:
    """Read every sample for its label, up to the first that has none. The run's RNGs stay as they are."""
    dataset = datasets.shallow_copy(dataset)
    labels = np.empty(len(dataset), np.int64)
    with seeding.fork_rng():
        seeding.seed(0)
        for index in range(len(dataset)):
            target = _target_of(datasets.fetch_sample(dataset, index))
            label = _whole_numbers(target[None] if isinstance(target, Tensor | np.ndarray) else [target])
            if label is None:
                return None
            labels[index] = label[0]
    return labels


def _target_of(sample: Any) -> Any:
    """The target of one sample, or the targets of a nest of arrays, where that has a usual form."""
    if isinstance(sample, Mapping):
        return next((sample[key] for key in LABEL_KEYS if key in sample), None)
    return sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else None


def _whole_numbers(targets: Any) -> Indices | None:
    """The targets of some samples as integers, if each is one whole number."""
    if isinstance(targets, list) and all(isinstance(target, int | float | np.number) for target in targets):
        targets = np.array(targets)
    if not isinstance(targets, Tensor | np.ndarray) or targets.shape[1:] not in ((), (1,)):
        return None
    numbers = targets.detach().cpu().double().numpy() if isinstance(targets, Tensor) else targets
    if numbers.dtype.kind not in "biuf" or not np.isfinite(numbers).all() or (numbers % 1).any():
        return None
    return numbers.reshape(-1).astype(np.int64)
