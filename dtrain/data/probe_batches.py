"""Batches of any chosen samples, which probes make without disturbing the run's own reading."""

from contextlib import closing
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.data.mixtures.base import MixtureSplit
from dtrain.data.order import EpochPlan, Indices
from dtrain.data.placement import Placement
from dtrain.data.reading.collate import Uncollated, stack_samples
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.rng.generator_finder import GeneratorFinder
from dtrain.data.splits.base import Split
from dtrain.data.splits.indexed import IndexedSplit
from dtrain.data.splits.map_style import MapStyleSplit
from dtrain.data.splits.memory import TensorSplit
from dtrain.data.splits.stream import StreamSplit
from dtrain.utils import nests, seeding


@dataclass
class ProbeBatches:
    """Reads a batch's samples once, and collates any of them. No other rank is needed, and no later read affected."""

    split: Split

    @property
    def is_divisible(self) -> bool:
        """Whether a batch can be taken apart into samples. That of a source that makes its own batches cannot."""
        if isinstance(self.split, MixtureSplit):
            return all(source.is_divisible for source in self._sources)
        return not (isinstance(self.split, StreamSplit) and self.split.batched)

    def read(self, number: int) -> Indices:
        """Read a batch of the first epoch, and return its indices. Of a stream it is always the first batch."""
        if isinstance(self.split, MixtureSplit):
            self._source_indices = [source.read(number) for source in self._sources]
            return np.arange(self.split.probe_rows())
        if not self.is_divisible:
            return np.arange(nests.count_samples(self._stream_start))
        if isinstance(self.split, StreamSplit):
            indices = np.arange(len(self._stream_start))
            source = _clone(self._stream_start)
        else:
            indices = self._batch_indices(number)
            source = getattr(self.split, "dataset", None)
        if len(indices) and not isinstance(self.split, TensorSplit):
            samples = self._read_transformed(source, indices)
            self._samples_by_index = dict(zip(indices.tolist(), samples, strict=True))
        return indices

    def make_pass(self, indices: Indices, seed: int) -> Any:
        """Make a pass of some of the samples that were last read. The `seed` is for what the collate function draws."""
        split = self.split
        if isinstance(split, MixtureSplit):
            return split.probe_pass(indices, seed, partial(self._make_source_pass, seed))
        if not self.is_divisible:
            return _clone(self._stream_start)
        if isinstance(split, TensorSplit):
            single_rank = copy(split)
            single_rank.placement = replace(split.placement, cluster=Cluster(), accumulate=1, valid_passes=1)
            single_rank.refresh()  # or it would read ahead in the arrays of the epoch that is under way
            return _load_one_pass(single_rank, indices)
        with seeding.fork_rng(split.placement.device), seeding.RngStream(seed, self._collate_generators.rngs):
            samples = _clone([self._samples_by_index[index] for index in indices.tolist()])
            collate = split.pipeline.collate or stack_samples
            return split.pipeline.finish_pass(collate(samples), indices.tolist(), 0, split.placement)

    @cached_property
    def _collate_generators(self) -> GeneratorFinder:
        return GeneratorFinder({"collate": self.split.pipeline.collate})

    @cached_property
    def _sources(self) -> list["ProbeBatches"]:
        assert isinstance(self.split, MixtureSplit)
        for feed in self.split.feeds:
            feed.release()  # a stream is about to be read, once
        return [ProbeBatches(feed.split) for feed in self.split.feeds]

    def _make_source_pass(self, seed: int, number: int, positions: Indices) -> Any:
        """Make a pass of the samples at these positions in one source's batch, which repeats if it is short."""
        return self._sources[number].make_pass(self._source_indices[number].take(positions, mode="wrap"), seed)

    def _batch_indices(self, number: int) -> Indices:
        """Return the indices of a batch, counting round and round the first epoch without a short last batch."""
        plan = self._plan
        steps = len(plan)
        if len(plan[steps - 1]) < plan.full_size:
            steps -= 1
        return plan[number % max(1, steps)]

    @cached_property
    def _plan(self) -> EpochPlan:
        assert isinstance(self.split, IndexedSplit)
        return self.split.plan(0, Cluster())

    @cached_property
    def _stream_start(self) -> Any:
        """A stream's first batch, or its samples. It is kept, since each read in mid-epoch makes the stream seek."""
        assert isinstance(self.split, StreamSplit)
        if self.split.batched:
            return self.split.peek()
        return [item for _, item in self.split.first_items(self.split.batch_size)]

    def _read_transformed(self, source: Any, indices: Indices) -> Any:
        """Read samples through a temporary split. It has a worker only where the dataset may need one to set it up."""
        split = self.split
        from_arrays = isinstance(split, MapStyleSplit) and split.from_arrays
        temporary = MapStyleSplit(source, True, Pipeline(split.pipeline.transform, Uncollated), from_arrays)
        if isinstance(split, MapStyleSplit):
            temporary.worker_options = split.worker_options
            temporary.required_workers = min(1, split.required_workers)
        temporary.connect(Placement(split.placement.seed, workers=min(1, split.placement.workers)))
        with closing(temporary):
            return _load_one_pass(temporary, indices).samples


def _load_one_pass(split: IndexedSplit, indices: Indices) -> Any:
    with closing(split.load_batches(EpochPlan.from_batches([indices]), 0, 0, peeking=True)) as batches:
        inputs, _ = next(batches).passes[0]
        return inputs


def _clone(nest: Any) -> Any:
    """Copy the tensors and arrays of a nest, since a collate function and `step` may work in place."""
    return nests.map_instances(np.ndarray, np.copy, nests.map_tensors(Tensor.clone, nest))
