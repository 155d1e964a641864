"""Splits that are held as tensors, and batched and augmented by whole-tensor operations."""

from collections.abc import Generator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain import nests
from dtrain.data.draws import augmented, sample_keys
from dtrain.data.split import Batch, Indexed, Pipeline, Placement

# Several batches are prepared at once, which spreads the cost of each call. In numbers, not bytes.
BLOCK_ON_CPU = 1 << 19  # stays in the cache
BLOCK_ON_GPU = 1 << 25
MAX_BLOCK_STEPS = 128


class TensorSplit(Indexed):
    def __init__(self, tensors: Any, training: bool, pipeline: Pipeline) -> None:
        super().__init__(training, pipeline)
        self.tensors = tensors
        leaves = nests.tensors(tensors)
        self.num_total = len(leaves[0])
        self._sample_size = max(1, sum(leaf.shape[1:].numel() for leaf in leaves))
        self._home = leaves[0].device

    def connect(self, placement: Placement) -> None:
        super().connect(placement)
        needed = sum(leaf.nbytes for leaf in nests.tensors(self.tensors))
        if placement.device.type == "cuda" and needed < torch.cuda.mem_get_info(placement.device)[0] / 4:
            self._home = placement.device
        self.tensors = nests.map_tensors(lambda tensor: tensor.to(self._home), self.tensors)

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        batching, rows = self.plan(epoch)
        budget = BLOCK_ON_CPU if self.placement.device.type == "cpu" else BLOCK_ON_GPU
        steps = min(
            max(1, budget * self.placement.cluster.size // (self._sample_size * batching.size)), MAX_BLOCK_STEPS
        )
        # Blocks start at the same steps wherever reading does: a kernel's last bit may depend on alignment.
        block, skip = divmod(position // batching.size, steps)
        for first in range(block * steps, len(batching), steps):
            spans = [batching.span(index) for index in range(first, min(first + steps, len(batching)))]
            cuts = [self.cuts(end - start) for start, end in spans]
            pieces = [rows[start + a : start + b] for (start, _), cut in zip(spans, cuts, strict=True) for a, b in cut]
            passes = iter(self._passes(pieces, epoch))
            batches = [
                Batch(list(islice(passes, len(cut))), end - start, end == batching.total)
                for (start, end), cut in zip(spans, cuts, strict=True)
            ]
            yield from batches[skip:]
            skip = 0

    def _passes(self, pieces: list[Any], epoch: int) -> list[tuple[Any, int]]:
        if not pieces:
            return []
        rows = torch.from_numpy(np.concatenate(pieces)).to(self._home, non_blocking=True)
        block = self._gather(rows)
        if self.pipeline.augment:
            keys = sample_keys(self.placement.move(rows), self.placement.seed, epoch)
            block = augmented(block, self.pipeline.augment, keys, self._others)
        sizes = [len(piece) for piece in pieces]
        return list(zip(nests.split(self.placement.lay_out(block), sizes), sizes, strict=True))

    def _gather(self, rows: Tensor) -> Any:
        return self.pipeline.normalized(
            self.placement.move(nests.map_tensors(lambda t: t.index_select(0, rows), self.tensors))
        )

    def _others(self, steps: int, keys: Tensor) -> Any:
        rows = (keys % self.num_total).to(self._home)
        return augmented(self._gather(rows), self.pipeline.augment[:steps], keys, self._others)
