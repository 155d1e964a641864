"""Batches of any chosen training samples, made beside the run's own reading."""

from contextlib import ExitStack, closing
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.data.order import Plan, Rows
from dtrain.data.reading.collate import stacked
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.splits.base import Placement, Split
from dtrain.data.splits.indexed import Indexed
from dtrain.data.splits.loader import DatasetSplit
from dtrain.data.splits.memory import TensorSplit
from dtrain.data.splits.stream import StreamSplit
from dtrain.state import walker
from dtrain.utils import nests, seeding


class _Uncollated:
    """Carries samples through a split as they are."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples


@dataclass
class Samples:
    """Reads a batch's samples once, and collates any of them. No other rank is needed, and no later read affected."""

    split: Split

    @property
    def is_divisible(self) -> bool:
        """A source that makes its own batches is not."""
        return not (isinstance(self.split, StreamSplit) and self.split.batched)

    def read(self, number: int) -> Rows:
        """Read a batch of the first epoch, and return its rows. Of a stream it is always the first."""
        if not self.is_divisible:
            return np.arange(nests.count_samples(self._first_items))
        if isinstance(self.split, StreamSplit):
            rows, source = np.arange(len(self._first_items)), _copied(self._first_items)
        else:
            rows, source = self._rows(number), getattr(self.split, "dataset", None)
        if len(rows) and not isinstance(self.split, TensorSplit):
            self._by_row = dict(zip(rows.tolist(), self._transformed(source, rows), strict=True))
        return rows

    def collated(self, rows: Rows, seed: int) -> Any:
        """A pass over some of the rows that were last read. The `seed` is for what `collate` draws."""
        split = self.split
        if not self.is_divisible:
            return _copied(self._first_items)
        if isinstance(split, TensorSplit):
            alone = copy(split)
            alone.placement = replace(split.placement, cluster=Cluster(), accumulate=1)
            alone._look_again()  # or it would read ahead in the arrays of the epoch that is under way
            return _one_pass(alone, rows)
        with seeding.undisturbed(split.placement.device), ExitStack() as undo:
            seeding.seed(seed)
            for name, generator in walker.find({"collate": split.pipeline.collate}, seeding.GENERATORS).items():
                undo.callback(seeding.restore, generator, seeding.state_of(generator))
                seeding.reseed(generator, seeding.derive(seed, name))
            samples = _copied([self._by_row[row] for row in rows.tolist()])
            return split.finished((split.pipeline.collate or stacked)(samples), rows.tolist(), 0)

    def _rows(self, number: int) -> Rows:
        """A short last batch is left out."""
        plan = self._plan
        steps = len(plan) - 1 if len(plan[len(plan) - 1]) < plan.usual else len(plan)
        return plan[number % max(1, steps)]

    @cached_property
    def _plan(self) -> Plan:
        assert isinstance(self.split, Indexed)
        return self.split.plan(0, Cluster())

    @cached_property
    def _first_items(self) -> Any:
        """They are kept, since another reading in mid-epoch would have a stream find its place again."""
        assert isinstance(self.split, StreamSplit)
        if self.split.batched:
            return self.split.peek()
        return [item for _, item in self.split._first(self.split.batch_size)]

    @property
    def _is_of_arrays(self) -> bool:
        return isinstance(self.split, DatasetSplit) and self.split.of_arrays

    def _transformed(self, source: Any, rows: Rows) -> Any:
        """By a split of its own, which has a worker only where the set may need one to set it up."""
        own = DatasetSplit(source, True, Pipeline(self.split.pipeline.transform, _Uncollated), self._is_of_arrays)
        if isinstance(self.split, DatasetSplit):
            own.worker_options, own.own_workers = self.split.worker_options, min(1, self.split.own_workers)
        own.connect(Placement(self.split.placement.seed, workers=min(1, self.split.placement.workers)))
        with closing(own):
            return _one_pass(own, rows).samples


def _one_pass(split: Indexed, rows: Rows) -> Any:
    with closing(split._batches(Plan.of_batches([rows]), 0, 0, peeking=True)) as batches:
        return next(batches).passes[0][0]


def _copied(nest: Any) -> Any:
    """`collate` and `step` may work in place."""
    return nests.map_instances(np.ndarray, np.copy, nests.map_tensors(Tensor.clone, nest))
