"""MixtureSplit: what Zip and Mix share. Each step takes a stretch of each source's feed, and joins them."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import tee
from operator import itemgetter
from typing import Any, NamedTuple

from dtrain.data import order
from dtrain.data.fingerprint.fingerprints import Fingerprint
from dtrain.data.mixtures.feeds import Feed, Mark, StreamFeed, Take
from dtrain.data.order import Indices
from dtrain.data.placement import Placement
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.splits.base import Batch, Speedup, Split
from dtrain.errors import ConfigError
from dtrain.utils import seeding


class Place(NamedTuple):
    """A point between two steps."""

    epoch: int
    position: int
    taken: list[int]  # the position in each feed
    marks: list[Mark]


class StepPlan(NamedTuple):
    """One rank's part of one step, before any sample is loaded."""

    takes: list[Take]  # of each feed
    passes: Sequence[tuple[int, int]]  # the start and end of each among the step's samples
    sources: Any = None  # in a Mix, the number of each sample's feed


class MixtureSplit(Split):
    """A training split over several feeds. Every step is full, since a source that runs out starts again."""

    def __init__(self, feeds: list[Feed], pipeline: Pipeline) -> None:
        self.feeds = feeds
        super().__init__(True, pipeline)
        self._saved: list[Mapping[str, Any]] = []  # the places before and after training's latest batch
        self._places: list[Place] = []  # the same, once training has read a batch
        self._steps: Generator[tuple[Batch, Place], None, None] | None = None  # training's read
        self._is_outdated = False  # whether that was planned with other weights

    # What a subclass implements

    def describe(self) -> str:
        """Say in a few words what a batch is made of."""
        raise NotImplementedError

    def plan_steps(self, place: Place) -> Iterator[StepPlan]:
        """Yield the steps from a place on, without end."""
        raise NotImplementedError

    def _assemble(self, plan: StepPlan, loaded: list[list[Any]], place: Place, last: bool) -> Batch:
        """Make the batch that follows a place, from the passes that each feed has loaded."""
        raise NotImplementedError

    def _count_steps(self, lengths: list[int | None]) -> int | None:
        """The steps in an epoch, if they follow from what is known of the feeds' lengths."""
        raise NotImplementedError

    def _sequence(self, epoch: int) -> int:
        """The sequence of the feeds that an epoch reads."""
        raise NotImplementedError

    def _place_at(self, epoch: int, position: int, saved: Mapping[str, Any]) -> Place:
        """The place from which to read at a position. `saved` is the nearest one that is known, or is empty."""
        raise NotImplementedError

    def _limit_weights(self) -> list[int]:
        """The proportions in which the sources share a limit."""
        raise NotImplementedError

    def probe_rows(self) -> int:
        """The number of the smallest parts into which a step can be cut."""
        raise NotImplementedError

    def probe_pass(self, rows: Indices, seed: int, load: Callable[[int, Indices], Any]) -> Any:
        """Make a pass of some such parts. `load(feed, positions)` gives those samples of a batch of one source."""
        raise NotImplementedError

    # Reading

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        place = self._place_at(epoch, position, {})
        with closing(self._read_from(place, peeking=self._steps is not None)) as steps:  # or it would end the workers
            for batch, _ in steps:
                yield batch

    def peek(self) -> Any:
        with closing(self._read_from(self._place_at(0, 0, {}), peeking=True)) as steps:
            batch, _ = next(steps)
        return next((inputs for inputs, _ in batch.passes), None)

    def read_for_training(self, epoch: int, position: int) -> Generator[Batch, None, None]:
        saved = self.placement.cluster.broadcast(self._saved_places())  # a rank that has joined has none
        exact = [place for place in saved if (place["epoch"], place["position"]) == (epoch, position)]
        place = self._place_at(epoch, position, (exact or saved or [{}])[-1])
        for feed, taken in zip(self.feeds, place.taken, strict=True):
            needed = range(taken, taken + (self.num_batch or 0) * feed.split.batch_size)
            feed.begin_epoch(epoch, position, self._sequence(epoch), needed)
        self._places = [place]
        try:
            while self._places[-1].epoch == epoch:
                yield self._next_batch(self._places[-1])
        finally:
            self._close_steps()

    def revise(self, batch: Batch) -> Batch:
        return self._next_batch(self._places[0]) if self._is_outdated else batch

    def _next_batch(self, place: Place) -> Batch:
        if self._steps is None or self._is_outdated:
            self._close_steps()
            self._steps = self._read_from(place, peeking=False)
            self._is_outdated = False
        batch, following = next(self._steps)
        self._places = [place, following]
        return batch

    def _close_steps(self) -> None:
        if self._steps is not None:
            self._steps.close()
            self._steps = None

    def _read_from(self, place: Place, peeking: bool) -> Generator[tuple[Batch, Place], None, None]:
        """Yield the rest of an epoch's batches, each with the place after it."""
        epoch = place.epoch
        known_steps = self.num_batch
        plans = self.plan_steps(place)
        if known_steps:  # or workers would load beyond the end
            remaining = max(1, known_steps - place.position // self.batch_size)
            plans = (plan for _, plan in zip(range(remaining), plans, strict=False))
        plans, *copies = tee(plans, 1 + len(self.feeds))
        with ExitStack() as stack:
            loaders = []
            for number, (feed, copy, mark) in enumerate(zip(self.feeds, copies, place.marks, strict=True)):
                takes = map(itemgetter(number), (plan.takes for plan in copy))
                loader = feed.load(takes, epoch, self._sequence(epoch), mark, peeking)
                loaders.append(stack.enter_context(closing(loader)))
            for plan, *results in zip(plans, *loaders, strict=False):
                marks = [mark for _, mark in results]
                position = place.position + self.batch_size
                steps = known_steps or self._count_steps(
                    [feed.length(mark) for feed, mark in zip(self.feeds, marks, strict=True)]
                )
                last = steps is not None and position >= steps * self.batch_size
                batch = self._assemble(plan, [passes for passes, _ in results], place, last)
                taken = [take.end for take in plan.takes]
                place = Place(epoch + 1, 0, taken, marks) if last else Place(epoch, position, taken, marks)
                yield batch, place
                if last:
                    return

    # Resuming

    def _saved_places(self) -> list[Mapping[str, Any]]:
        """The places on both sides of the latest batch, whose step may not be done. Feeds go by name, as in a fork."""
        names = [feed.name for feed in self.feeds]
        return [
            place._asdict() | {key: dict(zip(names, getattr(place, key), strict=True)) for key in ("taken", "marks")}
            for place in self._places
        ] or self._saved

    def state_dict(self) -> dict[str, Any]:
        return {"places": self._saved_places(), "feeds": {feed.name: feed.state_dict() for feed in self.feeds}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._places = []
        self._saved = list(state.get("places", ()))
        for feed in self.feeds:
            feed.load_state_dict(state.get("feeds", {}).get(feed.name, {}))

    # The rest of Split's interface, which is passed on to the sources

    @property
    def num_batch(self) -> int | None:
        lengths = [feed.length() for feed in self.feeds]
        return None if None in lengths else self._count_steps(lengths)

    @property
    def num_total(self) -> int | None:
        steps = self.num_batch
        return steps and steps * self.batch_size

    @property
    def placement(self) -> Placement:
        return self._placement

    @placement.setter
    def placement(self, placement: Placement) -> None:
        self._placement = placement
        for feed in self.feeds:
            seed = seeding.derive_seed(placement.seed, "source", feed.name)
            feed.split.placement = replace(placement, seed=seed, workers=feed.own_workers or placement.workers)

    def connect(self, placement: Placement) -> None:
        super().connect(placement)
        self.load_state_dict({})
        for feed in self.feeds:
            feed.split.connect(feed.split.placement)
            if (normalize := feed.split.pipeline.normalize) is not None:
                normalize.to(placement.device)  # type: ignore[attr-defined]

    def check_repeatability(self) -> list[str]:
        warnings = []
        for feed in self.feeds:
            warnings += [f"{feed.name}: {warning}" for warning in feed.split.check_repeatability()]
            if feed.split.differs_by_rank:
                raise ConfigError(
                    f"The source {feed.name} differs by rank. Give every rank all of it: dtrain divides each step."
                )
            if isinstance(feed, StreamFeed) and not feed.split.first_items(1):
                raise ConfigError(f"The source {feed.name} is empty. Give it samples, or leave it out.")
        return warnings

    def limit(self, limit: order.Limit) -> None:
        """Use a share of each source, or a count of samples that the sources provide together."""
        self._first_fingerprint = None
        for feed in self.feeds:
            feed.release()
            feed.split.limit(None if isinstance(limit, int) else limit)
        if isinstance(limit, int):
            weights = self._limit_weights()
            for feed, weight in zip(self.feeds, weights, strict=True):
                feed.split.limit(max(1, limit * weight // sum(weights)))

    def use_cache(self, name: str | None) -> None:
        for feed in self.feeds:
            feed.split.use_cache(name and f"{feed.name} {name}")

    def speedups(self) -> list[Speedup]:
        return list({repr(speedup): speedup for feed in self.feeds for speedup in feed.split.speedups()}.values())

    def _compute_fingerprint(self) -> Fingerprint:
        fingerprint = Fingerprint()
        fingerprint.add("the list of sources", [type(self).__name__, *(feed.name for feed in self.feeds)])
        for feed in self.feeds:
            feed.release()
            own = Fingerprint.from_text(feed.split.fingerprint(recompute=True))
            fingerprint.parts |= {f"in the source {feed.name}, {name}": part for name, part in own.parts.items()}
            fingerprint.unseen += [f"in the source {feed.name}, {clause}" for clause in own.unseen]
        return fingerprint

    def close(self) -> None:
        self._close_steps()
        for feed in self.feeds:
            feed.release()
            feed.split.close()
