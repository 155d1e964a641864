"""Seeder: gives each sample the draws that it would get if every generator were seeded for it, with less seeding."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from dtrain.data.rng.generator_finder import GeneratorFinder
from dtrain.data.rng.seeds import Seeds
from dtrain.utils import seeding
from dtrain.utils.seeding import Rng, RngUseDetector

T = TypeVar("T")


class Seeder:
    """Seeds, for each sample, the RNGs that the data has been seen to use, and watches the others.

    Read samples inside `attempt`, and read them again while `must_retry` is set. A sample then draws as if all RNGs
    were seeded for it. With `seed_all` they are, and nothing is ever read twice.
    """

    def __init__(self, generators: GeneratorFinder, seed_all: bool = False) -> None:
        self.generators = generators
        self.seed_all = seed_all
        self.must_retry = False  # whether the last attempt may have drawn from an RNG that was not seeded
        self._global_rngs = seeding.global_rngs()
        self._used_types: set[type] = set()  # RNGs are noted by class, since a new search makes new instances
        self._has_searched = False
        self._seed_functions: dict[str, seeding.SeedFunction] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the seed functions, since a spawned worker has other global generators."""
        return vars(self) | {"_seed_functions": {}, "_has_searched": False}

    @property
    def rngs(self) -> list[Rng]:
        """The global RNGs, and those of the data."""
        return self._global_rngs + self.generators.rngs

    @property
    def seeds_any(self) -> bool:
        """Whether any RNG is being seeded."""
        return self.seed_all or bool(self._used_types)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Enclose one attempt to read samples. Afterwards every RNG is as it was before, and `must_retry` is set."""
        if not self._has_searched:
            self.generators.search()
            self.update_seed_functions()
        rngs = self.rngs
        saved_states = [(rng, rng.get()) for rng in rngs if self._is_seeded(rng)]
        try:
            with RngUseDetector([rng for rng in rngs if not self._is_seeded(rng)]) as used:
                yield
        finally:
            for rng, state in saved_states:
                rng.set(state)
        # A dataset may make a generator on its first use.
        found_new = not self._has_searched and self.generators.search()
        self._has_searched = True
        self.must_retry = False
        if used or found_new:
            self._used_types.update(map(type, used))
            self.update_seed_functions()
            self.must_retry = not self.seed_all

    def seed_before_each(self, items: Iterable[T], seeds: Seeds) -> Iterable[T]:
        """Iterate over the items, and seed the RNGs for each just before it comes. Call this inside `attempt`."""
        for name, seed_function in self._seed_functions.items():
            items = _call_before_each(seed_function, seeds.for_rng(name), items)
        return items

    def seed_for(self, seeds: Seeds, position: int) -> None:
        """Seed the RNGs for the one sample at this position among the `seeds`. Call this inside `attempt`."""
        sample_seeds = seeds.slice(position, position + 1)
        for name, seed_function in self._seed_functions.items():
            seed_function(sample_seeds.for_rng(name)[0])

    def invalidate_search(self) -> None:
        """Have the next attempt search for generators again, since the data may have been given others."""
        self._has_searched = False

    def update_seed_functions(self) -> None:
        """Choose anew which RNGs are seeded. Call this when the generators or `seed_all` have changed."""
        seeded = [rng for rng in self.rngs if self._is_seeded(rng)]
        self._seed_functions = {name: function for rng in seeded for name, function in rng.seed_functions().items()}

    def _is_seeded(self, rng: Rng) -> bool:
        return self.seed_all or type(rng) in self._used_types


def _call_before_each(seed_function: seeding.SeedFunction, seeds: list[int], items: Iterable[T]) -> Iterator[T]:
    for item, seed in zip(items, seeds, strict=True):
        seed_function(seed)
        yield item
