"""Samples that are held as tensors, and batched and augmented by whole-tensor operations."""

from collections.abc import Generator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.data.fingerprint import fingerprints
from dtrain.data.order import Plan, Rows
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.rng.draws import augmented, sample_keys
from dtrain.data.splits.base import Batch, Placement
from dtrain.data.splits.columns import Columns, arrays_of
from dtrain.data.splits.indexed import Indexed
from dtrain.utils import nests

# Several batches are prepared at once, which spreads the cost of each call. In numbers, not bytes.
BLOCK_ON_CPU = 1 << 19  # stays in the cache
BLOCK_ON_GPU = 1 << 25
MAX_BLOCK_STEPS = 128


class TensorSplit(Indexed):
    """`source` is a nest of arrays, or a TensorDataset within any Subsets."""

    def __init__(self, source: Any, training: bool, pipeline: Pipeline) -> None:
        super().__init__(0, training, pipeline)
        self._source = source
        self._look_again()

    def _present_columns(self) -> Columns:
        arrays, rows = arrays_of(self._source)
        return Columns(arrays, rows, self.placement.device, before=self._columns)

    @property
    def tensors(self) -> Any:
        assert self._columns is not None
        return self._columns.whole()

    def connect(self, placement: Placement) -> None:
        super().connect(placement)
        self._look_again()

    def _batches(self, plan: Plan, first: int, epoch: int, peeking: bool = False) -> Generator[Batch, None, None]:
        assert self._columns is not None
        return in_blocks(self, self._columns, plan, first, epoch)

    def _content(self) -> fingerprints.Fingerprint:
        return fingerprints.of_arrays(*arrays_of(self._source))


def in_blocks(split: Indexed, columns: Columns, plan: Plan, first: int, epoch: int) -> Generator[Batch, None, None]:
    """The steps of a plan from `first` on."""
    placement = split.placement
    budget = BLOCK_ON_CPU if placement.device.type == "cpu" else BLOCK_ON_GPU
    steps = min(max(1, budget * placement.cluster.size // (columns.sample_size * plan.usual)), MAX_BLOCK_STEPS)
    # Blocks start at the same steps wherever reading does: a kernel's last bit may depend on alignment.
    block, skip = divmod(first, steps)
    share, count = split.share(plan.usual), len(plan)
    for start in range(block * steps, count, steps):
        rows = [plan[step] for step in range(start, min(start + steps, count))]
        pieces = [[of_step[a:b] for a, b in share.cuts(len(of_step))] for of_step in rows]
        passes = iter(_passes(split, columns, [piece for own in pieces for piece in own], epoch))
        batches = [
            Batch(list(islice(passes, len(own))), len(of_step), step == count - 1)
            for step, (of_step, own) in enumerate(zip(rows, pieces, strict=True), start)
        ]
        yield from batches[skip:]
        skip = 0


def _passes(split: Indexed, columns: Columns, pieces: list[Rows], epoch: int) -> list[tuple[Any, int]]:
    if not pieces:
        return []
    rows = torch.from_numpy(np.concatenate(pieces)).to(columns.home, non_blocking=True)
    block = _prepared(split, columns.read_ahead(rows, for_editing=bool(split.pipeline.augment)))
    if split.pipeline.augment:
        keys = sample_keys(split.placement.move(rows), split.placement.seed, epoch)
        block = augmented(block, split.pipeline.augment, keys, partial(_others, split, columns))
    sizes = [len(piece) for piece in pieces]
    return list(zip(nests.split(split.placement.lay_out(block), sizes), sizes, strict=True))


def _prepared(split: Indexed, block: Any) -> Any:
    return split.pipeline.normalized(split.placement.move(block))


def _others(split: Indexed, columns: Columns, steps: int, keys: Tensor) -> Any:
    block = _prepared(split, columns[split.random_rows(keys).to(columns.home)])
    return augmented(block, split.pipeline.augment[:steps], keys, partial(_others, split, columns))
