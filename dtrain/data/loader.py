"""Splits over a map-style Dataset, read here or in the workers of a torch DataLoader."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from dtrain import log, nests
from dtrain.cluster.local import Cluster
from dtrain.data import datasets
from dtrain.data.cache import Cache
from dtrain.data.indexed import Indexed
from dtrain.data.known_sets import KnownSet
from dtrain.data.memory import Columns, in_blocks
from dtrain.data.order import Plan, Share
from dtrain.data.packing import Packed
from dtrain.data.pipeline import Pass, Pipeline, SampleReader
from dtrain.data.sampler import set_epoch
from dtrain.data.seeds import Seeds
from dtrain.data.split import Batch, Placement, Remedy
from dtrain.data.stages import NotFixed, divide
from dtrain.data.workers import Workers, start_method
from dtrain.errors import Error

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

    def __init__(self, source: Any, dataset: Any, pipeline: Pipeline) -> None:
        self.source, remaining = source, replace(pipeline, transform=None) if isinstance(source, Cache) else pipeline
        self.reader = SampleReader(remaining, (dataset, pipeline))

    def passes(self, request: _Request) -> list[Pass]:
        epoch, rows, seeds, share = request
        if set_epoch(epoch, self.source) and self.reader.seeder.has_own:  # which it may have replaced
            self.reader.seeder.look_again()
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


@dataclass
class _Requests:
    """The loader's sampler. It is pointed at each new epoch, so that the workers can stay."""

    pending: Iterator[_Request] = field(default_factory=lambda: iter(()))
    at_a_time: int = 1

    def __iter__(self) -> Iterator[list[_Request]]:
        while bundle := list(islice(self.pending, self.at_a_time)):
            yield bundle


class DatasetSplit(Indexed):
    def __init__(self, dataset: Any, training: bool, pipeline: Pipeline) -> None:
        super().__init__(len(dataset), training, pipeline)
        self.dataset = dataset
        self.worker_options: dict[str, Any] = {}  # those of the user's DataLoader
        self._known, self._fetcher = KnownSet(dataset, pipeline), _Fetcher(dataset, dataset, pipeline)
        self._cache: Cache | None = None
        self._lengths: np.ndarray | None = None  # of a validation set's samples
        self._requests = _Requests()
        self._loader: DataLoader[Any] | None = None
        self._workers = Workers()

    def use_cache(self, name: str | None) -> None:
        self._cache, cluster = None, self.placement.cluster
        if name is None or not self.size or all(cluster.exchange(isinstance(self._known.source(), Columns))):
            return
        stages, why = None, "another rank's is random"
        try:
            stages = divide(self.dataset, self.pipeline.transform)
        except NotFixed as error:
            why = str(error)
        if all(cluster.exchange(stages is not None)) and stages:
            self._cache = Cache(self.dataset, stages, self.pipeline, name, cluster)
        else:
            log.data.warning("cache has no effect on the %s split: %s.", name, why)

    def remedies(self) -> list[Remedy]:
        if isinstance(self._known.source(), Columns):
            return []
        found, workers, cores = list[Remedy](), self.placement.workers, min(torch.get_num_threads(), 16)
        if self._cache is None:
            with suppress(Exception):  # NotFixed, or a fault that training has yet to meet
                divide(self.dataset, self.pipeline.transform)
                found.append(({"cache": True}, "set cache = true to read and decode each sample only once"))
        for count in sorted({0, 1, cores // 2, cores} - {workers}, reverse=True):
            most = count == cores > workers
            found.append(({"num_workers": count}, f"set num_workers = {count} to read beside training" * most))
        return found

    def plan(self, epoch: int, cluster: Cluster | None = None) -> Plan:
        """Validation goes from the longest sample to the shortest."""
        plan = super().plan(epoch, cluster)
        if self.training or self.pipeline.length is None or self._makes_batches or not len(plan):
            return plan
        if self._lengths is None:
            read = partial(self._fetcher.reader.lengths, self._fetcher.source)
            self._lengths = np.concatenate([read(one.rows, one.seeds) for one in self._requested(plan, 0, 0)])
        return replace(plan, rows=plan.rows[np.argsort(-self._lengths, kind="stable")])

    def _look_again(self) -> None:
        if len(self.dataset) != self.size:
            self.size, self._lengths = len(self.dataset), None
            self._drop_cache()

    def _drop_cache(self) -> None:
        if self._cache is not None:
            log.data.warning("A Dataset or its transform has changed during the run, so its cache is no longer used.")
        self._cache = None

    def _source(self, epoch: int) -> Any:
        """What to read this time: the cache, whole tensors, or the samples."""
        if self._cache is not None and not self._cache.is_current(epoch):
            self._drop_cache()
        return self._known.source() if self._cache is None else self._cache

    def _batches(self, plan: Plan, first: int, epoch: int, peeking: bool = False) -> Generator[Batch, None, None]:
        source = self._fetcher.source if peeking else self._source(epoch)
        if isinstance(source, Columns):
            source.place(self.placement.device)
            yield from in_blocks(self, source, plan, first, epoch)
            return
        if source is not self._fetcher.source:
            self._end_workers()
            self._fetcher = _Fetcher(source, self.dataset, self.pipeline)
        self._fetcher.reader.seeder.look_again()
        requests = self._requested(plan, first, epoch)
        # A set may need what its `worker_init_fn` sets up.
        here = not self.placement.workers or (peeking and not self.worker_options.get("worker_init_fn"))
        here = here or (isinstance(source, Cache) and source.has_batches(plan.rows))
        loaded = (self._fetcher.passes(request) for request in requests) if here else self._in_workers(requests)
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
            options = dict(self.worker_options)
            options["multiprocessing_context"] = start_method(options.get("multiprocessing_context"))
            self._loader = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._requests,
                collate_fn=Packed,
                num_workers=self.placement.workers,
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

    def _content(self) -> str:
        return datasets.fingerprint_of(self.dataset)

    def connect(self, placement: Placement) -> None:
        self.close()
        super().connect(placement)

    def close(self) -> None:
        self._end_workers()
        self._fetcher, self._cache, self._lengths = _Fetcher(self.dataset, self.dataset, self.pipeline), None, None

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
