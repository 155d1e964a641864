"""MixSplit: steps whose samples each come from a source that is drawn by its weight."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dtrain.data.mixtures.base import MixtureSplit, Place, StepPlan
from dtrain.data.mixtures.declared import shares_of
from dtrain.data.mixtures.feeds import Feed, Take
from dtrain.data.mixtures.joining import Mismatch, interleave
from dtrain.data.order import Indices, RankShare
from dtrain.data.placement import Placement
from dtrain.data.reading.pipeline import Pipeline, SampleReader
from dtrain.data.splits.base import Batch
from dtrain.errors import ConfigError, join_names
from dtrain.utils import seeding


class MixSplit(MixtureSplit):
    """Reads a Mix. An epoch has as many samples as all sources together, and each source goes on where it left off.

    If the `pipeline` has a collate function, the feeds give `Uncollated` samples. If not, each makes a batch of its own
    samples, and those batches are interleaved.
    """

    def __init__(self, feeds: list[Feed], pipeline: Pipeline, shares: tuple[float, ...], keeps_order: bool) -> None:
        super().__init__(feeds, pipeline)
        self.source_names = [feed.name for feed in feeds]
        self.keeps_order = keeps_order
        self.own_weights = dict(zip(self.source_names, shares, strict=True))
        self._own_shares = self._shares = shares
        self._collator = SampleReader(pipeline, pipeline.generator_finder(), read_once=True)

    def check_weights(self, weights: Any) -> None:
        if weights is not None:
            shares_of(weights, self.source_names)

    def set_weights(self, weights: Any) -> None:
        shares = self._own_shares if weights is None else shares_of(weights, self.source_names)
        if shares != self._shares:
            self._shares = shares
            self._is_outdated = True

    def connect(self, placement: Placement) -> None:
        for feed in self.feeds:
            feed.split.batch_size = self.batch_size
        self.set_weights(None)
        super().connect(placement)

    def describe(self) -> str:
        return join_names([f"{share:.1%} {name}" for name, share in zip(self.source_names, self._shares, strict=True)])

    def plan_steps(self, place: Place) -> Iterator[StepPlan]:
        size = self.batch_size
        cuts = self.rank_share(size).pass_ranges(size)
        totals = np.cumsum(self._shares)
        thresholds = totals[:-1] / totals[-1]
        # One number for each position in the epoch, wherever reading starts and whatever the weights are.
        bits = np.random.PCG64(seeding.derive_seed(self.placement.seed, "mix", place.epoch))
        generator = np.random.Generator(bits.advance(place.position))
        taken = place.taken
        while True:
            sources = thresholds.searchsorted(generator.random(size), "right")
            drawn = sources.tolist()
            takes = []
            for number, first in enumerate(taken):
                ranges = [(first + drawn[:a].count(number), first + drawn[:b].count(number)) for a, b in cuts]
                takes.append(Take(first, first + drawn.count(number), ranges))
            taken = [take.end for take in takes]
            yield StepPlan(takes, cuts, sources)

    def _assemble(self, plan: StepPlan, loaded: list[list[Any]], place: Place, last: bool) -> Batch:
        sources = [plan.sources[start:end] for start, end in plan.passes]
        passes = [
            (self._join(parts, drawn, place.epoch, place.position + start), len(drawn))
            for drawn, (start, _), *parts in zip(sources, plan.passes, *loaded, strict=True)
        ]
        return Batch(passes, self.batch_size, last, sources)

    def _join(self, parts: Sequence[Any], sources: Indices, epoch: int, position: int) -> Any:
        """Make one pass of each feed's part. `sources` says whose each sample is, and `position` is the first one's."""
        present = {name: part for name, part in zip(self.source_names, parts, strict=True) if part is not None}
        rows = sources.argsort(kind="stable")  # where the samples of the parts go, one part after the other
        if self.pipeline.collate is None:
            try:
                joined = interleave(list(present.values()), rows)
            except Mismatch as why:
                raise _cannot_collate(list(present), why) from None
            return self.placement.to_memory_format(joined) if self.placement.channels_last else joined

        samples = [sample for part in present.values() for sample in part.samples]
        by_position = dict(zip((rows + position).tolist(), samples, strict=True))
        positions = list(range(position, position + len(samples)))
        seeds = self.epoch_seeds(epoch).slice(position, position + len(samples))
        try:
            ((collated, _),) = self._collator.read_passes(by_position, positions, seeds, RankShare(len(samples)))
        except Exception as error:
            error.add_note(f"The samples that were collated are from the sources {join_names(list(present))}.")
            raise
        return self.pipeline.finish_pass(collated, positions, epoch, self.placement)

    def _count_steps(self, lengths: list[int | None]) -> int | None:
        if any(length is None and share for length, share in zip(lengths, self._shares, strict=True)):
            return None
        return math.ceil(sum(filter(None, lengths)) / self.batch_size)

    def _sequence(self, epoch: int) -> int:
        return 0

    def _place_at(self, epoch: int, position: int, saved: Mapping[str, Any]) -> Place:
        taken = [saved.get("taken", {}).get(name, 0) for name in self.source_names]
        return Place(epoch, position, taken, [saved.get("marks", {}).get(name) for name in self.source_names])

    def _limit_weights(self) -> list[int]:
        lengths = [feed.length() or 0 for feed in self.feeds]
        return lengths if all(lengths) else [1] * len(lengths)

    def probe_rows(self) -> int:
        return self.batch_size

    def probe_pass(self, rows: Indices, seed: int, load: Callable[[int, Indices], Any]) -> Any:
        sources = next(self.plan_steps(self._place_at(0, 0, {}))).sources[rows]
        chosen = [rows[sources == number] for number in range(len(self.feeds))]
        parts = [load(number, positions) if len(positions) else None for number, positions in enumerate(chosen)]
        return self._join(parts, sources, seed, 0)


def _cannot_collate(names: list[str], why: Mismatch) -> ConfigError:
    return ConfigError(
        f"The samples of the sources {names[0]} and {names[why.part]} cannot be collated together: {why}. Make them"
        " alike with each source's transform, or keep them apart with Zip. To pad them together, give one collate"
        " function to the Data around the Mix, in place of any that the sources have."
    )
