"""IndexedSplit: which indices make up each step, for splits that can fetch any sample by its index."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.data import order
from dtrain.data.fingerprint import fingerprints
from dtrain.data.order import EpochPlan, Indices, Piece
from dtrain.data.placement import Placement
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.sampler import SamplerOrder
from dtrain.data.splits.base import Batch, Split
from dtrain.data.splits.columns import Columns
from dtrain.state import digest

_COUNT_PART = "the number of samples"  # of a fingerprint
_FOLD_PART = "the fold"


@dataclass(frozen=True)
class _ActiveEpoch:
    """The order and the arrays that an epoch began with. It keeps them, whatever its steps do to their sources."""

    epoch: int
    plan: EpochPlan
    columns: Columns | None


class IndexedSplit(Split):
    """Plans the order of each epoch, dtrain's own or that of a DataLoader's sampler, and resumes it at any position.

    A subclass loads the samples. It implements `load_batches`, `_current_columns` and `_fingerprint_content`.
    """

    def __init__(self, size: int, training: bool, pipeline: Pipeline) -> None:
        super().__init__(training, pipeline)
        self.size = size  # of the dataset; with a sampler or a limit, an epoch has another
        self.drop_last = False
        self.sampler: SamplerOrder | None = None
        self.source_digest = ""  # of a larger whole that the dataset was cut from, such as a table
        self._part: Indices | None = None  # the only indices that the split may use, as for a fold
        self._subset: Indices | list[Indices] | None = None  # the indices or sampler's batches that a limit leaves
        self._first_plan: EpochPlan | None = None  # a sampler's first epoch, whose sizes stand for all
        self._columns: Columns | None = None  # the arrays that the samples come from, if they do
        self._active_epoch: _ActiveEpoch | None = None
        self._open_reads = 0
        self._loaded_state: Mapping[str, Any] = {}  # of an epoch that has yet to be resumed

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        plan = self.start_epoch(epoch, position)
        batches = self.load_batches(plan, plan.step_at(position), epoch)
        yield from self._track_epoch(batches, plan, epoch, position)

    # The order of an epoch

    def start_epoch(self, epoch: int, position: int) -> EpochPlan:
        """Return the plan of an epoch that is to be read from `position` on. Every rank calls this."""
        if position and self.training:
            return self._resume_plan(epoch)
        return self.plan(epoch)

    def plan(self, epoch: int, cluster: Cluster | None = None) -> EpochPlan:
        """Return the indices of an epoch's steps. Every rank of the `cluster`, by default the run's, calls this."""
        self.refresh()
        return self._make_plan(epoch, cluster)

    def ordering(self, epoch: int) -> Indices:
        """Return the indices of an epoch, for the dataset as `refresh` last saw it. No other rank is needed."""
        return self._make_plan(epoch, Cluster()).indices

    def indices_in_order(self) -> Indices | None:
        """Return None if the user's own sampler or `collate` has a say, since those may order a pass in any way."""
        if self.sampler is not None or self.pipeline.collate is not None:
            return None
        plan = self._make_plan(0)
        share = self.rank_share(plan.full_size)
        steps = (plan[step] for step in range(len(plan)))
        passes = [indices[start:end] for indices in steps for start, end in share.pass_ranges(len(indices))]
        return np.concatenate([plan.indices[:0], *passes])

    def _make_plan(self, epoch: int, cluster: Cluster | None = None) -> EpochPlan:
        seed = self.placement.seed
        if not self.training:
            epoch = 0
        if self.sampler is not None and self._subset is None:
            if self.sampler.makes_batches:
                return self.sampler.plan(seed, epoch, cluster or self.placement.cluster)
            return self._divide_into_steps(self.sampler.list_indices(seed, epoch))

        total = self.size if self._subset is None else len(self._subset)
        ordering = order.permutation(total, seed, epoch) if self.shuffle else np.arange(total)
        if self._subset is None:
            return self._divide_into_steps(ordering)
        if isinstance(self._subset, list):
            return EpochPlan.from_batches([self._subset[step] for step in ordering])
        return self._divide_into_steps(self._subset[ordering])

    def _divide_into_steps(self, indices: Indices) -> EpochPlan:
        kept = self._count_after_drop_last(len(indices), self.step_size)
        return EpochPlan.from_indices(indices[:kept], self.step_size, merge_single=self.training)

    def _count_after_drop_last(self, total: int, batch_size: int) -> int:
        return total - total % batch_size if self.drop_last and total > batch_size else total

    def refresh(self) -> None:
        """Pick up any change that a hook has made to the dataset since the last epoch."""
        self._columns = self._current_columns()
        if self._columns is not None:
            self.size = self._columns.size

    def restrict(self, part: Indices | None) -> None:
        """Use only the samples with these indices, or with None all again. The split must have no sampler."""
        self._part = part
        self._subset = part
        self._first_fingerprint = None

    def limit(self, limit: order.Limit) -> None:
        """Use only a fixed part of the samples. With a sampler, that is a part of its first epoch."""
        self._subset = self._part
        self._first_plan = None
        self._first_fingerprint = None
        if self._sampler_makes_batches:
            self._limit_batches(limit)
            return
        count = order.apply_limit(self.num_total, limit)
        if count < self.num_total:
            chosen = order.fixed_subset(self.num_total, count)
            available = self._part if self.sampler is None else self.sampler.list_indices(self.placement.seed, 0)
            self._subset = chosen if available is None else available[chosen]

    def _limit_batches(self, limit: order.Limit) -> None:
        """Keep as many of the sampler's batches as hold about the limit's samples."""
        plan = self.plan(0)
        total = len(plan.indices)
        count = order.apply_limit(total, limit)
        if count < total:
            steps = order.fixed_subset(len(plan), max(1, round(len(plan) * count / total)))
            self._subset = [plan[step] for step in steps]
            plan = self.plan(0)
        self._first_plan = plan
        self.batch_size = plan.full_size

    def random_indices(self, keys: Tensor) -> Tensor:
        """Map each random number to the index of a sample in use. A sampler may hold a part of the dataset out."""
        if self.sampler is None and self._subset is None:
            return keys % self.size
        indices = np.asarray(self._subset) if self.sampler is None else self._get_first_plan().indices
        return torch.from_numpy(indices).to(keys.device)[keys % len(indices)]

    def check_repeatability(self) -> list[str]:
        if self.sampler is None:
            return []
        warnings = []
        is_repeatable = self.sampler.probe(self.placement.seed, self.placement.cluster)
        if not is_repeatable:
            warnings.append(self._not_repeatable_warning("sampler"))
        if self.sampler.is_sharded:
            warnings.append(self._differs_by_rank_warning("sampler"))
        return warnings

    @property
    def differs_by_rank(self) -> bool:
        return self.sampler is not None and self.sampler.is_sharded

    # The size of an epoch

    @property
    def num_kept(self) -> int:
        """The number of samples in an epoch, without those that `drop_last` drops."""
        return self._count_after_drop_last(self.num_total, self.batch_size)

    @property
    def num_total(self) -> int:
        if self._sampler_makes_batches:
            return len(self._get_first_plan().indices)
        if self._subset is not None:
            return len(self._subset)
        return self.size if self.sampler is None else len(self.sampler)

    @property
    def num_batch(self) -> int:
        if self._sampler_makes_batches:
            return len(self._get_first_plan())
        return order.count_batches(self.num_kept, self.batch_size, merge_single=self.training)

    @property
    def _sampler_makes_batches(self) -> bool:
        return self.sampler is not None and self.sampler.makes_batches

    def _get_first_plan(self) -> EpochPlan:
        if self._first_plan is None:
            self._first_plan = self.plan(0, Cluster())
        return self._first_plan

    def _step_sizes(self) -> tuple[int, int]:
        plan = self._get_first_plan() if self._sampler_makes_batches else self.plan(0, Cluster())
        return int(np.diff(plan.bounds).min()), plan.full_size

    # Resuming in mid-epoch

    def _track_epoch(
        self, batches: Generator[Batch, None, None], plan: EpochPlan, epoch: int, position: int
    ) -> Generator[Batch, None, None]:
        """Yield the batches unchanged, and keep note of their epoch for `state_dict`."""
        active = _ActiveEpoch(epoch, plan, self._columns)
        interrupted = self._active_epoch if self._open_reads else None  # as by a hook that looks at a batch
        self._open_reads += 1
        try:
            with closing(batches):
                for batch in batches:
                    self._active_epoch = None if batch.last else active
                    if position or batch.last:
                        self._loaded_state = {}
                    yield batch
        finally:
            self._open_reads -= 1
            if interrupted and self._open_reads:
                self._active_epoch = interrupted

    def hold_epoch(self, epoch: int, position: int) -> None:
        """Start or resume an epoch that `load_pieces` is to read, and keep note of it for `state_dict`."""
        plan = self.start_epoch(epoch, position)
        self._active_epoch = _ActiveEpoch(epoch, plan, self._columns)
        self._loaded_state = {}

    def state_dict(self) -> dict[str, Any]:
        """Return what the active epoch could not compute again: a sampler's order, and arrays edited since it began."""
        active = self._active_epoch
        if self._loaded_state or active is None:
            return dict(self._loaded_state)
        state: dict[str, Any] = {}
        if self.sampler is not None and self.placement.cluster.is_chief:
            state["plan"] = active.plan.to_state()
        if active.columns is not None:
            current = self._current_columns()
            if current is not None and (stale := active.columns.stale_contents(current)):
                state["columns"] = stale
        return {"epoch": active.epoch, **state} if state else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._active_epoch = None
        self._loaded_state = dict(state)

    def _resume_plan(self, epoch: int) -> EpochPlan:
        """Return the plan that the epoch began with, and restore the arrays that it began with."""
        state = self.state_dict()
        self.refresh()
        if self._columns is not None and state.get("epoch") == epoch:
            self._columns.restore_stale_contents(state.get("columns", {}))
            self.size = self._columns.size
        if self.sampler is not None:
            chief_state = self.placement.cluster.all_gather({key: state.get(key) for key in ("epoch", "plan")})[0]
            if chief_state["epoch"] == epoch and chief_state["plan"]:
                if self._sampler_makes_batches:
                    return EpochPlan.from_state(chief_state["plan"])
                return self._divide_into_steps(chief_state["plan"]["rows"])  # the batch size may have changed
        return self._make_plan(epoch)

    # The rest of Split's interface

    def connect(self, placement: Placement) -> None:
        super().connect(placement)
        self._active_epoch = None

    def peek(self) -> Any:
        plan = self.plan(0, Cluster())
        with closing(self.load_batches(plan, 0, 0, peeking=True)) as batches:
            first = next(batches, None)
        if first is None or not first.passes:
            return None
        inputs, _ = first.passes[0]
        return inputs

    def _compute_fingerprint(self) -> fingerprints.Fingerprint:
        is_limited = self._subset is not None and self.sampler is None
        fingerprint = self._fingerprint_content()
        fingerprint.add(_COUNT_PART, [self.size, self.num_total if is_limited else 0])
        if self._part is not None:
            fingerprint.add(_FOLD_PART, self._part)
        return fingerprint

    def pool_digest(self) -> str:
        """Return a digest of all the samples that this split's were chosen from, whatever the fold and the limit."""
        if self.source_digest:
            return self.source_digest
        parts = fingerprints.Fingerprint.from_text(self.fingerprint()).parts
        content = {name: part.exact for name, part in parts.items() if name not in (_COUNT_PART, _FOLD_PART)}
        return digest.of_object([self.size, content])

    # What a subclass implements

    def load_batches(
        self, plan: EpochPlan, first_step: int, epoch: int, peeking: bool = False
    ) -> Generator[Batch, None, None]:
        """Yield a plan's steps from `first_step` on. When `peeking` only one is wanted, so no set-up is worthwhile."""
        raise NotImplementedError

    def load_pieces(self, pieces: Iterator[Piece], epoch: int, peeking: bool) -> Generator[Any, None, None]:
        """Yield a finished pass for each piece. Workers take pieces from the iterator ahead of time."""
        raise NotImplementedError

    def _current_columns(self) -> Columns | None:
        """Return the arrays that the samples come from, as they are now, or None if the samples are not in arrays."""
        raise NotImplementedError

    def _fingerprint_content(self) -> fingerprints.Fingerprint:
        """Fingerprint the whole dataset, whatever the limit and the sampler."""
        raise NotImplementedError
