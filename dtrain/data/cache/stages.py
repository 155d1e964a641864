"""Dividing the making of a sample into a deterministic stage, which is cached, and the steps that follow it.

The cached stage is the dataset's own reading, which the user has asked to cache, and the known steps after it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from dtrain.data import datasets
from dtrain.data.cache.image_steps import Shrink, fuse_steps
from dtrain.data.rng.generator_finder import GeneratorFinder
from dtrain.data.transforms import (
    Chain,
    Transform,
    count_deterministic,
    flatten_transform,
    identity,
    is_deterministic,
    is_torchvision,
)
from dtrain.state import digest
from dtrain.utils import nests, seeding

_PROBED_SAMPLES = 4
_PROBED_IMAGE_FILES = 2  # photographs take long


class NotCacheable(Exception):
    """A dataset has no deterministic stage. The message says why."""


@dataclass
class _Unfinished:
    """Stands in a sample for what the dataset's own `transform` would have returned."""

    value: Any


@dataclass(frozen=True)
class Stages:
    """The two stages of a dataset's samples: `finish(cached_stage(index))` is the fully transformed sample.

    A sample goes through the dataset's own transform, and then through that of its `Data`. The steps of one of the two
    are divided: the `early` ones are known to be deterministic, and the `late` ones are the rest.
    """

    dataset: Any
    early: list[Transform]
    late: list[Transform]
    outer: list[Transform] | None = None  # the steps of Data's transform, if it is the dataset's own that is divided

    def cached_stage(self, index: int) -> Any:
        """Read a sample, and apply the early steps."""
        return self._apply(self.early, datasets.fetch_sample(self.dataset, index), is_final=False)

    def finish(self, sample: Any) -> Any:
        """Apply all remaining steps to a result of `cached_stage`."""
        sample = self._apply(self.late, sample, is_final=True)
        return nests.map_input(Chain(self.outer), sample) if self.outer else sample

    def _apply(self, steps: list[Transform], sample: Any, is_final: bool) -> Any:
        if self.outer is None:
            return nests.map_input(Chain(steps), sample) if steps else sample
        wrap = identity if is_final else _Unfinished
        return nests.map_instances(_Unfinished, lambda part: wrap(Chain(steps)(part.value)), sample)

    def bind_copy(self, dataset: Any) -> "Stages":
        """Return these stages on a new copy of the dataset that they were made from."""
        return replace(self, dataset=datasets.shallow_copy(dataset, None if self.outer is None else _Unfinished))

    def bind(self, dataset: Any) -> "Stages":
        """Return these stages on the dataset as it is now. It is copied only if its transform has to be taken out."""
        return replace(self, dataset=dataset) if self.outer is None else self.bind_copy(dataset)

    def optimized(self) -> "Stages":
        """Return stages that store less and finish sooner.

        Before a crop of random scale, images are kept at twice its size: 597 by 448 pixels for a crop of 224.
        """
        early = list(self.early)
        first_late: Any = self.late[0] if self.late else None
        if is_torchvision(first_late, "RandomResizedCrop"):
            early.append(Shrink(math.prod(first_late.size) * 16 // 3))  # twice each side, at an aspect of 4 to 3
        return replace(self, early=early, late=fuse_steps(self.late))


def divide_into_stages(dataset: Any, transform: Transform | None) -> Stages:
    """Find the stages of a dataset under its `Data`'s transform, and test them. Raises NotCacheable."""
    inner, _ = datasets.unwrap_subsets(dataset)
    if hasattr(inner, "set_epoch"):
        raise NotCacheable("it has a set_epoch method, so its samples may change with the epoch")
    inner_steps = dataset_steps(dataset)
    outer_steps = flatten_transform(transform)
    count = count_deterministic(inner_steps)
    if count < len(inner_steps):
        stages = Stages(dataset, inner_steps[:count], inner_steps[count:], outer_steps)
        _check_transform_can_be_deferred(stages, dataset)
    else:
        count = count_deterministic(outer_steps)
        stages = Stages(dataset, outer_steps[:count], outer_steps[count:])
    _check_deterministic(stages, dataset)
    return stages.bind(dataset)


def dataset_steps(dataset: Any) -> list[Transform]:
    """Return the steps of a dataset's own `transform` attribute."""
    inner, _ = datasets.unwrap_subsets(dataset)
    return flatten_transform(getattr(inner, "transform", None))


def file_steps(dataset: Any) -> list[Transform] | None:
    """Return what a folder of images does to a file and its label besides its `transform`. None for other datasets."""
    inner, _ = datasets.unwrap_subsets(dataset)
    steps = [step for name in ("loader", "target_transform") for step in flatten_transform(getattr(inner, name, None))]
    return None if datasets.file_listing(inner) is None else steps


def probe_indices(dataset: Any) -> list[int]:
    """Choose the few samples that show the structure of a dataset's samples, and may prove it random."""
    steps = file_steps(dataset)
    is_known_image_folder = steps is not None and all(map(is_deterministic, steps))
    count = _PROBED_IMAGE_FILES if is_known_image_folder else _PROBED_SAMPLES
    return datasets.evenly_spaced_indices(len(dataset), count)


def _check_deterministic(stages: Stages, dataset: Any) -> None:
    """Raise if the cached stage is random. A sample that draws is never stored, so this only says so early."""
    on_copy = stages.bind_copy(dataset)
    generators = GeneratorFinder({"dataset": dataset})
    digests = set()
    for seed in range(2):
        with (
            seeding.RngStream(seed, generators.rngs),
            seeding.RngUseDetector(seeding.global_rngs() + generators.rngs) as used,
        ):
            digests.add(_digest_samples([on_copy.cached_stage(index) for index in probe_indices(dataset)]))
        if used or len(digests) > 1:
            raise NotCacheable("its __getitem__ is random. Move the random part into Data(transform=...)")


def _check_transform_can_be_deferred(stages: Stages, dataset: Any) -> None:
    """Raise unless the dataset puts the result of its own `transform` into the sample as it is."""
    advice = "Give the transform as Data(transform=...)"
    staged = replace(stages.bind_copy(dataset), outer=[])
    reference = datasets.shallow_copy(dataset)
    if datasets.unwrap_subsets(staged.dataset)[0] is datasets.unwrap_subsets(dataset)[0]:
        raise NotCacheable(f"it cannot be copied, to be read without its transform. {advice}")
    generators = GeneratorFinder({"dataset": dataset})
    indices = probe_indices(dataset)[:2]
    with seeding.RngStream(0, generators.rngs):
        expected = [datasets.fetch_sample(reference, index) for index in indices]
    try:
        with seeding.RngStream(0, generators.rngs):
            actual = [staged.finish(staged.cached_stage(index)) for index in indices]
    except Exception as error:
        raise NotCacheable(f"it goes on to work with its transform's result ({error}). {advice}") from None
    if list(map(type, nests.leaves(actual))) != list(map(type, nests.leaves(expected))):
        raise NotCacheable(f"it goes on to work with its transform's result. {advice}")
    if _digest_samples(actual) != _digest_samples(expected):
        raise NotCacheable(f"its samples come out otherwise when its transform is called later. {advice}")


def _digest_samples(samples: list[Any]) -> str:
    try:
        return digest.of_object(samples, name="samples")
    except digest.DigestError as why:
        raise NotCacheable(str(why)) from None
