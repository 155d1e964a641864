"""The stages between a dataset and `step`, in order.

`SampleReader.read_passes` seeds, reads, transforms and collates, on the CPU and perhaps in a worker.
`Pipeline.finish_pass` then moves to the device, normalizes and augments, in the training process.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtrain import log
from dtrain.data.datasets import fetch_sample, has_getitems
from dtrain.data.order import RankShare
from dtrain.data.placement import Placement
from dtrain.data.reading.collate import stack_samples
from dtrain.data.reading.lengths import own_passes_by_length, passes_by_length
from dtrain.data.rng.draws import Augment, apply_augmentations, sample_keys
from dtrain.data.rng.generator_finder import GeneratorFinder
from dtrain.data.rng.seeder import Seeder
from dtrain.data.rng.seeds import Seeds
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils import nests
from dtrain.utils.seeding import RngUseDetector

Pass = tuple[Any, list[int]]  # collated samples, and their indices

_PROBED_SAMPLES = 4  # so many are read twice, to see if they depend on a seed


class SampleReader:
    """Reads, transforms and collates samples as if every random generator were seeded for each sample.

    To save time only the generators that the data is seen to use are seeded, so a step may be read twice: see `Seeder`.
    With `read_once`, as for a stream, all are seeded, and the source is a dict of samples by index.
    """

    def __init__(self, pipeline: "Pipeline", generators: GeneratorFinder, read_once: bool = False) -> None:
        self.seeder = Seeder(generators, seed_all=read_once)
        self._transform = pipeline.transform
        self._collate = pipeline.collate or stack_samples
        self._length = pipeline.length
        self._runs_user_code = not read_once or bool(pipeline.transform or pipeline.collate)
        self._needs_probe = not read_once
        self._use_getitems: bool | None = None  # whether the dataset may be asked for many samples at once
        self._warned_of_random_batch = False

    def read_passes(self, source: Any, indices: list[int], seeds: Seeds, share: RankShare) -> list[Pass]:
        """Return one rank's collated passes of the step with these `indices`. `source[index]` is a sample."""
        if not self._runs_user_code:
            return self._read_and_collate(source, indices, seeds, share)
        if self._needs_probe:
            self._probe_for_untracked_rng(source, indices)
        while True:
            with self.seeder.attempt():
                passes = self._read_and_collate(source, indices, seeds, share)
            if not self.seeder.must_retry:
                return passes

    def _read_and_collate(self, source: Any, indices: list[int], seeds: Seeds, share: RankShare) -> list[Pass]:
        if self._length is not None:
            return self._read_and_collate_by_length(source, indices, seeds, share)
        passes = []
        for start, end in share.pass_ranges(len(indices)):
            pass_indices = indices[start:end]
            samples = self._read_samples(source, pass_indices, seeds.slice(start, end))
            passes.append((self._collate(samples), pass_indices))
        return passes

    def _read_samples(self, source: Any, indices: list[int], seeds: Seeds) -> Any:
        """Return a list of transformed samples, or the ready batch that a dataset's `__getitems__` has made."""
        if type(source) is dict:
            fetched = [source[index] for index in indices]
        else:
            fetched = self._fetch_with_getitems(source, indices, seeds)
        if fetched is None:
            return list(self._seed_fetch_and_transform(source, indices, seeds))
        if self._transform is not None:
            return list(self._seed_fetch_and_transform(fetched, range(len(indices)), seeds))
        self.seeder.seed_for(seeds, len(indices) - 1)  # `collate` draws from where the last sample leaves off
        return fetched

    def _seed_fetch_and_transform(self, source: Any, indices: Sequence[int], seeds: Seeds) -> Iterator[Any]:
        """Yield each sample. This is a generator, in which a user's StopIteration is an error, and ends no epoch."""
        transform = self._transform
        prefers_getitems = has_getitems(source)
        for index in self.seeder.seed_before_each(indices, seeds):
            sample = fetch_sample(source, index) if prefers_getitems else source[index]
            if transform is not None:
                sample = nests.map_input(transform, sample)
            yield sample

    # Passes of like length

    def _read_and_collate_by_length(
        self, source: Any, indices: list[int], seeds: Seeds, share: RankShare
    ) -> list[Pass]:
        """Read only this rank's samples, unless all are at hand, and so can be dealt out by their lengths."""
        are_at_hand = type(source) in (list, tuple, dict) and self._transform is None
        if share.ranks == 1 or are_at_hand:
            samples = self._read_samples(source, indices, seeds)
            groups = passes_by_length(self._measure(samples), share)
        else:
            samples = {}  # by position in the step
            for start, end in share.pass_ranges(len(indices)):
                samples.update(
                    enumerate(self._read_samples(source, indices[start:end], seeds.slice(start, end)), start)
                )
            own = list(samples)
            own_groups = own_passes_by_length(self._measure(list(samples.values())), len(indices), share)
            groups = [[own[number] for number in group] for group in own_groups]
        passes = []
        for positions in groups:
            self.seeder.seed_for(seeds, positions[-1])
            collated = self._collate([samples[position] for position in positions])
            passes.append((collated, [indices[position] for position in positions]))
        return passes

    def read_lengths(self, source: Any, indices: list[int], seeds: Seeds) -> list[float]:
        """Return the length of each of these samples of a map-style dataset, after its transform."""
        if self._needs_probe:
            self._probe_for_untracked_rng(source, indices)
        while True:
            with self.seeder.attempt():
                lengths = self._measure(self._read_samples(source, indices, seeds))
            if not self.seeder.must_retry:
                return lengths

    def _measure(self, samples: list[Any]) -> list[float]:
        assert self._length is not None
        lengths = list(map(self._length, samples))
        try:
            return list(map(float, lengths))
        except (TypeError, ValueError):
            raise ConfigError(f"Data's length must give a number for a sample, not {lengths[0]!r:.60}.") from None

    # Datasets with `__getitems__`

    def _fetch_with_getitems(self, source: Any, indices: list[int], seeds: Seeds) -> Any:
        """Return the result of `__getitems__`, or None if the samples have to be fetched one by one.

        They do if `__getitems__` draws random numbers, which would then depend on the batch.
        """
        if self._use_getitems is None:
            self._use_getitems = has_getitems(source)
        if not self._use_getitems:
            return None
        # As long as the seeder seeds nothing, it sees any draw itself.
        with RngUseDetector(self.seeder.rngs if self.seeder.seeds_any else ()) as used:
            fetched = source.__getitems__(indices)
        is_list_of_samples = isinstance(fetched, list) and len(fetched) == len(indices)
        if is_list_of_samples:
            self._use_getitems = not used
        elif self._transform or self._length:  # they need samples, and this is a ready batch
            self._use_getitems = False
        elif used:
            return self._fetch_random_batch(source, indices, seeds)
        return fetched if self._use_getitems else None

    def _fetch_random_batch(self, source: Any, indices: list[int], seeds: Seeds) -> Any:
        """Fetch a ready batch under the seed of its first sample, since it cannot be made sample by sample."""
        if not self._warned_of_random_batch:
            self._warned_of_random_batch = True
            log.data.warning(
                "A Dataset's __getitems__ draws random numbers for a whole batch, so the result depends on the number"
                " of workers and on accumulate. To avoid that, return a list of samples."
            )
        self.seeder.seed_for(seeds, 0)
        return source.__getitems__(indices)

    # Randomness that the seeder cannot see

    def _probe_for_untracked_rng(self, source: Any, indices: list[int]) -> None:
        if self._uses_untracked_rng(source, indices[:_PROBED_SAMPLES]):
            self._use_getitems = False
            self.seeder.seed_all = True
            self.seeder.update_seed_functions()
        self._needs_probe = False

    def _uses_untracked_rng(self, source: Any, indices: list[int]) -> bool:
        """Whether samples depend on a generator without moving it, as with `torch.initial_seed` or `fork_rng`."""
        seeder_of_all = Seeder(self.seeder.generators, seed_all=True)
        try:
            as_seeded_now = self._digest_samples(source, indices, self.seeder)
            with_all_seeded = self._digest_samples(source, indices, seeder_of_all)
        except digest.DigestError:  # seeding all is always right
            return True
        return as_seeded_now != with_all_seeded

    def _digest_samples(self, source: Any, indices: list[int], seeder: Seeder) -> str:
        while True:
            with seeder.attempt():
                samples = []
                for index in seeder.seed_before_each(indices, Seeds(0, 0, len(indices))):
                    sample = fetch_sample(source, index)
                    samples.append(sample if self._transform is None else nests.map_input(self._transform, sample))
                result = digest.of_object(samples)
            if not seeder.must_retry:
                return result


@dataclass(frozen=True)
class Pipeline:
    """The functions that are applied to a split's samples and batches. `Data` describes each."""

    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    normalize: Callable[[Tensor], Tensor] | None = None
    augment: Sequence[Augment] = ()
    length: Callable[[Any], float] | None = None

    def finish_pass(self, collated: Any, indices: Sequence[int], epoch: int, placement: Placement) -> Any:
        """Turn collated samples into what `step` is given: on the device, normalized, and then augmented."""
        inputs = placement.to_device(collated)
        inputs = self.apply_normalize(inputs)
        if self.augment:
            keys = sample_keys(placement.to_device(torch.tensor(indices)), placement.seed, epoch)
            inputs = apply_augmentations(inputs, self.augment, keys)
        return placement.to_memory_format(inputs)

    def apply_normalize(self, batch: Any) -> Any:
        return batch if self.normalize is None else nests.map_input(self.normalize, batch)

    def generator_finder(self, dataset: Any = None) -> GeneratorFinder:
        """Return a finder of the random generators that reading `dataset` through this pipeline may draw from."""
        return GeneratorFinder(
            {"dataset": dataset, "transform": self.transform, "collate": self.collate, "length": self.length}
        )
