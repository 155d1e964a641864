"""From a set's samples to collated passes, with random draws that belong to each sample."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from dtrain import nests, seeding
from dtrain.data import fingerprint, generators
from dtrain.data.collate import stacked
from dtrain.data.datasets import unwrapped
from dtrain.data.draws import Augment
from dtrain.data.generators import GlobalGenerator
from dtrain.data.lengths import passes_by_length
from dtrain.data.order import Share
from dtrain.errors import ConfigError

T = TypeVar("T")
Pass = tuple[Any, list[int]]  # collated samples, and their rows

_TRIED = 8  # samples that are read twice to see if they depend on a seed


@dataclass(frozen=True)
class Pipeline:
    """What is done to a split's samples, in order. `Data` describes each part."""

    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    normalize: Callable[[Tensor], Tensor] | None = None
    augment: Sequence[Augment] = ()
    length: Callable[[Any], float] | None = None

    def transformed(self, sample: Any) -> Any:
        return sample if self.transform is None else nests.map_input(self.transform, sample)

    def normalized(self, batch: Any) -> Any:
        return batch if self.normalize is None else nests.map_input(self.normalize, batch)


class SampleReader:
    """Fetches, transforms and collates samples as if the global generators were seeded for each.

    Seeding takes longer than reading a simple sample, so only the generators that have been seen to move are seeded.
    When another moves, the samples are read again. Those that can be read only `once` have all three seeded.
    """

    def __init__(self, pipeline: Pipeline, once: bool = False) -> None:
        self._pipeline, self._transform, self._collate = pipeline, pipeline.transform, pipeline.collate
        self._drawn = list(generators.ALL if once and (self._transform or self._collate) else ())
        self._collated, self._tried = pipeline.collate or stacked, once
        self._harmless = once and not self._drawn  # no code of the user's runs
        self._in_batches: bool | None = None  # whether the set may be asked for many samples at once

    def passes(self, source: Any, rows: list[int], seed: int, share: Share) -> list[Pass]:
        """One rank's passes over the `rows` of a step. `source[row]` is a sample."""
        make = self._passes_in_order if self._pipeline.length is None else self._passes_by_length
        return self._seeded(lambda: make(source, rows, seed, share), source, rows)

    def lengths(self, source: Any, rows: list[int], seed: int) -> list[float]:
        return self._seeded(lambda: self._measured(self._samples(source, rows, seed)), source, rows)

    def _passes_in_order(self, source: Any, rows: list[int], seed: int, share: Share) -> list[Pass]:
        pieces = [rows[start:end] for start, end in share.cuts(len(rows))]
        return [(self._collated(self._samples(source, piece, seed)), piece) for piece in pieces]

    def _passes_by_length(self, source: Any, rows: list[int], seed: int, share: Share) -> list[Pass]:
        samples, passes = self._samples(source, rows, seed), []
        for places in passes_by_length(self._measured(samples), share):
            self._seed(seed, rows[places[-1]])
            passes.append((self._collated([samples[place] for place in places]), [rows[place] for place in places]))
        return passes

    def _measured(self, samples: list[Any]) -> list[float]:
        assert self._pipeline.length is not None
        lengths = list(map(self._pipeline.length, samples))
        try:
            return list(map(float, lengths))
        except (TypeError, ValueError):
            raise ConfigError(f"Data's length must give a number for a sample, not {lengths[0]!r:.60}.") from None

    def _seeded(self, read: Callable[[], T], source: Any, rows: list[int]) -> T:
        if self._harmless:
            return read()
        while True:
            with generators.Watch(self._drawn) as moved:
                result = read()
            if not moved and not self._tried:
                moved, self._tried = self._read_in_secret(source, rows[:_TRIED]), True
                self._in_batches = False if moved else self._in_batches
            if not moved:
                return result
            self._drawn += moved

    def _read_in_secret(self, source: Any, rows: list[int]) -> list[GlobalGenerator]:
        """The generators to seed for code that does not move them, as with `torch.initial_seed` or `fork_rng`."""
        unseeded, readings = [generator for generator in generators.ALL if generator not in self._drawn], set()
        with generators.Watch(generators.ALL):
            for other in range(2):
                samples = []
                for row in rows:
                    for generator in generators.ALL:
                        generator.seed(seeding.derive(row, other * (generator in unseeded)))
                    samples.append(self._pipeline.transformed(source[row]))
                readings.add(fingerprint.digest(samples))
        return unseeded if len(readings) > 1 else []

    def _samples(self, source: Any, rows: list[int], seed: int) -> Any:
        fetched = [source[row] for row in rows] if type(source) is dict else self._at_once(source, rows)
        if fetched is not None and self._transform is None:
            self._seed(seed, rows[-1])  # for `collate`
            return fetched
        keys, source = (rows, source) if fetched is None else (range(len(rows)), fetched)
        samples = (source[key] for key in self._seeding(keys, rows, seed)) if self._drawn else (source[k] for k in keys)
        # In a generator a user's StopIteration is an error, and ends no epoch.
        return list(samples if self._transform is None else (self._pipeline.transformed(one) for one in samples))

    def _seeding(self, keys: Iterable[int], rows: list[int], seed: int) -> Iterator[int]:
        """The keys, each after seeding for its row."""
        seeders = [generator.seed for generator in self._drawn]
        for key, own in zip(keys, seeding.derive_each(seed, rows), strict=True):
            for seeder in seeders:
                seeder(own)
            yield key

    def _seed(self, seed: int, row: int) -> None:
        for generator in self._drawn:
            generator.seed(seeding.derive(seed, row))

    def _at_once(self, source: Any, rows: list[int]) -> Any:
        """The result of `__getitems__`, unless that draws random numbers, which would then depend on the batch."""
        if self._in_batches is None:
            self._in_batches = fetches_batches(source)
        if not self._in_batches:
            return None
        if not self._drawn:  # any draw is then seen by `passes`
            fetched, moved = source.__getitems__(rows), []
        else:
            with generators.Watch() as moved:
                fetched = source.__getitems__(rows)
        listed = isinstance(fetched, list) and len(fetched) == len(rows)
        self._in_batches = not moved and (
            listed or bool(self._collate and not (self._transform or self._pipeline.length))
        )
        return fetched if self._in_batches else None


def fetches_batches(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that no subclass has outdated with a `__getitem__` of its own."""
    for kind in type(unwrapped(dataset)[0]).__mro__:
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            return callable(vars(kind).get("__getitems__"))
    return False
