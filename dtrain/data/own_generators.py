"""The random generators that a Dataset or a transform keeps in attributes, or names as globals or in closures."""

import pickle
import random
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from dtrain import seeding
from dtrain.data.generators import Generator, each_after
from dtrain.data.reachable import reachable
from dtrain.data.seeds import Seeds

T = TypeVar("T")

_KINDS = *seeding.GENERATORS, np.random.SeedSequence
_GLOBAL = getattr(random.random, "__self__"), np.random.mtrand._rand, torch.default_generator  # noqa: B009


def own_generators(holder: Any, depth: int) -> dict[str, Any]:
    """Those in it and in its parts, by the names that lead to them. The global ones are no one's own."""
    found, seen = dict[str, Any](), set(map(id, _GLOBAL))
    for path, value in reachable(holder, depth):
        if issubclass(type(value), _KINDS) and id(value) not in seen:
            seen.add(id(value))
            found[path + "'" * len(found) * (path in found)] = value  # a method and its base's share a path
    return found


def has_own_generator(holder: Any, depth: int = 4) -> bool:
    return bool(own_generators(holder, depth))


class OwnGenerators(Generator):
    """Those of some holders, which are watched and seeded as one."""

    def __init__(self, holders: Any) -> None:
        self._holders = holders
        self.held: dict[str, Any] = {}

    def find(self) -> bool:
        """Look for them anew. Returns whether they are others than before."""
        found = own_generators(self._holders, depth=8).items()
        before = self.held
        self.held = {name: own for name, own in found if not isinstance(own, random.SystemRandom)}
        return self.held != before

    @property
    def _drawing(self) -> dict[str, Any]:
        return {name: own for name, own in self.held.items() if not isinstance(own, np.random.SeedSequence)}

    def get(self) -> Any:
        return [(own, pickle.dumps(seeding.state_of(own))) for own in self._drawing.values()]

    def set(self, state: Any) -> None:
        for own, content in state:
            seeding.restore(own, pickle.loads(content))

    def seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        for name, own in self._drawing.items():
            items = each_after(partial(seeding.reseed, own), seeds.each(name), items)
        return iter(items)


class SeedSequences(Generator):
    """What numpy's `spawn` draws on, which is no part of a generator's state. It is slow to seed, and seldom used."""

    def __init__(self, own: OwnGenerators) -> None:
        self._own = own

    @property
    def _held(self) -> dict[str, Any]:
        held = self._own.held.items()
        found = (
            (name, own.bit_generator.seed_seq if isinstance(own, np.random.Generator) else own) for name, own in held
        )
        return {name: sequence for name, sequence in found if type(sequence) is np.random.SeedSequence}

    def get(self) -> Any:
        return [(sequence, pickle.dumps(sequence.state)) for sequence in self._held.values()]

    def set(self, state: Any) -> None:
        for sequence, content in state:
            sequence.__init__(**pickle.loads(content))  # its attributes are read-only

    def seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        for name, sequence in self._held.items():
            items = each_after(sequence.__init__, seeds.each(f"{name} spawning"), items)
        return iter(items)
