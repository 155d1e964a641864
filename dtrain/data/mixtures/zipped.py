"""ZipSplit: steps that have a batch of each source."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from dtrain.data.fingerprint.fingerprints import Fingerprint
from dtrain.data.mixtures.base import MixtureSplit, Place, StepPlan
from dtrain.data.mixtures.feeds import Feed, Take
from dtrain.data.order import Indices
from dtrain.data.placement import Placement
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.splits.base import Batch
from dtrain.errors import ConfigError, join_names


class ZipSplit(MixtureSplit):
    """Reads a Zip. Every source starts anew with each epoch, which lasts until the longest has been through once.

    A step is cut only into whole *rows*, each of which has the same share of every source: batches of 16 and 48 are 16
    rows of 1 and 3. So a mean over one source plus a mean over another is the same however the step is divided.
    """

    def __init__(self, feeds: list[Feed], pipeline: Pipeline, is_named: bool) -> None:
        super().__init__(feeds, pipeline)
        self._is_named = is_named
        self._sizes = [1] * len(feeds)  # the positions that a step takes of each feed

    def connect(self, placement: Placement) -> None:
        """Give the `batch_size` to the sources that have none of their own. It then becomes that of all together."""
        for feed in self.feeds:
            own = feed.own_batch_size
            feed.split.batch_size = own * placement.batch_scale if own else self.batch_size
        self._sizes = [1 if feed.makes_batches else feed.split.batch_size for feed in self.feeds]
        self.batch_size = sum(feed.split.batch_size for feed in self.feeds)
        super().connect(placement)
        self.check_passes(placement.accumulate)

    def check_passes(self, passes: int) -> None:
        pieces = self.placement.cluster.size * passes
        if pieces <= self.probe_rows():
            return
        problem = f"Ranks and accumulate cut a step into {pieces} passes, each with the same share of every source"
        if ready := [feed.name for feed in self.feeds if feed.makes_batches]:
            raise ConfigError(
                f"{problem}, and Zip cannot cut the ready batches of {join_names(ready)}. Give it the samples, and a"
                " collate function."
            )
        raise ConfigError(
            f"{problem}, and Zip's batches have {self.describe()}. Make each batch size a multiple of {pieces}."
        )

    def describe(self) -> str:
        return join_names(
            [
                f"a batch of {feed.name}" if feed.makes_batches else f"{feed.split.batch_size} of {feed.name}"
                for feed in self.feeds
            ]
        )

    def plan_steps(self, place: Place) -> Iterator[StepPlan]:
        rows = self.probe_rows()
        cuts = self.rank_share(rows).pass_ranges(rows)
        passes = [(start * self.batch_size // rows, end * self.batch_size // rows) for start, end in cuts]
        for step in count(place.position // self.batch_size):
            takes = []
            for size in self._sizes:
                first = step * size
                ranges = [(first + start * size // rows, first + end * size // rows) for start, end in cuts]
                takes.append(Take(first, first + size, ranges))
            yield StepPlan(takes, passes)

    def _assemble(self, plan: StepPlan, loaded: list[list[Any]], place: Place, last: bool) -> Batch:
        passes = [(self._pack(parts), end - start) for (start, end), *parts in zip(plan.passes, *loaded, strict=True)]
        return Batch(passes, self.batch_size, last)

    def _pack(self, parts: Sequence[Any]) -> Any:
        if self._is_named:
            return {feed.name: part for feed, part in zip(self.feeds, parts, strict=True)}
        return list(parts)

    def _count_steps(self, lengths: list[int | None]) -> int | None:
        steps = [math.ceil(length / size) for length, size in zip(lengths, self._sizes, strict=True) if length]
        return max(steps) if len(steps) == len(lengths) else None

    def _sequence(self, epoch: int) -> int:
        return epoch

    def _place_at(self, epoch: int, position: int, saved: Mapping[str, Any]) -> Place:
        taken = [position // self.batch_size * size for size in self._sizes]
        fits = position and saved.get("epoch") == epoch and list(saved["taken"].values()) == taken
        return Place(epoch, position, taken, [saved["marks"].get(feed.name) if fits else None for feed in self.feeds])

    def _limit_weights(self) -> list[int]:
        return [feed.split.batch_size for feed in self.feeds]

    def probe_rows(self) -> int:
        return math.gcd(*self._sizes)

    def probe_pass(self, rows: Indices, seed: int, load: Callable[[int, Indices], Any]) -> Any:
        by_row = [np.arange(size).reshape(self.probe_rows(), -1) for size in self._sizes]
        return self._pack([load(number, positions[rows].ravel()) for number, positions in enumerate(by_row)])

    def _step_sizes(self) -> tuple[int, int]:
        return self.probe_rows(), self.probe_rows()

    def _compute_fingerprint(self) -> Fingerprint:
        fingerprint = super()._compute_fingerprint()
        fingerprint.add("a source's own batch size", [feed.own_batch_size or 0 for feed in self.feeds])
        return fingerprint
