"""Splits over a map-style Dataset, read here or in the workers of a torch DataLoader."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from dtrain import log
from dtrain.cluster.local import Cluster
from dtrain.data import datasets
from dtrain.data.cache.sample_cache import Cache
from dtrain.data.cache.stages import NotFixed, Stages, divide, own_steps
from dtrain.data.fingerprint import fingerprints
from dtrain.data.known_sets import Arrays, KnownSet
from dtrain.data.order import Plan, Rows, Share
from dtrain.data.reading.packing import Packed
from dtrain.data.reading.pipeline import Pass, Pipeline, SampleReader
from dtrain.data.reading.workers import Workers, start_method
from dtrain.data.rng.own_generators import OwnGenerators
from dtrain.data.rng.seeds import Seeds
from dtrain.data.sampler import set_epoch
from dtrain.data.splits.base import Batch, Placement, Remedy
from dtrain.data.splits.columns import ColumnRows, Columns, arrays_of
from dtrain.data.splits.indexed import Indexed
from dtrain.data.splits.memory import in_blocks
from dtrain.errors import Error
from dtrain.utils import nests, seeding

# A worker loads quick, small steps several at a time, up to these, which spreads the cost of handing them over.
BUNDLE_SECONDS, BUNDLE_BYTES, BUNDLE_STEPS = 0.01, 1 << 21, 16


class _Request(NamedTuple):
    """For this rank's part of one step."""

    epoch: int
    rows: list[int]
    seeds: Seeds
    share: Share


class _Fetcher(Dataset[Any]):
    """Loads the passes of a step, or for a worker those of several, with how many are best asked for at a time."""

    def __init__(self, source: Any, dataset: Any, pipeline: Pipeline, own: OwnGenerators) -> None:
        self.dataset, self._pipeline, self._own = dataset, pipeline, own
        self.read_from(source)

    def read_from(self, source: Any) -> None:
        remaining = replace(self._pipeline, transform=None) if isinstance(source, Cache) else self._pipeline
        self.source, self.reader = source, SampleReader(remaining, self._own)

    def passes(self, request: _Request) -> list[Pass]:
        epoch, rows, seeds, share = request
        if set_epoch(epoch, self.source) and self._own.found and self._own.search():  # it has replaced one
            self.reader.seeder.expect(())
        if isinstance(self.source, Cache) and (passes := self.source.passes(rows, share)) is not None:
            return passes
        return self.reader.passes(self.source, rows, seeds, share)

    def __getitem__(self, requests: list[_Request]) -> tuple[list[list[Pass]], int] | Error:
        start = perf_counter()
        try:
            steps = [self.passes(request) for request in requests]
        except Error as error:  # raised in a worker, it would reach the user inside a traceback
            return error
        size = sum(tensor.numel() * tensor.element_size() for inputs, _ in steps[0] for tensor in nests.tensors(inputs))
        seconds = (perf_counter() - start) / len(steps)
        return steps, max(1, int(min(BUNDLE_SECONDS / seconds, BUNDLE_BYTES / (size + 1), BUNDLE_STEPS)))


def _start_worker(prepare: Callable[[int], Any] | None, number: int) -> None:
    """Have `get_worker_info().dataset` be the user's own set, and call their `worker_init_fn`."""
    info: Any = get_worker_info()
    fetcher = info.dataset
    object.__setattr__(info, "dataset", fetcher.dataset)  # it is frozen
    if prepare is not None:
        prepare(number)
        if isinstance(fetcher.source, Cache) and not fetcher.source.is_current(number):
            fetcher.read_from(fetcher.dataset)


@dataclass
class _Requests:
    """The loader's sampler. It is pointed at each new epoch, so that the workers can stay."""

    pending: Iterator[_Request] = field(default_factory=lambda: iter(()))
    at_a_time: int = 1

    def __iter__(self) -> Iterator[list[_Request]]:
        while bundle := list(islice(self.pending, self.at_a_time)):
            yield bundle


class DatasetSplit(Indexed):
    """With `of_arrays`, the set is what `arrays_of` takes, and needs a transform or a collate function."""

    def __init__(self, dataset: Any, training: bool, pipeline: Pipeline, of_arrays: bool = False) -> None:
        super().__init__(0 if of_arrays else len(dataset), training, pipeline)
        self.dataset, self.of_arrays = dataset, of_arrays
        self.worker_options: dict[str, Any] = {}  # those of the user's DataLoader
        self.own_workers = 0  # those that the loader's `worker_init_fn` was written for
        self._known = KnownSet(dataset, pipeline)
        self._arrays: Arrays | None = None
        self._generators = pipeline.own_generators(None if of_arrays else dataset)
        self._fetcher = self._plain_fetcher()
        self._cache: Cache | None = None
        self._lengths: np.ndarray | None = None  # of a validation set's samples
        self._requests = _Requests()
        self._loader: DataLoader[Any] | None = None
        self._workers = Workers()
        if of_arrays:
            self._look_again()

    def _plain_fetcher(self) -> _Fetcher:
        return _Fetcher(self.dataset, self.dataset, self.pipeline, self._generators)

    @property
    def _worker_count(self) -> int:
        return self.placement.workers or self.own_workers

    @property
    def _is_prepared(self) -> bool:
        """Whether it is read in workers that the user's function sets up, which may do anything to the set."""
        return bool(self._worker_count and self.worker_options.get("worker_init_fn"))

    def _present_arrays(self) -> Arrays | None:
        if self.of_arrays:
            return Arrays(*arrays_of(self.dataset), None, self.pipeline.transform)
        return None if self._is_prepared else self._known.arrays()

    def _takes_whole_batches(self, arrays: Arrays | None) -> bool:
        return arrays is not None and not (arrays.transform or self.pipeline.collate or self.pipeline.length)

    def _present_columns(self) -> Columns | None:
        self._arrays = arrays = self._present_arrays()
        if arrays is None:
            return None
        device = self.placement.device if self._takes_whole_batches(arrays) else seeding.CPU
        return Columns(arrays.arrays, arrays.rows, device, arrays.decode, self._columns)

    def use_cache(self, name: str | None) -> None:
        self._cache, cluster = None, self.placement.cluster
        if name is None or not self.size or all(cluster.exchange(self._present_arrays() is not None)):
            return
        stages, why = self._stages()
        if all(cluster.exchange(stages is not None)) and stages:
            self._cache = Cache(self.dataset, stages, self.pipeline, name, cluster)
        else:
            log.data.warning("cache has no effect on the %s split: %s.", name, why or "another rank's is random")

    def _stages(self) -> tuple[Stages | None, str]:
        """Or why it has none."""
        try:
            return divide(self.dataset, self.pipeline.transform), ""
        except NotFixed as why:
            return None, str(why)
        except Exception as error:  # it may need its `worker_init_fn`. If not, training raises this when it meets it.
            return None, f"reading a sample outside the loader raised {type(error).__name__} ({error})"

    def remedies(self) -> list[Remedy]:
        if self._takes_whole_batches(arrays := self._present_arrays()):
            return []
        found, workers, cores = list[Remedy](), self.placement.workers, min(torch.get_num_threads(), 16)
        if self._cache is None and arrays is None and self._stages()[0]:
            found.append(({"cache": True}, "set cache = true to read and decode each sample only once"))
        for count in sorted({0, 1, cores // 2, cores} - {workers}, reverse=True):
            words = f"set num_workers = {count} to read beside training" if count == cores > workers else ""
            found.append(({"num_workers": count}, words))
        return found

    def plan(self, epoch: int, cluster: Cluster | None = None) -> Plan:
        """Validation goes from the longest sample to the shortest."""
        plan = super().plan(epoch, cluster)
        if self.training or self.pipeline.length is None or self._makes_batches or not len(plan):
            return plan
        if self._lengths is None:
            self._choose_fetcher()
            read = partial(self._fetcher.reader.lengths, self._fetcher.source)
            self._lengths = np.concatenate([read(one.rows, one.seeds) for one in self._requested(plan, 0, 0)])
        return replace(plan, rows=plan.rows[np.argsort(-self._lengths, kind="stable")])

    def _look_again(self) -> None:
        before = self.size
        super()._look_again()
        if self._columns is None:
            self.size = len(self.dataset)
        if self.size != before:
            self._lengths = None
            self._drop_cache()

    def _drop_cache(self) -> None:
        if self._cache is not None:
            log.data.warning("A Dataset or its transform has changed during the run, so its cache is no longer used.")
        self._cache = None

    def _choose_fetcher(self) -> None:
        """For the cache, the set's arrays or its samples."""
        source, pipeline = self.dataset if self._cache is None else self._cache, self.pipeline
        if self._columns is not None and self._arrays is not None:
            source, pipeline = ColumnRows(self._columns), replace(pipeline, transform=self._arrays.transform)
        if source is not self._fetcher.source:
            self._end_workers()
            self._fetcher = _Fetcher(source, self.dataset, pipeline, self._generators)

    def _batches(self, plan: Plan, first: int, epoch: int, peeking: bool = False) -> Generator[Batch, None, None]:
        if self._columns is not None and self._takes_whole_batches(self._arrays):
            yield from in_blocks(self, self._columns, plan, first, epoch)
            return
        if self._cache is not None and not peeking and not self._cache.is_current(epoch):
            self._drop_cache()
        if self._cache is None or not peeking:
            self._choose_fetcher()
        fetcher, requests = self._fetcher, self._requested(plan, first, epoch)
        fetcher.reader.seeder.search_again()
        here = not self._worker_count or (peeking and not self._is_prepared)
        here = here or (isinstance(fetcher.source, Cache) and fetcher.source.has_batches(plan.rows))
        loaded = (fetcher.passes(request) for request in requests) if here else self._in_workers(requests)
        with closing(_copied_ahead(loaded, self.placement.device)) as arriving:
            for (start, end), passes in zip(pairwise(map(int, plan.bounds[first:])), arriving, strict=True):
                ready = [(self.finished(inputs, rows, epoch), len(rows)) for inputs, rows in passes]
                yield Batch(ready, end - start, end == len(plan.rows))

    def _requested(self, plan: Plan, first: int, epoch: int) -> Iterator[_Request]:
        seeds, share = self.seeds(epoch), self.share(plan.usual)
        for start, end in pairwise(map(int, plan.bounds[first:])):
            yield _Request(epoch, plan.rows[start:end].tolist(), seeds.part(start, end), share)

    def _in_workers(self, requests: Iterator[_Request]) -> Iterator[Any]:
        """Each reading has new workers, with the set as it is then, unless the user's loader keeps its own."""
        if not self.worker_options.get("persistent_workers"):
            self._end_workers()
        if self._loader is None:
            self._generators.search()  # so that no worker has to go through the large containers
            options = dict(self.worker_options)
            options["worker_init_fn"] = partial(_start_worker, options.get("worker_init_fn"))
            options["multiprocessing_context"] = start_method(options.get("multiprocessing_context"))
            self._loader = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._requests,
                collate_fn=Packed,
                num_workers=self._worker_count,
                pin_memory=self.placement.device.type == "cuda",
                generator=torch.Generator(),  # or it would draw from training's stream
                **options,
            )
        self._requests.pending = requests
        for bundle in self._workers.iterate(self._loader):
            if isinstance(bundle, Error):
                raise bundle
            steps, self._requests.at_a_time = bundle
            yield from steps

    def _content(self) -> fingerprints.Fingerprint:
        if self.of_arrays:
            return fingerprints.of_arrays(*arrays_of(self.dataset))
        inner, rows = datasets.unwrapped(self.dataset)
        if (listing := datasets.listing_of(inner)) is not None:
            found = fingerprints.of_files(listing)
        else:
            # A file that a set opens on first use must not be open when workers are forked.
            tried = datasets.copied(inner) if self._worker_count else inner
            is_held = type(inner) in (list, tuple)
            read = None if self._is_prepared or is_held else partial(self._some_samples, tried, rows)
            found = fingerprints.of_source(self.name, tried, len(inner), read, inner)
        found.add("the Subset's list of indices", rows)
        return found

    def _some_samples(self, dataset: Any, rows: Rows | None, turn: int) -> list[Any]:
        """Without their inputs, if the set has a transform of its own."""
        chosen = np.arange(len(dataset)) if rows is None else rows
        places = datasets.spread(len(chosen), 5)
        self._generators.search()
        with seeding.RngStream(turn, self._generators.rngs):
            set_epoch(0, dataset)
            samples = [
                datasets.sample_at(dataset, int(chosen[place])) for place in places[::2] + places[1::2][: 2 * turn]
            ]
        return [nests.map_input(lambda _: None, sample) for sample in samples] if own_steps(dataset) else samples

    def connect(self, placement: Placement) -> None:
        self.close()
        super().connect(placement)

    def close(self) -> None:
        self._end_workers()
        self._fetcher, self._cache, self._lengths = self._plain_fetcher(), None, None

    def _end_workers(self) -> None:
        self._loader = None
        self._workers.close()


def _copied_ahead(loaded: Iterator[Any], device: torch.device) -> Generator[Any, None, None]:
    """On CUDA, copy on a stream of its own, beside the compute that is still queued for the step before."""
    if device.type != "cuda":
        yield from loaded
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    for passes in loaded:
        with torch.cuda.stream(copying):
            passes = nests.map_tensors(lambda tensor: tensor.to(device, non_blocking=True), passes)
        computing.wait_stream(copying)
        for tensor in nests.tensors(passes):
            tensor.record_stream(computing)
        yield passes
