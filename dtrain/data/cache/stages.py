"""Dividing the making of a sample into a fixed stage, which can be cached, and the one that follows it.

The fixed stage is the set's own reading, which the user has asked to cache, and the known steps after it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from dtrain.data import datasets
from dtrain.data.cache.image_steps import Shrink, fused
from dtrain.data.rng.own_generators import OwnGenerators
from dtrain.data.transforms import Chain, Transform, count_fixed, is_fixed, is_torchvision, steps_of
from dtrain.state import digest
from dtrain.utils import nests, seeding


class NotFixed(Exception):
    """Why a set has no fixed stage."""


@dataclass
class _Unfinished:
    """Stands in a sample for what the set's own `transform` would have returned."""

    value: Any


@dataclass(frozen=True)
class Stages:
    """`finish(fixed(row))` is the sample, through the set's own transform and then the `outer` one of its `Data`.

    The steps of one of the two are divided: the `early` ones are known to be fixed, and the `late` ones are the rest.
    """

    dataset: Any
    early: list[Transform]
    late: list[Transform]
    outer: list[Transform] | None = None  # given if it is the set's own that is divided

    def fixed(self, row: int) -> Any:
        return self._map(self.early, datasets.sample_at(self.dataset, row), done=False)

    def finish(self, sample: Any) -> Any:
        sample = self._map(self.late, sample, done=True)
        return nests.map_input(Chain(self.outer), sample) if self.outer else sample

    def _map(self, steps: list[Transform], sample: Any, done: bool) -> Any:
        if self.outer is None:
            return nests.map_input(Chain(steps), sample) if steps else sample
        wrap = datasets.unchanged if done else _Unfinished
        return nests.map_instances(_Unfinished, lambda part: wrap(Chain(steps)(part.value)), sample)

    def on_copy(self, dataset: Any) -> "Stages":
        """The same, on a new copy of the set that they were made from."""
        return replace(self, dataset=datasets.copied(dataset, None if self.outer is None else _Unfinished))

    def on(self, dataset: Any) -> "Stages":
        """The same, on the set as it is now."""
        return replace(self, dataset=dataset) if self.outer is None else self.on_copy(dataset)

    def for_cache(self) -> "Stages":
        """Before a crop of random scale, images are kept at twice its size: 597 by 448 pixels for a crop of 224."""
        crop: Any = self.late[0] if self.late else None
        shrink = [Shrink(math.prod(crop.size) * 16 // 3)] if is_torchvision(crop, "RandomResizedCrop") else []
        return replace(self, early=[*self.early, *shrink], late=fused(self.late))


def own_steps(dataset: Any) -> list[Transform]:
    return steps_of(getattr(datasets.unwrapped(dataset)[0], "transform", None))


def file_steps(dataset: Any) -> list[Transform] | None:
    """What a folder of images does to a file and its label besides its `transform`. None for any other set."""
    inner = datasets.unwrapped(dataset)[0]
    steps = [step for name in ("loader", "target_transform") for step in steps_of(getattr(inner, name, None))]
    return None if datasets.listing_of(inner) is None else steps


def rows_to_try(dataset: Any) -> list[int]:
    """The samples that show a set's form, and may prove it random. Photographs take long."""
    steps = file_steps(dataset)
    return datasets.spread(len(dataset), 2 if steps is not None and all(map(is_fixed, steps)) else 4)


def divide(dataset: Any, transform: Transform | None) -> Stages:
    """Raises NotFixed."""
    if hasattr(datasets.unwrapped(dataset)[0], "set_epoch"):
        raise NotFixed("it has a set_epoch method, so its samples may change with the epoch")
    own, outer = own_steps(dataset), steps_of(transform)
    if (count := count_fixed(own)) < len(own):
        stages = Stages(dataset, own[:count], own[count:], outer)
        _check_division(stages, dataset)
    else:
        count = count_fixed(outer)
        stages = Stages(dataset, outer[:count], outer[count:])
    _check_repeats(stages, dataset)
    return stages.on(dataset)


def _check_repeats(stages: Stages, dataset: Any) -> None:
    """A sample that draws is never stored, so this only says early that none would be."""
    copy, digests = stages.on_copy(dataset), set[str]()
    own = OwnGenerators({"dataset": dataset})
    for seed in range(2):
        with seeding.RngStream(seed, own.rngs), seeding.RngUseDetector(seeding.global_rngs() + own.rngs) as used:
            digests.add(_digest([copy.fixed(row) for row in rows_to_try(dataset)]))
        if used or len(digests) > 1:
            raise NotFixed("its __getitem__ is random. Move the random part into Data(transform=...)")


def _check_division(stages: Stages, dataset: Any) -> None:
    """The result of the set's own `transform` has to go into the sample as it is."""
    advice = "Give the transform as Data(transform=...)"
    divided, whole = replace(stages.on_copy(dataset), outer=[]), datasets.copied(dataset)
    if datasets.unwrapped(divided.dataset)[0] is datasets.unwrapped(dataset)[0]:
        raise NotFixed(f"it cannot be copied, to be read without its transform. {advice}")
    own = OwnGenerators({"dataset": dataset})
    rows = rows_to_try(dataset)[:2]
    with seeding.RngStream(0, own.rngs):
        expected = [datasets.sample_at(whole, row) for row in rows]
    try:
        with seeding.RngStream(0, own.rngs):
            found = [divided.finish(divided.fixed(row)) for row in rows]
    except Exception as error:
        raise NotFixed(f"it goes on to work with its transform's result ({error}). {advice}") from None
    if list(map(type, nests.leaves(found))) != list(map(type, nests.leaves(expected))):
        raise NotFixed(f"it goes on to work with its transform's result. {advice}")
    if _digest(found) != _digest(expected):
        raise NotFixed(f"its samples come out otherwise when its transform is called later. {advice}")


def _digest(samples: list[Any]) -> str:
    try:
        return digest.of(samples, name="samples")
    except digest.CannotTell as why:
        raise NotFixed(str(why)) from None
