"""Splits whose samples have numbers, so that any position is a seek away."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.data import order
from dtrain.data.fingerprint import fingerprints
from dtrain.data.order import Plan, Rows
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.sampler import SamplerOrder
from dtrain.data.splits.base import Batch, Placement, Split
from dtrain.data.splits.columns import Columns


@dataclass(frozen=True)
class _Begun:
    """What a training epoch began with, and goes on with, whatever its steps do to the sampler and the arrays."""

    epoch: int
    plan: Plan
    columns: Columns | None


class Indexed(Split):
    """Owns the order of each epoch: dtrain's own, or that of a loader's `sampler`. Subclasses load the samples."""

    def __init__(self, size: int, training: bool, pipeline: Pipeline) -> None:
        super().__init__(training, pipeline)
        self.size = size  # of the set, which an epoch need not go through once
        self.drop_last = False
        self.sampler: SamplerOrder | None = None
        self._part: Rows | list[Rows] | None = None  # the rows, or the sampler's batches, that a limit leaves
        self._first: Plan | None = None  # a sampler's first epoch, which stands for all
        self._columns: Columns | None = None  # the arrays that the samples come from, if they do
        self._begun: _Begun | None = None  # the epoch that is under way
        self._readers = 0
        self._loaded: Mapping[str, Any] = {}  # the state of an epoch that has yet to go on

    @property
    def num_total(self) -> int:
        if self._makes_batches:
            return len(self._first_plan().rows)
        if self._part is not None:
            return len(self._part)
        return self.size if self.sampler is None else len(self.sampler)

    @property
    def num_batch(self) -> int:
        if self._makes_batches:
            return len(self._first_plan())
        return order.count_batches(self._kept(self.num_total, self.batch_size), self.batch_size, self.training)

    @property
    def _makes_batches(self) -> bool:
        return self.sampler is not None and self.sampler.makes_batches

    def _first_plan(self) -> Plan:
        if self._first is None:
            self._first = self.plan(0, Cluster())
        return self._first

    def _kept(self, total: int, size: int) -> int:
        return total - total % size if self.drop_last and total > size else total

    def _step_sizes(self) -> tuple[int, int]:
        plan = self._first_plan() if self._makes_batches else self.plan(0, Cluster())
        return int(np.diff(plan.bounds).min()), plan.usual

    def examine(self) -> list[str]:
        if self.sampler is None:
            return []
        repeats, sharded = self.sampler.examine(self.placement.seed, self.placement.cluster)
        caveats = [] if repeats else [self.not_repeatable("sampler")]
        if sharded:
            caveats.append(self.differs_by_rank("sampler"))
        return caveats

    def limit(self, limit: order.Limit) -> None:
        """Of a sampler it keeps a part of the first epoch."""
        self._part = self._first = self._fingerprinted = None
        if self._makes_batches:
            plan = self.plan(0)
            if (count := order.limited(len(plan.rows), limit)) < len(plan.rows):
                steps = order.part(len(plan), max(1, round(len(plan) * count / len(plan.rows))))
                self._part = [plan[step] for step in steps]
            self._first = plan if self._part is None else self.plan(0)
            self.batch_size = self._first.usual
        elif (count := order.limited(self.num_total, limit)) < self.num_total:
            rows = order.part(self.num_total, count)
            self._part = rows if self.sampler is None else self.sampler.rows(self.placement.seed, 0)[rows]

    def plan(self, epoch: int, cluster: Cluster | None = None) -> Plan:
        """Every rank of the `cluster`, by default the run's, calls this."""
        self._look_again()
        return self._order(epoch, cluster)

    def _order(self, epoch: int, cluster: Cluster | None = None) -> Plan:
        seed, epoch = self.placement.seed, epoch if self.training else 0
        if self.sampler is None or self._part is not None:
            total = self.size if self._part is None else len(self._part)
            rows = order.permutation(total, seed, epoch) if self.shuffle else np.arange(total)
            if isinstance(self._part, list):
                return Plan.of_batches([self._part[step] for step in rows])
            rows = rows if self._part is None else self._part[rows]
        elif self.sampler.makes_batches:
            return self.sampler.plan(seed, epoch, cluster or self.placement.cluster)
        else:
            rows = self.sampler.rows(seed, epoch)
        return self._cut(rows)

    def _cut(self, rows: Rows) -> Plan:
        return Plan.regular(rows[: self._kept(len(rows), self.step_size)], self.step_size, self.training)

    def _look_again(self) -> None:
        """Take in what a hook may have done to the set since the last epoch."""
        self._columns = self._present_columns()
        if self._columns is not None:
            self.size = self._columns.size

    def _present_columns(self) -> Columns | None:
        raise NotImplementedError

    def random_rows(self, keys: Tensor) -> Tensor:
        """A sample in use for each random number. A sampler may keep to a part of the set, with the rest held out."""
        if self.sampler is None and self._part is None:
            return keys % self.size
        rows = np.asarray(self._part) if self.sampler is None else self._first_plan().rows
        return torch.from_numpy(rows).to(keys.device)[keys % len(rows)]

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        plan = self._resumed(epoch) if position and self.training else self.plan(epoch)
        begun, interrupted = _Begun(epoch, plan, self._columns), self._begun if self._readers else None
        self._readers += 1
        try:
            with closing(self._batches(plan, plan.step_at(position), epoch)) as batches:
                for batch in batches:
                    self._begun = None if batch.last else begun
                    if position or batch.last:
                        self._loaded = {}
                    yield batch
        finally:
            self._readers -= 1
            if interrupted and self._readers:  # as by a hook that looks at a batch
                self._begun = interrupted

    def _resumed(self, epoch: int) -> Plan:
        state = self.state_dict()
        self._look_again()
        if self._columns is not None and state.get("epoch") == epoch:
            self._columns.put_back(state.get("columns", {}))
            self.size = self._columns.size
        if self.sampler is not None:
            chiefs = self.placement.cluster.exchange({key: state.get(key) for key in ("epoch", "plan")})[0]
            if chiefs["epoch"] == epoch and chiefs["plan"]:
                return Plan(**chiefs["plan"]) if self._makes_batches else self._cut(chiefs["plan"]["rows"])
        return self._order(epoch)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or (begun := self._begun) is None:
            return dict(self._loaded)
        state: dict[str, Any] = {}
        if self.sampler is not None and self.placement.cluster.is_chief:
            state["plan"] = dict(vars(begun.plan))
        now = begun.columns and self._present_columns()
        if begun.columns and now and (outdated := begun.columns.outdated(now)):
            state["columns"] = outdated
        return state and {"epoch": begun.epoch, **state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begun, self._loaded = None, dict(state)

    def connect(self, placement: Placement) -> None:
        super().connect(placement)
        self._begun = None

    def peek(self) -> Any:
        plan = self.plan(0, Cluster())
        with closing(self._batches(plan, 0, 0, peeking=True)) as batches:
            first = next(batches, None)
        return first.passes[0][0] if first and first.passes else None

    def _batches(self, plan: Plan, first: int, epoch: int, peeking: bool = False) -> Generator[Batch, None, None]:
        """The steps of a plan from `first` on. When `peeking` only one is wanted, so nothing is worth preparing."""
        raise NotImplementedError

    def _fingerprint(self) -> fingerprints.Fingerprint:
        limited = self._part is not None and self.sampler is None
        content = self._content()
        content.add("the number of samples", [self.size, self.num_total if limited else 0])
        return content

    def _content(self) -> fingerprints.Fingerprint:
        """Of the whole set."""
        raise NotImplementedError
