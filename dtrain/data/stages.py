"""Dividing the making of a sample into a fixed stage, which can be cached, and the random one that follows it."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dtrain import nests
from dtrain.data import datasets, fingerprint, generators
from dtrain.data.image_steps import Shrink, fused
from dtrain.data.own_generators import has_own_generator
from dtrain.data.transforms import Chain, Transform, count_fixed, is_known, is_torchvision, repeated, steps_of


class NotFixed(Exception):
    """Why a set has no fixed stage."""


@dataclass
class _Unfinished:
    """Stands in a sample for what the set's own `transform` would have returned."""

    value: Any


@dataclass(frozen=True)
class Stages:
    """`finish(fixed(row))` is the sample, through the set's own transform and then the `outer` one of its `Data`.

    The steps of one of the two are divided: the `early` ones are fixed, and the `late` ones begin with a random one.
    """

    dataset: Any
    early: list[Transform]
    late: list[Transform]
    outer: list[Transform] | None = None  # given if it is the set's own that is divided

    def fixed(self, row: int) -> Any:
        return self._map(self.early, self.dataset[row], done=False)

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


def rows_to_try(dataset: Any, transform: Transform | None) -> list[int]:
    """The samples by which a set is judged. Photographs take long, and known steps hide no chance."""
    steps = file_steps(dataset)
    known = steps is not None and all(map(is_known, steps + own_steps(dataset) + steps_of(transform)))
    return fingerprint.spread(len(dataset), 2 if known else 8)


def divide(dataset: Any, transform: Transform | None) -> Stages:
    """Raises NotFixed."""
    inner, tried = datasets.unwrapped(dataset)[0], rows_to_try(dataset, transform)
    if hasattr(inner, "set_epoch"):
        raise NotFixed("it has a set_epoch method, so its samples may change with the epoch")
    outer = steps_of(transform)
    stages = _divide_own(dataset, outer, tried)
    if stages is not None:
        return stages
    if has_own_generator(inner):
        raise NotFixed("it holds a random generator of its own")
    copy = datasets.copied(dataset)
    samples = repeated(lambda: [copy[row] for row in tried])
    if samples is None:
        raise NotFixed("its __getitem__ is random. Move the random part into Data(transform=...)")
    inputs = list[Any]()
    for sample in samples[0]:
        nests.map_input(inputs.append, sample)
    count = count_fixed(outer, inputs)
    return Stages(dataset, outer[:count], outer[count:])


def _divide_own(dataset: Any, outer: list[Transform], tried: list[int]) -> Stages | None:
    """If the set's own `transform` has a random step, and its result goes into the sample as it is."""
    if not (steps := own_steps(dataset)):
        return None
    with suppress(Exception):  # the set goes on to work with the result
        bare, whole = datasets.copied(dataset, _Unfinished), datasets.copied(dataset)
        samples = None if has_own_generator(bare) else repeated(lambda: [bare[row] for row in tried])
        inputs = list[Any]()
        nests.map_instances(_Unfinished, lambda part: inputs.append(part.value), samples)
        if inputs and (count := count_fixed(steps, inputs)) < len(steps):
            stages = Stages(bare, steps[:count], steps[count:], outer)
            # A generator of the transform's own gives other numbers each time, so only the types can be compared.
            alike = _types if has_own_generator(steps) else fingerprint.digest
            with generators.Private(0):
                ours = [replace(stages, outer=[]).finish(stages.fixed(row)) for row in tried[:2]]
            with generators.Private(0):
                return stages.on_copy(dataset) if alike(ours) == alike([whole[row] for row in tried[:2]]) else None
    return None


def _types(samples: Any) -> list[type]:
    return list(map(type, nests.leaves(samples)))
