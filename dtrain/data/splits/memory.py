"""TensorSplit: the split for samples that are held as tensors, and batched and augmented by whole-tensor operations."""

from collections.abc import Generator, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.data.fingerprint import fingerprints
from dtrain.data.order import EpochPlan, Indices, Piece
from dtrain.data.placement import Placement
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.rng.draws import apply_augmentations, sample_keys
from dtrain.data.splits.base import Batch
from dtrain.data.splits.columns import Columns, extract_arrays
from dtrain.data.splits.indexed import IndexedSplit
from dtrain.utils import nests

# A block is several steps that are prepared at once, which spreads the cost of each call.
BLOCK_ELEMENTS_ON_CPU = 1 << 19  # stays in the processor's cache
BLOCK_ELEMENTS_ON_GPU = 1 << 25
MAX_BLOCK_STEPS = 128


class TensorSplit(IndexedSplit):
    """Slices batches from a `source` that is a nest of arrays, or a TensorDataset within any Subsets."""

    def __init__(self, source: Any, training: bool, pipeline: Pipeline) -> None:
        super().__init__(0, training, pipeline)
        self._source = source
        self.refresh()

    def load_batches(
        self, plan: EpochPlan, first_step: int, epoch: int, peeking: bool = False
    ) -> Generator[Batch, None, None]:
        assert self._columns is not None
        return slice_batches(self, self._columns, plan, first_step, epoch)

    def load_pieces(self, pieces: Iterator[Piece], epoch: int, peeking: bool) -> Generator[Any, None, None]:
        assert self._columns is not None
        return slice_pieces(self, self._columns, pieces, epoch)

    @property
    def tensors(self) -> Any:
        """All samples, as a nest of tensors."""
        assert self._columns is not None
        return self._columns.all_samples()

    def connect(self, placement: Placement) -> None:
        super().connect(placement)
        self.refresh()

    def _current_columns(self) -> Columns:
        arrays, indices = extract_arrays(self._source)
        return Columns(arrays, indices, self.placement.arrays_device, previous=self._columns)

    def _fingerprint_content(self) -> fingerprints.Fingerprint:
        return fingerprints.from_arrays(*extract_arrays(self._source))


def slice_batches(
    split: IndexedSplit, columns: Columns, plan: EpochPlan, first_step: int, epoch: int
) -> Generator[Batch, None, None]:
    """Yield a plan's steps from `first_step` on. They are sliced from the columns a block at a time."""
    block_steps = _steps_per_block(split.placement, columns.sample_elements * plan.full_size)
    share = split.rank_share(plan.full_size)
    total_steps = len(plan)
    # Blocks start at the same steps wherever reading does: a kernel's last bit may depend on alignment.
    skipped = first_step % block_steps
    for block_start in range(first_step - skipped, total_steps, block_steps):
        steps = range(block_start, min(block_start + block_steps, total_steps))
        step_indices = [plan[step] for step in steps]
        step_pieces = [[indices[a:b] for a, b in share.pass_ranges(len(indices))] for indices in step_indices]
        passes = iter(_prepare_block(split, columns, [piece for pieces in step_pieces for piece in pieces], epoch))
        batches = [
            Batch(list(islice(passes, len(pieces))), len(indices), step == total_steps - 1)
            for step, indices, pieces in zip(steps, step_indices, step_pieces, strict=True)
        ]
        yield from batches[skipped:]
        skipped = 0


def slice_pieces(
    split: IndexedSplit, columns: Columns, pieces: Iterator[Piece], epoch: int
) -> Generator[Any, None, None]:
    """Yield a finished pass for each piece, sliced from the columns."""
    for start, indices in pieces:
        block = columns[torch.from_numpy(indices).to(columns.device, non_blocking=True)]
        yield _finish_block(split, columns, block, torch.arange(start, start + len(indices)), epoch)


def _steps_per_block(placement: Placement, step_elements: int) -> int:
    if placement.device.type != "cpu" and not placement.has_spare_memory:
        return 1
    budget = BLOCK_ELEMENTS_ON_CPU if placement.device.type == "cpu" else BLOCK_ELEMENTS_ON_GPU
    return min(max(1, budget * placement.cluster.size // step_elements), MAX_BLOCK_STEPS)


def _prepare_block(split: IndexedSplit, columns: Columns, pieces: list[Indices], epoch: int) -> list[tuple[Any, int]]:
    """Return a finished pass, and its number of samples, for each piece of indices."""
    if not pieces:
        return []
    indices = torch.from_numpy(np.concatenate(pieces)).to(columns.device, non_blocking=True)
    block = columns.read_block(indices, for_editing=bool(split.pipeline.augment))
    sizes = [len(piece) for piece in pieces]
    return list(zip(nests.split(_finish_block(split, columns, block, indices, epoch), sizes), sizes, strict=True))


def _finish_block(split: IndexedSplit, columns: Columns, block: Any, indices: Tensor, epoch: int) -> Any:
    """Move samples to the device, normalize them, and augment them with the draws that their `indices` have."""
    pipeline = split.pipeline
    placement = split.placement
    block = pipeline.apply_normalize(placement.to_device(block))
    if pipeline.augment:
        keys = sample_keys(placement.to_device(indices), placement.seed, epoch)
        block = apply_augmentations(block, pipeline.augment, keys, partial(_fetch_random_samples, split, columns))
    return placement.to_memory_format(block)


def _fetch_random_samples(split: IndexedSplit, columns: Columns, num_augmentations: int, keys: Tensor) -> Any:
    """Return a random sample for each key, through the first so many augmentations. This serves `Draws.others`."""
    block = columns[split.random_indices(keys).to(columns.device)]
    block = split.pipeline.apply_normalize(split.placement.to_device(block))
    augmentations = split.pipeline.augment[:num_augmentations]
    return apply_augmentations(block, augmentations, keys, partial(_fetch_random_samples, split, columns))
