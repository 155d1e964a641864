"""Feeds: each source of a mixture as one endless sequence of samples, of which any stretch can be loaded.

The sequence goes through the source lap after lap, each in a new order. A sample's random draws depend on its position
in the sequence, and so on no rank, pass or worker.
"""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import tee
from typing import Any, NamedTuple

import numpy as np

from dtrain.data.order import Indices, Piece
from dtrain.data.splits.base import Split
from dtrain.data.splits.cursor import Cursor
from dtrain.data.splits.indexed import IndexedSplit
from dtrain.data.splits.stream import StreamSplit
from dtrain.errors import ConfigError

Mark = Mapping[str, Any] | None  # plain data by which a feed finds a position again without counting up to it

_LAPS_PER_SEQUENCE = 100_003
_MAX_LAP_KEY = 1 << 31  # a sampler may seed numpy's legacy generator with its epoch
_SKIPPED_AT_ONCE = 256


class Take(NamedTuple):
    """The stretch of a feed that one step takes over all ranks, and the part of it in each of this rank's passes."""

    start: int
    end: int
    passes: list[tuple[int, int]]  # the start and end of each, which may be equal


class Feed:
    """One source of a mixture. It has any number of sequences, since each epoch of a Zip begins a new one."""

    def __init__(self, name: str, split: Split, batch_size: int | None, workers: int) -> None:
        self.name = name
        self.split = split
        self.own_batch_size = batch_size
        self.own_workers = workers

    @property
    def makes_batches(self) -> bool:
        """Whether the source gives ready batches, each of which then has one position."""
        return False

    def length(self, mark: Mark = None) -> int | None:
        """The positions in a lap. A stream that does not tell has one once a `mark` has seen its end."""
        raise NotImplementedError

    def begin_epoch(self, epoch: int, position: int, sequence: int, needed: range) -> None:
        """Prepare for training in an epoch, which may take the `needed` positions. Every rank calls this."""

    def load(
        self, takes: Iterator[Take], epoch: int, sequence: int, mark: Mark, peeking: bool
    ) -> Generator[tuple[list[Any], Mark], None, None]:
        """Yield the passes of each take, None for an empty one, and a mark of its end. `mark` is of the start."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the state for the next `begin_epoch`."""

    def release(self) -> None:
        """End any read that is under way, since something else is about to read the source."""


class IndexedFeed(Feed):
    """A source whose samples have indices. Each rank loads only its own, ahead of time if there are workers."""

    split: IndexedSplit

    def __init__(self, name: str, split: Split, batch_size: int | None, workers: int) -> None:
        super().__init__(name, split, batch_size, workers)
        self._listed: dict[int, Indices] = {}  # a sampler's laps, as they were when the epoch began

    def length(self, mark: Mark = None) -> int:
        return self.split.num_kept

    def begin_epoch(self, epoch: int, position: int, sequence: int, needed: range) -> None:
        split = self.split
        split.hold_epoch(epoch, position)
        if split.sampler is None:
            return
        if position:
            self._listed = split.placement.cluster.broadcast(self._listed)
        else:
            laps = range(needed.start // self.length(), -(-needed.stop // self.length()))
            keys = [_lap_key(sequence, lap) for lap in laps]
            self._listed = {key: split.ordering(key) for key in keys}

    def load(
        self, takes: Iterator[Take], epoch: int, sequence: int, mark: Mark, peeking: bool
    ) -> Generator[tuple[list[Any], Mark], None, None]:
        takes, ahead = tee(takes)
        with closing(self.split.load_pieces(self._pieces(ahead, sequence), epoch, peeking)) as loaded:
            for take in takes:
                yield [next(loaded) if end > start else None for start, end in take.passes], None

    def _pieces(self, takes: Iterator[Take], sequence: int) -> Iterator[Piece]:
        length = self.length()
        ordered_lap = -1
        ordering = np.empty(0, np.int64)
        for start, end in (stretch for take in takes for stretch in take.passes if stretch[1] > stretch[0]):
            parts = []
            for lap in range(start // length, (end - 1) // length + 1):
                if lap != ordered_lap:
                    ordered_lap = lap
                    ordering = self._ordering(_lap_key(sequence, lap), length)
                parts.append(ordering[max(0, start - lap * length) : end - lap * length])
            yield Piece(start, parts[0] if len(parts) == 1 else np.concatenate(parts))

    def _ordering(self, key: int, length: int) -> Indices:
        ordering = self._listed[key] if key in self._listed else self.split.ordering(key)
        return ordering if len(ordering) == length else np.resize(ordering, length)  # a hook may have resized the set

    def state_dict(self) -> dict[str, Any]:
        listed = self._listed if self.split.placement.cluster.is_chief else {}
        return {"split": self.split.state_dict(), "listed": list(listed.items())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.split.load_state_dict(state.get("split", {}))
        self._listed = dict(state.get("listed", ()))


class StreamFeed(Feed):
    """A source that is read in order. Each rank reads all of it, and transforms and collates only its own samples."""

    split: StreamSplit

    def __init__(self, name: str, split: Split, batch_size: int | None, workers: int) -> None:
        super().__init__(name, split, batch_size, workers)
        self._reader: _SequenceReader | None = None  # it outlasts a `load`, so that the next one need not seek

    @property
    def makes_batches(self) -> bool:
        return self.split.batched

    def length(self, mark: Mark = None) -> int | None:
        if self.split.num_items or not mark:
            return self.split.num_items
        return mark["length"] or self.split.item_limit or None

    def load(
        self, takes: Iterator[Take], epoch: int, sequence: int, mark: Mark, peeking: bool
    ) -> Generator[tuple[list[Any], Mark], None, None]:
        seeds = self.split.epoch_seeds(epoch)
        for take in takes:
            if take.end == take.start:
                yield [None] * len(take.passes), mark
                continue
            if self._reader is None or (self._reader.sequence, self._reader.position) != (sequence, take.start):
                self.release()
                self._reader = _SequenceReader(self, sequence, take.start, mark)
            items = dict(enumerate(self._reader.take(take.end - take.start), take.start))
            mark = self._reader.mark()
            passes = [self.split.make_piece(items, range(start, end), seeds, epoch) for start, end in take.passes]
            yield passes, mark

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.release()

    def release(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None


class _SequenceReader:
    """One read through a sequence of a stream, from a position on. It reads one item ahead, to know a lap's end."""

    def __init__(self, feed: StreamFeed, sequence: int, position: int, mark: Mark) -> None:
        mark = mark or {"lap": 0, "lap_start": 0, "bookmark": None, "length": None}
        self.sequence = sequence
        self._feed = feed
        self._lap = mark["lap"]
        self._lap_start = mark["lap_start"]
        self._length = mark["length"]
        self._cursor = self._open(mark["bookmark"])
        self.position = self._lap_start + self._cursor.index
        self._ahead: list[Any] = []
        try:
            while self.position < position:
                self.take(min(position - self.position, _SKIPPED_AT_ONCE))
        except BaseException:
            self.close()
            raise

    def _open(self, bookmark: Any) -> Cursor:
        return self._feed.split.open_anew(_lap_key(self.sequence, self._lap), bookmark)

    def take(self, count: int) -> list[Any]:
        """Return the next items, going on to the next lap where one ends."""
        items = self._ahead + self._read(count - len(self._ahead))
        while len(items) < count:
            if not self._cursor.index:
                raise ConfigError(f"The source {self._feed.name} gave no samples. It must start anew each time.")
            self._end_lap()
            self._lap += 1
            self._lap_start += self._cursor.index
            self._cursor.close()
            self._cursor = self._open(None)
            items += self._read(count - len(items))
        self.position += count
        if self._cursor.is_bookmark_due:
            self._cursor.add_bookmark()
        self._ahead = self._read(1)
        if not self._ahead:
            self._end_lap()
        return items

    def _read(self, count: int) -> list[Any]:
        limit = self._feed.split.item_limit
        return [item for _, item in self._cursor.take(min(count, limit - self._cursor.index) if limit else count)]

    def _end_lap(self) -> None:
        self._length = self._length or self._cursor.index

    def mark(self) -> Mark:
        bookmark = self._cursor.bookmark_before(self.position - self._lap_start)
        return {"lap": self._lap, "lap_start": self._lap_start, "bookmark": bookmark, "length": self._length}

    def close(self) -> None:
        self._cursor.close()


def _lap_key(sequence: int, lap: int) -> int:
    """A number of its own for each lap, which samplers and streams are told as their epoch."""
    return (sequence * _LAPS_PER_SEQUENCE + lap) % _MAX_LAP_KEY
