"""Samples that are held as tensors, and batched and augmented by whole-tensor operations."""

from collections.abc import Callable, Generator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain import nests
from dtrain.data import datasets, fingerprint
from dtrain.data.draws import augmented, sample_keys
from dtrain.data.indexed import Indexed
from dtrain.data.order import Plan, Rows
from dtrain.data.pipeline import Pipeline
from dtrain.data.split import Batch, Placement

# Several batches are prepared at once, which spreads the cost of each call. In numbers, not bytes.
BLOCK_ON_CPU = 1 << 19  # stays in the cache
BLOCK_ON_GPU = 1 << 25
MAX_BLOCK_STEPS = 128


class Columns:
    """A nest of tensors with a row for each sample, or of which the `chosen` rows are the samples.

    `decode` turns some rows into a batch. With it they stay on the CPU, where a set would have computed them.
    """

    def __init__(self, tensors: Any, decode: Callable[[Any], Any] | None = None, chosen: Rows | None = None) -> None:
        self.tensors, self._decode, self._chosen = tensors, decode, chosen
        leaves = nests.tensors(tensors)
        self.sample_size = max(1, sum(leaf.shape[1:].numel() for leaf in leaves))
        self.home = leaves[0].device

    def place(self, device: torch.device) -> None:
        """On CUDA, they move there if they fit with ease."""
        needed = sum(leaf.nbytes for leaf in nests.tensors(self.tensors))
        if device.type == "cuda" and self._decode is None and needed < torch.cuda.mem_get_info(device)[0] / 4:
            self.home = device
        self.tensors = nests.map_tensors(lambda tensor: tensor.to(self.home), self.tensors)

    def __getitem__(self, rows: Tensor) -> Any:
        rows = rows if self._chosen is None else torch.from_numpy(self._chosen)[rows]
        block = nests.map_tensors(lambda tensor: tensor.index_select(0, rows), self.tensors)
        return block if self._decode is None else self._decode(block)


class TensorSplit(Indexed):
    """`source` is a nest of tensors, or a TensorDataset within any Subsets."""

    def __init__(self, source: Any, training: bool, pipeline: Pipeline) -> None:
        super().__init__(0, training, pipeline)
        self._source = source
        self._seen: list[Tensor] = []  # so that their ids stay theirs
        self._key: Any = None
        self._look_again()

    def _look_again(self) -> None:
        tensors, rows = datasets.tensors_of(self._source)
        leaves = nests.tensors(tensors)
        key = [(id(leaf), leaf.is_inference() or leaf._version) for leaf in leaves], fingerprint.digest(rows)
        if key != self._key:
            self._seen, self._key, self._columns = leaves, key, Columns(datasets.chosen(tensors, rows))
            self.size = len(leaves[0] if rows is None else rows)
            self._columns.place(self.placement.device)

    @property
    def tensors(self) -> Any:
        return self._columns.tensors

    def connect(self, placement: Placement) -> None:
        super().connect(placement)
        self._columns.place(placement.device)

    def _batches(self, plan: Plan, first: int, epoch: int, peeking: bool = False) -> Generator[Batch, None, None]:
        return in_blocks(self, self._columns, plan, first, epoch)

    def _content(self) -> str:
        return fingerprint.of_tensors(self.tensors)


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
    block = _gather(split, columns, rows)
    if split.pipeline.augment:
        keys = sample_keys(split.placement.move(rows), split.placement.seed, epoch)
        block = augmented(block, split.pipeline.augment, keys, partial(_others, split, columns))
    sizes = [len(piece) for piece in pieces]
    return list(zip(nests.split(split.placement.lay_out(block), sizes), sizes, strict=True))


def _gather(split: Indexed, columns: Columns, rows: Tensor) -> Any:
    return split.pipeline.normalized(split.placement.move(columns[rows]))


def _others(split: Indexed, columns: Columns, steps: int, keys: Tensor) -> Any:
    block = _gather(split, columns, split.random_rows(keys).to(columns.home))
    return augmented(block, split.pipeline.augment[:steps], keys, partial(_others, split, columns))
