"""From a set's samples to collated passes, with random draws that belong to each sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from dtrain import log
from dtrain.data.datasets import fetches_batches, sample_at
from dtrain.data.order import Share
from dtrain.data.reading.collate import stacked
from dtrain.data.reading.lengths import passes_by_length
from dtrain.data.rng.draws import Augment
from dtrain.data.rng.own_generators import OwnGenerators
from dtrain.data.rng.seeder import Seeder
from dtrain.data.rng.seeds import Seeds
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils import nests
from dtrain.utils.seeding import RngUseDetector

T = TypeVar("T")
Pass = tuple[Any, list[int]]  # collated samples, and their rows

_TRIED = 4  # samples that are read twice to see if they depend on a seed


@dataclass(frozen=True)
class Pipeline:
    """What is done to a split's samples, in order. `Data` describes each part."""

    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    normalize: Callable[[Tensor], Tensor] | None = None
    augment: Sequence[Augment] = ()
    length: Callable[[Any], float] | None = None

    def own_generators(self, dataset: Any = None) -> OwnGenerators:
        """Those that the making of a pass may draw from."""
        holders = {"transform": self.transform, "collate": self.collate, "length": self.length}
        return OwnGenerators({"dataset": dataset} | holders)

    def transformed(self, sample: Any) -> Any:
        return sample if self.transform is None else nests.map_input(self.transform, sample)

    def normalized(self, batch: Any) -> Any:
        return batch if self.normalize is None else nests.map_input(self.normalize, batch)


class SampleReader:
    """Fetches, transforms and collates samples as if the generators were seeded for each: see `Seeder`.

    That may take more than one reading. Samples that can be read only `once` are given as a dict, by row.
    """

    def __init__(self, pipeline: Pipeline, own: OwnGenerators, once: bool = False) -> None:
        self._pipeline, self._transform, self._collate = pipeline, pipeline.transform, pipeline.collate
        self._collated, self._tried = pipeline.collate or stacked, once
        self._harmless = once and not (self._transform or self._collate)  # no code of the user's runs
        self.seeder = Seeder(own, seed_all=once)
        self._in_batches: bool | None = None  # whether the set may be asked for many samples at once
        self._warned = False

    def passes(self, source: Any, rows: list[int], seeds: Seeds, share: Share) -> list[Pass]:
        """One rank's passes over the `rows` of a step. `source[row]` is a sample."""
        make = self._passes_in_order if self._pipeline.length is None else self._passes_by_length
        return self._watched(lambda: make(source, rows, seeds, share), source, rows)

    def lengths(self, source: Any, rows: list[int], seeds: Seeds) -> list[float]:
        return self._watched(lambda: self._measured(self._samples(source, rows, seeds)), source, rows)

    def _passes_in_order(self, source: Any, rows: list[int], seeds: Seeds, share: Share) -> list[Pass]:
        pieces = [(rows[start:end], seeds.part(start, end)) for start, end in share.cuts(len(rows))]
        return [(self._collated(self._samples(source, piece, own)), piece) for piece, own in pieces]

    def _passes_by_length(self, source: Any, rows: list[int], seeds: Seeds, share: Share) -> list[Pass]:
        samples, passes = self._samples(source, rows, seeds), []
        for places in passes_by_length(self._measured(samples), share):
            self._seed_for_place(seeds, places[-1])
            passes.append((self._collated([samples[place] for place in places]), [rows[place] for place in places]))
        return passes

    def _measured(self, samples: list[Any]) -> list[float]:
        assert self._pipeline.length is not None
        lengths = list(map(self._pipeline.length, samples))
        try:
            return list(map(float, lengths))
        except (TypeError, ValueError):
            raise ConfigError(f"Data's length must give a number for a sample, not {lengths[0]!r:.60}.") from None

    def _watched(self, read: Callable[[], T], source: Any, rows: list[int]) -> T:
        if not self._tried:
            if self._uses_untracked_rng(source, rows[:_TRIED]):
                self.seeder.seed_all, self._in_batches = True, False
                self.seeder.expect(())
            self._tried = True
        return read() if self._harmless else self.seeder.read(read)

    def _uses_untracked_rng(self, source: Any, rows: list[int]) -> bool:
        """Whether samples depend on a generator without moving it, as with `torch.initial_seed` or `fork_rng`."""

        def read(seeder: Seeder) -> str:
            keys = seeder.seeded(rows, Seeds(0, 0, len(rows)))
            return digest.of([self._pipeline.transformed(sample_at(source, key)) for key in keys])

        try:
            first, second = (one.read(partial(read, one)) for one in (self.seeder, Seeder(self.seeder.own, True)))
        except digest.CannotTell:  # seeding all is always right
            return True
        return first != second

    def _samples(self, source: Any, rows: list[int], seeds: Seeds) -> Any:
        fetched = [source[row] for row in rows] if type(source) is dict else self._at_once(source, rows, seeds)
        if fetched is not None and self._transform is None:
            self._seed_for_place(seeds, len(rows) - 1)
            return fetched
        keys, source = (rows, source) if fetched is None else (range(len(rows)), fetched)
        if fetches_batches(source):
            samples = (sample_at(source, key) for key in self.seeder.seeded(keys, seeds))
        else:
            samples = (source[key] for key in self.seeder.seeded(keys, seeds))
        # In a generator a user's StopIteration is an error, and ends no epoch.
        return list(samples if self._transform is None else (self._pipeline.transformed(one) for one in samples))

    def _seed_for_place(self, seeds: Seeds, place: int) -> None:
        list(self.seeder.seeded([place], seeds.part(place, place + 1)))

    def _at_once(self, source: Any, rows: list[int], seeds: Seeds) -> Any:
        """The result of `__getitems__`, unless that draws random numbers, which would then depend on the batch."""
        if self._in_batches is None:
            self._in_batches = fetches_batches(source)
        if not self._in_batches:
            return None
        # As long as the seeder seeds nothing, it sees any draw itself.
        with RngUseDetector(self.seeder.rngs if self.seeder.seeds_any else ()) as used:
            fetched = source.__getitems__(rows)
        if isinstance(fetched, list) and len(fetched) == len(rows):
            self._in_batches = not used
        elif self._transform or self._pipeline.length:  # they need samples, and this is a ready batch
            self._in_batches = False
        elif used:
            return self._random_batch(source, rows, seeds)
        return fetched if self._in_batches else None

    def _random_batch(self, source: Any, rows: list[int], seeds: Seeds) -> Any:
        """A ready batch cannot be made sample by sample, so it has the draws of its first."""
        if not self._warned:
            self._warned = True
            log.data.warning(
                "A Dataset's __getitems__ draws random numbers for a whole batch, so the result depends on the number"
                " of workers and on accumulate. To avoid that, return a list of samples."
            )
        self._seed_for_place(seeds, 0)
        return source.__getitems__(rows)
