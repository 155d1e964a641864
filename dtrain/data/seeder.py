"""Giving each sample the draws of generators that are all seeded for it, with as little seeding as will serve."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from dtrain.data import generators
from dtrain.data.own_generators import OwnGenerators, SeedSequences
from dtrain.data.seeds import Seeds

T = TypeVar("T")


class Seeder:
    """Owns how each generator is seeded: at first not at all, briefly once it has moved, and fully if that falls short.

    The generators are the three global ones, and any that the `holders` have. With `fully`, all begin at the last.
    """

    def __init__(self, holders: Any, fully: bool = False) -> None:
        self._own, self._looked = OwnGenerators(holders), False
        self.generators = [*generators.GLOBAL, self._own, SeedSequences(self._own)]
        self._unseeded, self._brief, self._full = list(self.generators), self.generators[:0], self.generators[:0]
        if fully:
            self.seed_fully()

    def __bool__(self) -> bool:
        """Whether any is seeded."""
        return bool(self._brief or self._full)

    def seed_fully(self) -> None:
        self._unseeded, self._brief, self._full = [], [], list(self.generators)

    def look_again(self) -> None:
        """Say that the holders may have been given other generators."""
        self._looked = False

    @property
    def has_own(self) -> bool:
        return bool(self._own.held)

    def seeded(self, items: Iterable[T], seeds: Seeds) -> Iterable[T]:
        """The items, each after seeding for it. Call this inside `read`."""
        for generator in self._brief:
            items = generator.briefly_seeded(items, seeds)
        for generator in self._full:
            items = generator.seeded(items, seeds)
        return items

    def read(self, read: Callable[[], T]) -> T:
        """The result of `read`, which is called again if it needed more seeding. It leaves no draw behind."""
        if not self._looked:
            self._own.find()
        while True:
            states = [(generator, generator.get()) for generator in self._brief + self._full]
            try:
                guards = [generator.guard() for generator in self._brief]
                with generators.Watch(self._unseeded) as moved:
                    result = read()
                short = [generator for generator, enough in zip(self._brief, guards, strict=True) if not enough()]
            finally:
                for generator, state in states:
                    generator.set(state)
            made, self._looked = not self._looked and self._own.find(), True  # a set may make one on its first use
            if not (moved or short or (made and self._unseeded + self._brief)):
                return result
            self._full += short
            self._brief = [generator for generator in self._brief + moved if generator not in short]
            self._unseeded = [generator for generator in self._unseeded if generator not in moved]
