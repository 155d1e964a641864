"""Splits that are read in order: iterable data sets, and loaders that iterate in their own way."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from dtrain import log
from dtrain.data import order
from dtrain.data.fingerprint import fingerprints
from dtrain.data.reading.pipeline import Pipeline, SampleReader
from dtrain.data.rng.seeds import Seeds
from dtrain.data.sampler import has_length
from dtrain.data.splits.base import Batch, Remedy, Split
from dtrain.data.splits.cursor import Cursor, Item, Stream, digest_of
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils import nests

AHEAD = 8  # steps that ranks with streams of their own read before they compare counts
_SIGNATURE = 16  # samples by which two readings are told apart


class _Group(NamedTuple):
    """The items that one step takes from this rank's stream."""

    items: list[Item]
    samples: int
    last: bool
    following: Sequence[Item] = ()  # those that have been read ahead


class StreamSplit(Split):
    """With `batched`, each item is a ready batch, and makes one pass.

    If all ranks see the same stream, each reads all of it and keeps its share, and every promise holds. A stream
    that differs by rank has been sharded by the user, so each rank trains on all of its own.
    """

    def __init__(self, source: Any, training: bool, pipeline: Pipeline, batched: bool) -> None:
        super().__init__(training, pipeline)
        self.source, self.batched, self.shuffle = source, batched, False
        self._stream, self._reader = Stream(source, training), SampleReader(pipeline, pipeline.own_generators(), True)
        self._lengths = self._own_length()  # in items; of each rank's stream, if they differ
        self._sharded = False
        self._limits: list[int] = []  # likewise
        self._state: Mapping[str, Any] = {}
        self._following: Sequence[Item] = ()  # the items after the state's position
        self._readings = 0

    def _own_length(self) -> list[int]:
        return [len(self.source)] if has_length(self.source) else []

    @property
    def _counts(self) -> list[int]:
        return list(map(min, self._lengths, self._limits)) if self._limits else self._lengths

    @property
    def num_total(self) -> int | None:
        return sum(self._counts) if self._lengths and not self.batched else None

    @property
    def num_batch(self) -> int | None:
        counts = (order.count_batches(n, self._quota(rank), self._joins) for rank, n in enumerate(self._counts))
        return max(counts, default=None)

    @property
    def _joins(self) -> bool:
        return self.training and not self.batched

    @property
    def _place(self) -> tuple[int, int]:
        """Which stream this is, and of how many."""
        return (self.placement.cluster.rank, self.placement.cluster.size) if self._sharded else (0, 1)

    def _quota(self, rank: int) -> int:
        """The items that one step takes from a rank's stream."""
        total = self.placement.cluster.size * self.passes if self.batched else self.step_size
        return _dealt(total, rank, self._place[1])

    def examine(self) -> list[str]:
        cluster, count = self.placement.cluster, 1 if self.batched else _SIGNATURE
        if (why_not := self._stream.try_state(self.placement.seed, count)) and self.training:
            log.data.info("The stream's state_dict %s, so a resume reads up to its place.", why_not)
        try:
            signature, again = (digest_of(self._first(count)) for _ in range(2))
            caveats = [] if signature == again else [self.not_repeatable("stream")]
        except digest.CannotTell as why:
            signature = ""
            caveats = [
                f"dtrain cannot tell whether {self.name} is the same each time and on each rank, as it assumes: {why}."
                " Have the stream give tensors, numbers and texts."
            ]
        signatures, lengths = zip(*cluster.exchange((signature, self._own_length())), strict=True)
        self._sharded = len(set(signatures)) > 1
        self._lengths = [length for (length,) in lengths[: self._place[1]]] if all(lengths) else []
        if self._sharded:
            caveats.append(self.differs_by_rank("stream"))
        elif self.batched and self.training and cluster.size * self.passes > 1:
            caveats.append(
                f"The training loader makes its own batches, and a step takes {cluster.size * self.passes} of them."
                " The result then depends on the number of workers and on accumulate."
            )
        if self.placement.workers and not hasattr(self.source, "num_workers"):
            caveats.append("num_workers has no effect on a stream. Wrap it in a DataLoader if it can be divided.")
        return caveats

    def _first(self, count: int) -> list[Item]:
        self._readings += 1
        with closing(self._stream.open(self.placement.seed, 0)) as cursor:
            return cursor.take(count)

    def limit(self, limit: order.Limit) -> None:
        """It keeps the beginning of the first epoch, in whole batches if it has its own."""
        self._limits = []
        if isinstance(limit, str):
            if not self._lengths:
                setting = "limit_train" if self.training else "limit_valid"
                raise ConfigError(f"{setting} = {limit}: the stream's length is unknown. Give a number of samples.")
            self._limits = [order.limited(length, limit) for length in self._lengths]
        elif limit:
            each, streams = max(1, self._samples(self._first(1))), self._place[1]
            items = math.ceil(limit / max(self.placement.cluster.exchange(each)))
            self._limits = [_dealt(items, rank, streams) for rank in range(streams)]

    def use_cache(self, name: str | None) -> None:
        if name is not None:
            log.data.warning("cache has no effect on the %s split, which is a stream.", name)

    def remedies(self) -> list[Remedy]:
        return [({}, "give the stream a DataLoader with more workers, among which it divides its samples")]

    def _fingerprint(self) -> fingerprints.Fingerprint:
        if self._sharded:
            return fingerprints.Fingerprint(unseen=[f"{self.name} differs by rank"])
        source: Any = self.source.dataset if isinstance(self.source, DataLoader) else self.source
        read = None if getattr(self.source, "num_workers", 0) else self._some_items
        found = fingerprints.of_source(self.name, source, len(source) if has_length(source) else None, read)
        if self.batched and not self.training:  # the size of its batches may change
            found.drop_samples()
        found.add("the limit", self._limits)
        return found

    def _some_items(self, turn: int) -> list[Any]:
        self._readings += 1
        with closing(self._stream.open(turn, 0)) as cursor:
            return [item for _, item in cursor.take((1 if self.batched else 4) * (1 + turn))]

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._state)
        if state.get("mark") and self._following:  # the rehearsal of a seek has shown that they can be read
            state["following"] = len(self._following), digest_of(list(self._following))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state, self._following, self._stream.ended = state, (), None

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        while True:
            self._readings += 1
            own = self._readings
            with closing(self._read(epoch, position)) as batches:
                for batch in batches:
                    state, following = self._state, self._following
                    yield batch
                    position, self._state, self._following = position + batch.samples, state, following
                    # Another reading, as by a hook, has moved a stream that keeps its own place.
                    if self._readings != own and self._stream.owner is not None and not batch.last:
                        break
                else:
                    return

    def _read(self, epoch: int, position: int) -> Generator[Batch, None, None]:
        state, (rank, streams) = self._state_at(epoch, position), self._place
        seeds = self.seeds(epoch, rank)
        self._reader.seeder.search_again()
        # Without a state, the samples before the position have to be counted.
        done, index = (position, state["items"]) if state else (0, 0)
        cursor, waiting = self._seek(epoch, state)
        with closing(cursor):
            while self.batched and not self._sharded and done < position and (skipped := cursor.take(1)):
                done += self._samples(skipped)
            for items, samples, last, following in self._steps(self._groups(cursor, waiting)):
                done, index = done + samples, items[-1][0] + 1 if items else index
                if done > position:
                    passes = self._passes(items, seeds, epoch)
                    self._state = {"epoch": epoch, "position": done, "place": [rank, streams], "items": index}
                    self._state["mark"] = cursor.mark_before(index)
                    self._following = following
                    yield Batch(passes, samples, last)
        if not done:
            raise ConfigError("A stream gave no samples. It must start anew each time it is read.")

    def _seek(self, epoch: int, state: Mapping[str, Any]) -> tuple[Cursor, list[Item]]:
        """A reading at the state's position, and the items that it has read beyond.

        If the stream's own state does not lead to the items that followed it, the epoch is read from its start.
        """
        mark = state.get("mark") if self._stream.seeks else None
        if not mark or "following" not in state:
            return self._advanced(self._open(epoch, mark), state.get("items", 0)), []
        count, expected = state["following"]
        for start in (mark, None):
            cursor = self._advanced(self._open(epoch, start), state["items"])
            if digest_of(following := cursor.take(count)) == expected:
                return cursor, following
            cursor.close()
            self._stream.ended = None
        log.data.warning(
            "Resume is not exact: the stream does not go on with the samples that it had next. Its state_dict must"
            " hold all of its place, with any buffer."
        )
        return self._advanced(self._open(epoch, mark), state["items"]), []

    def _advanced(self, cursor: Cursor, index: int) -> Cursor:
        try:
            while cursor.index < index and cursor.take(min(index - cursor.index, self._quota(self._place[0]))):
                pass
        except BaseException:
            cursor.close()
            raise
        return cursor

    def _state_at(self, epoch: int, position: int) -> Mapping[str, Any]:
        """The state, if it is of this position on every rank."""
        state = self.state_dict()
        fits = [state.get(key) for key in ("epoch", "position", "place")] == [epoch, position, list(self._place)]
        if self._sharded and position:
            fits = all(self.placement.cluster.exchange(fits))
        return state if fits else {}

    def _open(self, epoch: int, mark: Any) -> Cursor:
        stream, seed, before = self._stream, self.placement.seed, self._state
        if self._limits or not self.training:
            return stream.open(seed, 0, mark)
        follows = before.get("epoch") == epoch - 1 and before["place"] == list(self._place)
        if follows and before["mark"] and stream.seeks and stream.ended != epoch - 1:
            # What a stream does at its end, such as going on to other files, belongs to the next epoch's start.
            with closing(stream.open(seed, epoch - 1, before["mark"])) as cursor:
                cursor.take(before["items"] - cursor.index + 1)
        return stream.open(seed, epoch, mark)

    def _groups(self, cursor: Cursor, waiting: list[Item]) -> Iterator[_Group]:
        rank = self._place[0]
        quota, spare = self._quota(rank), int(self._joins)

        def fill(count: int) -> bool:
            left = self._limits[rank] - cursor.index if self._limits else count
            waiting.extend(cursor.take(max(0, min(count - len(waiting), left))))
            return len(waiting) >= count

        while True:
            if cursor.wants_mark and fill(quota):
                cursor.mark()
            if not fill(quota + spare + 1):
                yield from [_Group(waiting, self._samples(waiting), True)] if waiting else []
                return
            yield _Group(waiting[:quota], self._samples(waiting[:quota]), False, waiting[quota:])
            del waiting[:quota]

    def _steps(self, groups: Iterator[_Group]) -> Iterator[_Group]:
        """The groups, with their samples and their end counted over all ranks."""
        if not self._sharded:
            yield from groups
            return
        more = True
        while more:  # a rank whose stream has ended goes on with empty shares
            own = list(islice(groups, AHEAD))
            counts, ends = zip(
                *self.placement.cluster.exchange(([group.samples for group in own], not own or own[-1].last)),
                strict=True,
            )
            more, steps = not all(ends), max(map(len, counts))
            for i in range(steps):
                samples = sum(count[i] for count in counts if i < len(count))
                group = own[i] if i < len(own) else _Group([], 0, False)
                yield group._replace(samples=samples, last=not more and i == steps - 1)

    def _samples(self, items: list[Item]) -> int:
        return sum(nests.count_samples(item) for _, item in items) if self.batched else len(items)

    def _passes(self, items: list[Item], seeds: Seeds, epoch: int, whole: bool = False) -> list[tuple[Any, int]]:
        """This rank's passes over a step's items, or with `whole` one pass over all of them."""
        if not items:
            return []
        (rank, streams), quota = self._place, self._quota(self._place[0])
        share = replace(self.share(quota), rank=0, ranks=1) if self._sharded else self.share(quota)
        share = order.Share(quota) if whole else share
        by_row = {index * streams + rank: item for index, item in items}
        passes: Sequence[tuple[Any, Sequence[int]]]
        if self.batched:
            own = [list(by_row.items())[start] for start, _ in share.cuts(len(items))]
            passes = [(item, range(row << 24, (row << 24) + nests.count_samples(item))) for row, item in own]
        else:
            passes = self._reader.passes(by_row, list(by_row), seeds.part(items[0][0], items[-1][0] + 1), share)
        return [(self.finished(inputs, rows, epoch), len(rows)) for inputs, rows in passes]

    def peek(self) -> Any:
        items = self._first(1 if self.batched else math.ceil(self.batch_size / self.passes))
        return next((inputs for inputs, _ in self._passes(items, self.seeds(0), 0, whole=True)), None)


def _dealt(total: int, rank: int, ranks: int) -> int:
    """A rank's part of `total`, and at least one."""
    return max(1, (total + ranks - 1 - rank) // ranks)
