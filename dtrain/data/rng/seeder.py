"""Giving each sample the draws of generators that are all seeded for it, with as little seeding as will serve."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from dtrain.data.rng.own_generators import OwnGenerators
from dtrain.data.rng.seeds import Seeds
from dtrain.utils import seeding
from dtrain.utils.seeding import Rng, RngUseDetector

T = TypeVar("T")


class Seeder:
    """Seeds, for each sample, the RNGs that the data has been seen to use. The others are watched.

    So a sample draws as if all were seeded for it. With `seed_all` they are, and nothing is ever read twice.
    """

    def __init__(self, own: OwnGenerators, seed_all: bool = False) -> None:
        self.own, self.seed_all = own, seed_all
        self._global = seeding.global_rngs()
        self._used: set[type] = set()  # the classes of RNGs, which outlast a new search
        self._searched = False
        self._seed_functions: dict[str, seeding.Seed] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has other global generators."""
        return vars(self) | {"_seed_functions": {}, "_searched": False}

    @property
    def rngs(self) -> list[Rng]:
        return self._global + self.own.rngs

    @property
    def seeds_any(self) -> bool:
        return self.seed_all or bool(self._used)

    def search_again(self) -> None:
        """Say that the holders may have been given other generators."""
        self._searched = False

    def expect(self, used: Iterable[Rng]) -> None:
        """Seed these from the next `read` on."""
        self._used.update(map(type, used))
        seeded = [rng for rng in self.rngs if self._is_seeded(rng)]
        self._seed_functions = {name: seed for rng in seeded for name, seed in rng.seed_functions().items()}

    def _is_seeded(self, rng: Rng) -> bool:
        return self.seed_all or type(rng) in self._used

    def seeded(self, items: Iterable[T], seeds: Seeds) -> Iterable[T]:
        """The items, each after seeding for it. Call this inside `read`."""
        for name, seed in self._seed_functions.items():
            items = _each_after(seed, seeds.each(name), items)
        return items

    def read(self, read: Callable[[], T]) -> T:
        """The result of `read`, which is called again if it used an unseeded RNG. It leaves no draw behind."""
        if not self._searched:
            self.own.search()
            self.expect(())
        while True:
            rngs = self.rngs
            states = [(rng, rng.get()) for rng in rngs if self._is_seeded(rng)]
            try:
                with RngUseDetector([rng for rng in rngs if not self._is_seeded(rng)]) as used:
                    result = read()
            finally:
                for rng, state in states:
                    rng.set(state)
            made_one = not self._searched and self.own.search()  # as a set may, on its first use
            self._searched = True
            if used or made_one:
                self.expect(used)
            if self.seed_all or not (used or made_one):
                return result


def _each_after(seed: seeding.Seed, numbers: list[int], items: Iterable[T]) -> Iterator[T]:
    """The items, each after `seed` has been called with its number."""
    for item, number in zip(items, numbers, strict=True):
        seed(number)
        yield item
