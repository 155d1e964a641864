"""Splits whose samples have numbers, so that any position is a seek away."""

from collections.abc import Generator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.data import fingerprint, order
from dtrain.data.order import Plan, Rows
from dtrain.data.pipeline import Pipeline
from dtrain.data.sampler import SamplerOrder
from dtrain.data.split import Batch, Split


class Indexed(Split):
    """Owns the order of each epoch: dtrain's own, or that of a loader's `sampler`. Subclasses load the samples."""

    def __init__(self, size: int, training: bool, pipeline: Pipeline) -> None:
        super().__init__(training, pipeline)
        self.size = size  # of the set, which an epoch need not go through once
        self.drop_last = False
        self.sampler: SamplerOrder | None = None
        self._part: Rows | list[Rows] | None = None  # the rows, or the sampler's batches, that a limit leaves
        self._first: Plan | None = None  # a sampler's first epoch, which stands for all
        self._listed: dict[str, Any] = {}  # a sampler's epoch that is under way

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
        return [self.not_repeatable("sampler")] * (not repeats) + [self.differs_by_rank("sampler")] * sharded

    def limit(self, limit: order.Limit) -> None:
        """Of a sampler it keeps a part of the first epoch."""
        self._part = self._first = None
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

    def random_rows(self, keys: Tensor) -> Tensor:
        """A sample in use for each random number. A sampler may keep to a part of the set, with the rest held out."""
        if self.sampler is None and self._part is None:
            return keys % self.size
        rows = np.asarray(self._part) if self.sampler is None else self._first_plan().rows
        return torch.from_numpy(rows).to(keys.device)[keys % len(rows)]

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        plan = self._as_begun(epoch, position) if self.sampler is not None and self.training else self.plan(epoch)
        first = plan.step_at(position)
        with closing(self._batches(plan, first, epoch)) as batches:
            yield from islice(batches, max(0, len(plan) - first - 1))
            for last in batches:
                self._listed = {}
                yield last

    def _as_begun(self, epoch: int, position: int) -> Plan:
        """An epoch goes on in the order that it began with, though its steps may have changed the sampler's weights."""
        listed = self.placement.cluster.exchange(self.state_dict())[0] if position else {}
        if listed.get("epoch") == epoch:
            self._look_again()
            plan = Plan(**listed["plan"]) if self._makes_batches else self._cut(listed["plan"]["rows"])
        else:
            plan = self.plan(epoch)
        self._listed = {"epoch": epoch, "plan": dict(vars(plan))}
        return plan

    def state_dict(self) -> dict[str, Any]:
        return self._listed if self.placement.cluster.is_chief else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._listed = dict(state)

    def peek(self) -> Any:
        plan = self.plan(0, Cluster())
        with closing(self._batches(plan, 0, 0, peeking=True)) as batches:
            first = next(batches, None)
        return first.passes[0][0] if first and first.passes else None

    def _batches(self, plan: Plan, first: int, epoch: int, peeking: bool = False) -> Generator[Batch, None, None]:
        """The steps of a plan from `first` on. When `peeking` only one is wanted, so nothing is worth preparing."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        if not (content := self._content()):
            return ""
        limited = self._part is not None and self.sampler is None
        return fingerprint.of_parts(content, self.size, self.num_total * limited)

    def _content(self) -> str:
        """A fingerprint of the whole set."""
        raise NotImplementedError
