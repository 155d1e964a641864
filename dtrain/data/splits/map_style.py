"""MapStyleSplit: the split for a map-style Dataset. A sample's way to `step` begins in its `read`."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise, tee
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain import log
from dtrain.cluster.devices import has_streams
from dtrain.cluster.local import Cluster
from dtrain.data import datasets
from dtrain.data.cache.sample_cache import SampleCache
from dtrain.data.cache.stages import NotCacheable, Stages, dataset_steps, divide_into_stages
from dtrain.data.fingerprint import fingerprints
from dtrain.data.known_sets import ArrayView, KnownDataset
from dtrain.data.order import EpochPlan, Indices, Piece, RankShare
from dtrain.data.placement import Placement, prefetch
from dtrain.data.reading.pipeline import Pass, Pipeline, SampleReader
from dtrain.data.reading.worker_pool import WorkerPool
from dtrain.data.rng.generator_finder import GeneratorFinder
from dtrain.data.rng.seeds import Seeds
from dtrain.data.splits.base import Batch, Speedup
from dtrain.data.splits.columns import Columns, ColumnsDataset, extract_arrays
from dtrain.data.splits.indexed import IndexedSplit
from dtrain.data.splits.memory import slice_batches, slice_pieces
from dtrain.utils import nests, seeding

_MAX_ADVISED_WORKERS = 16


class StepRequest(NamedTuple):
    """All that is needed to load one rank's part of one step, in any process."""

    epoch: int
    indices: list[int]  # of the step's samples, over all ranks
    seeds: Seeds  # one for each index
    share: RankShare


class MapStyleSplit(IndexedSplit):
    """Reads a map-style Dataset sample by sample, in this process or in loader workers.

    With `from_arrays`, the dataset is anything that `extract_arrays` takes, and has a transform or a collate function.
    """

    def __init__(self, dataset: Any, training: bool, pipeline: Pipeline, from_arrays: bool = False) -> None:
        super().__init__(0 if from_arrays else len(dataset), training, pipeline)
        self.dataset = dataset
        self.from_arrays = from_arrays
        self.worker_options: dict[str, Any] = {}  # those of the user's DataLoader
        self.required_workers = 0  # the number that the DataLoader's `worker_init_fn` was written for
        self._known_dataset = KnownDataset(dataset, pipeline)
        self._array_view: ArrayView | None = None
        self._generators = pipeline.generator_finder(None if from_arrays else dataset)
        self._loader = StepLoader(dataset, dataset, pipeline, self._generators)
        self._cache: SampleCache | None = None
        self._sample_lengths: np.ndarray | None = None  # of a validation set
        self._pool = WorkerPool()
        if from_arrays:
            self.refresh()

    # From indices to batches

    def load_batches(
        self, plan: EpochPlan, first_step: int, epoch: int, peeking: bool = False
    ) -> Generator[Batch, None, None]:
        if self._columns is not None and self._can_slice_batches(self._array_view):
            yield from slice_batches(self, self._columns, plan, first_step, epoch)
            return
        loader = self._prepare_loader(epoch, peeking)

        # 1. The indices and the seeds of each step.
        requests = self._step_requests(plan, first_step, epoch)

        # 2. Read, transform and collate the samples. A worker calls the same `loader.load`.
        if self._should_use_workers(plan.indices, peeking):
            steps = self._load_in_workers(requests)
        else:
            steps = (loader.load(request) for request in requests)

        # 3. Move each pass to the device, normalize it and augment it.
        step_bounds = pairwise(map(int, plan.bounds[first_step:]))
        with closing(prefetch(steps, self.placement.device)) as prefetched:
            for (start, end), collated_passes in zip(step_bounds, prefetched, strict=True):
                passes = [
                    (self.pipeline.finish_pass(collated, indices, epoch, self.placement), len(indices))
                    for collated, indices in collated_passes
                ]
                yield Batch(passes, samples=end - start, last=end == len(plan.indices))

    def load_pieces(self, pieces: Iterator[Piece], epoch: int, peeking: bool) -> Generator[Any, None, None]:
        if self._columns is not None and self._can_slice_batches(self._array_view):
            yield from slice_pieces(self, self._columns, pieces, epoch)
            return
        loader = self._prepare_loader(epoch, peeking)
        pieces, ahead = tee(pieces)
        seeds = self.epoch_seeds(epoch)
        requests = (
            StepRequest(epoch, indices.tolist(), seeds.slice(start, start + len(indices)), RankShare(len(indices)))
            for start, indices in ahead
        )
        if self._worker_count and self._should_use_workers(self.ordering(0), peeking):
            steps = self._load_in_workers(requests)
        else:
            steps = (loader.load(request) for request in requests)
        with closing(prefetch(steps, self.placement.device)) as prefetched:
            for piece, ((collated, _),) in zip(pieces, prefetched, strict=True):
                yield self.pipeline.finish_pass(collated, piece.positions, epoch, self.placement)

    def _step_requests(self, plan: EpochPlan, first_step: int, epoch: int) -> Iterator[StepRequest]:
        seeds = self.epoch_seeds(epoch)
        share = self.rank_share(plan.full_size)
        for start, end in pairwise(map(int, plan.bounds[first_step:])):
            yield StepRequest(epoch, plan.indices[start:end].tolist(), seeds.slice(start, end), share)

    def _prepare_loader(self, epoch: int, peeking: bool) -> "StepLoader":
        """Bring the loader up to date with the dataset. A peek neither checks the cache nor begins to use it."""
        if self._cache is None:
            self._choose_source()
        elif not peeking:
            if not self._cache.is_current(epoch):
                self._drop_cache()
            self._choose_source()
        self._loader.reader.seeder.invalidate_search()
        return self._loader

    def _choose_source(self) -> None:
        """Point the loader at the dataset's arrays if it has any, or else at the cache, or else at the dataset."""
        pipeline = self.pipeline
        if self._columns is not None and self._array_view is not None:
            source: Any = ColumnsDataset(self._columns)
            pipeline = replace(pipeline, transform=self._array_view.transform)
        elif self._cache is not None:
            source = self._cache
        else:
            source = self.dataset
        if source is not self._loader.source:
            self._pool.close()
            self._loader = StepLoader(source, self.dataset, pipeline, self._generators)

    # Workers

    @property
    def _worker_count(self) -> int:
        return self.placement.workers or self.required_workers

    @property
    def _uses_worker_init(self) -> bool:
        """Whether samples are read in workers that the user's function sets up. It may do anything to the dataset."""
        return bool(self._worker_count and self.worker_options.get("worker_init_fn"))

    def _should_use_workers(self, indices: Indices, peeking: bool) -> bool:
        if not self._worker_count or (peeking and not self._uses_worker_init):
            return False
        source = self._loader.source
        return not (isinstance(source, SampleCache) and source.has_batches(indices))

    def _load_in_workers(self, requests: Iterator[StepRequest]) -> Iterator[list[Pass]]:
        """Load the steps in new workers, which see the dataset as it is now, unless the user's DataLoader keeps its."""
        if not self.worker_options.get("persistent_workers"):
            self._pool.close()
        if not self._pool.is_open:
            self._generators.search()  # so that no worker has to go through the large containers
            pin_memory = has_streams(self.placement.device)
            self._pool.open(self._loader, self._worker_count, pin_memory, self.worker_options)
        yield from self._pool.load(requests)

    # Datasets whose samples lie in arrays

    def _current_array_view(self) -> ArrayView | None:
        if self.from_arrays:
            return ArrayView(*extract_arrays(self.dataset), decode=None, transform=self.pipeline.transform)
        return None if self._uses_worker_init else self._known_dataset.as_arrays()

    def _can_slice_batches(self, view: ArrayView | None) -> bool:
        """Whether batches can be sliced from arrays, because no function has to see single samples."""
        return view is not None and not (view.transform or self.pipeline.collate or self.pipeline.length)

    def _current_columns(self) -> Columns | None:
        view = self._current_array_view()
        self._array_view = view
        if view is None:
            return None
        device = self.placement.arrays_device if self._can_slice_batches(view) else seeding.CPU
        return Columns(view.arrays, view.indices, device, view.decode, previous=self._columns)

    # The cache

    def use_cache(self, name: str | None) -> None:
        self._cache = None
        cluster = self.placement.cluster
        if name is None or not self.size:
            return
        if all(cluster.all_gather(self._current_array_view() is not None)):  # the samples are in memory already
            return
        stages, reason = self._cacheable_stages()
        if all(cluster.all_gather(stages is not None)) and stages:
            self._cache = SampleCache(self.dataset, stages, self.pipeline, name, cluster)
        else:
            log.data.warning("cache has no effect on the %s split: %s.", name, reason or "another rank's is random")

    def _cacheable_stages(self) -> tuple[Stages | None, str]:
        """Return the stages in which samples can be cached, or None and the reason why they cannot be."""
        try:
            return divide_into_stages(self.dataset, self.pipeline.transform), ""
        except NotCacheable as reason:
            return None, str(reason)
        except Exception as error:  # it may need its `worker_init_fn`. If not, training raises this when it meets it.
            return None, f"reading a sample outside the loader raised {type(error).__name__} ({error})"

    def _drop_cache(self) -> None:
        if self._cache is not None:
            log.data.warning("A Dataset or its transform has changed during the run, so its cache is no longer used.")
        self._cache = None

    # The rest of IndexedSplit's interface

    def plan(self, epoch: int, cluster: Cluster | None = None) -> EpochPlan:
        """Plan an epoch. Given a `length` function, validation goes from the longest sample to the shortest."""
        plan = super().plan(epoch, cluster)
        if self.training or self.pipeline.length is None or self._sampler_makes_batches or not len(plan):
            return plan
        if self._sample_lengths is None:
            self._choose_source()
            lengths = [self._loader.load_lengths(request) for request in self._step_requests(plan, 0, 0)]
            self._sample_lengths = np.concatenate(lengths)
        return replace(plan, indices=plan.indices[np.argsort(-self._sample_lengths, kind="stable")])

    def refresh(self) -> None:
        old_size = self.size
        super().refresh()
        if self._columns is None:
            self.size = len(self.dataset)
        if self.size != old_size:
            self._sample_lengths = None
            self._drop_cache()

    def speedups(self) -> list[Speedup]:
        view = self._current_array_view()
        if self._can_slice_batches(view):
            return []
        speedups = []
        workers = self.placement.workers
        cores = min(torch.get_num_threads(), _MAX_ADVISED_WORKERS)
        if self._cache is None and view is None and self._cacheable_stages()[0]:
            speedups.append(Speedup({"cache": True}, "set cache = true to read and decode each sample only once"))
        for count in sorted({0, 1, cores // 2, cores} - {workers}, reverse=True):
            advice = f"set num_workers = {count} to read beside training" if count == cores > workers else ""
            speedups.append(Speedup({"num_workers": count}, advice))
        return speedups

    def _fingerprint_content(self) -> fingerprints.Fingerprint:
        if self.from_arrays:
            return fingerprints.from_arrays(*extract_arrays(self.dataset))
        inner, indices = datasets.unwrap_subsets(self.dataset)
        if (listing := datasets.file_listing(inner)) is not None:
            fingerprint = fingerprints.from_files(listing)
        else:
            # A file that a dataset opens on first use must not be open when workers are forked.
            probed = datasets.shallow_copy(inner) if self._worker_count else inner
            skip_samples = self._uses_worker_init or type(inner) in (list, tuple)
            read_samples = None if skip_samples else partial(self._fingerprint_samples, probed, indices)
            fingerprint = fingerprints.from_dataset(self.name, probed, len(inner), read_samples, original=inner)
        fingerprint.add("the Subset's list of indices", indices)
        return fingerprint

    def _fingerprint_samples(self, dataset: Any, indices: Indices | None, trial: int) -> list[Any]:
        """Read three samples in trial 0, and two more in trial 1. Inputs that the dataset transforms are left out."""
        in_use = np.arange(len(dataset)) if indices is None else indices
        spaced = datasets.evenly_spaced_indices(len(in_use), 5)
        positions = spaced[::2] if trial == 0 else spaced[::2] + spaced[1::2]
        self._generators.search()
        with seeding.RngStream(trial, self._generators.rngs):
            datasets.set_epoch(0, dataset)
            samples = [datasets.fetch_sample(dataset, int(in_use[position])) for position in positions]
        if dataset_steps(dataset):
            return [nests.map_input(lambda _: None, sample) for sample in samples]
        return samples

    def connect(self, placement: Placement) -> None:
        self.close()
        super().connect(placement)

    def close(self) -> None:
        self._pool.close()
        self._loader = StepLoader(self.dataset, self.dataset, self.pipeline, self._generators)
        self._cache = None
        self._sample_lengths = None


class StepLoader:
    """Loads one rank's collated passes of any step. Each loader worker has a copy.

    Samples come from `source`, which is the user's `dataset`, or a cache or arrays that stand in for it.
    """

    def __init__(self, source: Any, dataset: Any, pipeline: Pipeline, generators: GeneratorFinder) -> None:
        self.dataset = dataset
        self._pipeline = pipeline
        self._generators = generators
        self._set_source(source)

    def load(self, request: StepRequest) -> list[Pass]:
        """Return the passes of the requested step, on the CPU."""
        epoch, indices, seeds, share = request
        # A dataset's `set_epoch` may replace its generators.
        if datasets.set_epoch(epoch, self.source) and self._generators.found and self._generators.search():
            self.reader.seeder.update_seed_functions()
        if isinstance(self.source, SampleCache):
            passes = self.source.read_passes(indices, share)
            if passes is not None:
                return passes
        return self.reader.read_passes(self.source, indices, seeds, share)

    def load_lengths(self, request: StepRequest) -> list[float]:
        """Return the length of each sample of the requested step."""
        return self.reader.read_lengths(self.source, request.indices, request.seeds)

    def after_worker_init(self, worker_id: int) -> None:
        """Stop using the cache in this worker, if the user's `worker_init_fn` has changed the dataset."""
        if isinstance(self.source, SampleCache) and not self.source.is_current(worker_id):
            self._set_source(self.dataset)

    def _set_source(self, source: Any) -> None:
        pipeline = self._pipeline
        if isinstance(source, SampleCache):  # its samples are transformed already
            pipeline = replace(pipeline, transform=None)
        self.source = source
        self.reader = SampleReader(pipeline, self._generators)
