"""StreamSplit: the split for sources that are read in order, such as iterable datasets and custom loaders."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from dtrain import log
from dtrain.data import order
from dtrain.data.datasets import has_length
from dtrain.data.fingerprint import fingerprints
from dtrain.data.reading.pipeline import Pipeline, SampleReader
from dtrain.data.rng.seeds import Seeds
from dtrain.data.splits.base import Batch, Speedup, Split
from dtrain.data.splits.cursor import Bookmark, Cursor, Item, Stream, digest_items
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils import nests

READ_AHEAD_STEPS = 8  # so many steps are read by the ranks of a sharded stream before they compare counts
_PROBED_SAMPLES = 16  # so many tell two reads of a stream apart
_FINGERPRINT_SAMPLES = 4
_BATCH_INDEX_SHIFT = 24  # the samples of ready batch n count as having the indices from n << 24 on


class _Step(NamedTuple):
    """The items that one step takes from this rank's stream."""

    items: list[Item]
    samples: int
    last: bool
    following: Sequence[Item] = ()  # the items that have been read ahead


class _Shard(NamedTuple):
    """The number of this rank's stream, and the number of different streams."""

    number: int
    total: int


_ONLY_SHARD = _Shard(0, 1)


class StreamSplit(Split):
    """Reads an iterable whose items are samples, or with `batched` ready batches that each make one pass.

    If all ranks see the same stream, each reads all of it and keeps its share, and every promise holds. A stream
    that differs by rank has been sharded by the user, so each rank trains on all of its own.
    """

    def __init__(self, source: Any, training: bool, pipeline: Pipeline, batched: bool) -> None:
        super().__init__(training, pipeline)
        self.source = source
        self.batched = batched
        self.shuffle = False
        self._stream = Stream(source, training)
        self._reader = SampleReader(pipeline, pipeline.generator_finder(), read_once=True)
        self._is_sharded = False
        self._shard_lengths = self._local_length()  # in items; empty if they are unknown
        self._shard_limits: list[int] = []  # in items; empty without a limit
        # The position after the last batch: the "epoch", the samples so far ("position"), the shard ("place"), its
        # "items" so far, and the latest bookmark ("mark").
        self._state: Mapping[str, Any] = {}
        self._following: Sequence[Item] = ()  # the items after the state's position
        self._reads_begun = 0

    # From items to batches

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        while True:
            self._reads_begun += 1
            this_read = self._reads_begun
            with closing(self._read_from(epoch, position)) as batches:
                for batch in batches:
                    state = self._state
                    following = self._following
                    yield batch
                    # Meanwhile there may have been another read, as by a hook.
                    self._state = state
                    self._following = following
                    position += batch.samples
                    was_moved = self._reads_begun != this_read and self._stream.stateful is not None
                    if was_moved and not batch.last:
                        break  # to seek again
                else:
                    return

    def _read_from(self, epoch: int, position: int) -> Generator[Batch, None, None]:
        state = self._state_at(epoch, position)
        shard = self._shard
        seeds = self.epoch_seeds(epoch, shard.number)
        self._reader.seeder.invalidate_search()
        # Without a state, the samples before the position have to be counted.
        samples_done = position if state else 0
        items_done = state["items"] if state else 0
        cursor, buffered = self._seek(epoch, state)
        with closing(cursor):
            if self.batched and not self._is_sharded:
                while samples_done < position and (skipped := cursor.take(1)):
                    samples_done += self._count_samples(skipped)
            steps = self._group_into_steps(cursor, buffered)
            if self._is_sharded:
                steps = self._synchronize_steps(steps)
            for items, samples, last, following in steps:
                samples_done += samples
                if items:
                    items_done = items[-1][0] + 1
                if samples_done > position:
                    passes = self._make_passes(items, seeds, epoch)
                    self._state = {
                        "epoch": epoch,
                        "position": samples_done,
                        "place": list(shard),
                        "items": items_done,
                        "mark": cursor.bookmark_before(items_done),
                    }
                    self._following = following
                    yield Batch(passes, samples, last)
        if not samples_done:
            raise ConfigError("A stream gave no samples. It must start anew each time it is read.")

    def _group_into_steps(self, cursor: Cursor, buffered: list[Item]) -> Iterator[_Step]:
        """Yield the steps of this rank's stream, beginning with the items that are `buffered` already."""
        shard = self._shard.number
        per_step = self._items_per_step(shard)
        lookahead = 2 if self._merges_single else 1  # if so many more items exist, a step is not the last

        def fill_buffer(count: int) -> bool:
            allowed = self._shard_limits[shard] - cursor.index if self._shard_limits else count
            buffered.extend(cursor.take(max(0, min(count - len(buffered), allowed))))
            return len(buffered) >= count

        while True:
            if cursor.is_bookmark_due and fill_buffer(per_step):
                cursor.add_bookmark()
            if not fill_buffer(per_step + lookahead):
                break
            items = buffered[:per_step]
            yield _Step(items, self._count_samples(items), False, buffered[per_step:])
            del buffered[:per_step]
        if buffered:
            yield _Step(buffered, self._count_samples(buffered), True)

    def _synchronize_steps(self, steps: Iterator[_Step]) -> Iterator[_Step]:
        """Yield the steps of a sharded stream, with their samples and their end counted over all ranks.

        A rank whose stream has ended goes on with empty steps.
        """
        all_ended = False
        while not all_ended:
            local_steps = list(islice(steps, READ_AHEAD_STEPS))
            has_ended = not local_steps or local_steps[-1].last
            reports = self.placement.cluster.all_gather(([step.samples for step in local_steps], has_ended))
            sizes_by_rank, ended_by_rank = zip(*reports, strict=True)
            all_ended = all(ended_by_rank)
            count = max(map(len, sizes_by_rank))
            for i in range(count):
                samples = sum(sizes[i] for sizes in sizes_by_rank if i < len(sizes))
                step = local_steps[i] if i < len(local_steps) else _Step([], 0, False)
                yield step._replace(samples=samples, last=all_ended and i == count - 1)

    def _make_passes(
        self, items: list[Item], seeds: Seeds, epoch: int, single_pass: bool = False
    ) -> list[tuple[Any, int]]:
        """Return this rank's finished passes over a step's items, or with `single_pass` one pass over all of them."""
        if not items:
            return []
        shard, shards = self._shard
        per_step = self._items_per_step(shard)
        if single_pass:
            share = order.RankShare(per_step)
        elif self._is_sharded:
            share = replace(self.rank_share(per_step), rank=0, ranks=1)
        else:
            share = self.rank_share(per_step)

        by_index = {index * shards + shard: item for index, item in items}  # no two shards have an index in common
        passes: Sequence[tuple[Any, Sequence[int]]]
        if self.batched:
            indexed = list(by_index.items())
            passes = [_ready_batch_as_pass(*indexed[start]) for start, _ in share.pass_ranges(len(items))]
        else:
            step_seeds = seeds.slice(items[0][0], items[-1][0] + 1)
            passes = self._reader.read_passes(by_index, list(by_index), step_seeds, share)
        return [
            (self.pipeline.finish_pass(collated, indices, epoch, self.placement), len(indices))
            for collated, indices in passes
        ]

    def peek(self) -> Any:
        items = self.first_items(1 if self.batched else math.ceil(self.batch_size / self.passes))
        passes = self._make_passes(items, self.epoch_seeds(0), 0, single_pass=True)
        return next((inputs for inputs, _ in passes), None)

    def first_items(self, count: int) -> list[Item]:
        """Read the first items of the first epoch."""
        self._reads_begun += 1
        with closing(self._stream.open(self.placement.seed, 0)) as cursor:
            return cursor.take(count)

    # As a source of a mixture

    def open_anew(self, epoch: int, bookmark: Bookmark | None) -> Cursor:
        """Open an epoch at a bookmark, or from the stream's first state, whatever an earlier read has left."""
        self._stream.finished_epoch = None
        start = bookmark if self._stream.can_seek else None
        return self._stream.open(self.placement.seed, 0 if self._shard_limits else epoch, start)

    def make_piece(self, items: dict[int, Any], positions: range, seeds: Seeds, epoch: int) -> Any:
        """Return a finished pass of the items at these positions, or None if there are no positions."""
        if not positions:
            return None
        if self.batched:
            collated, positions = _ready_batch_as_pass(positions.start, items[positions.start])
        else:
            own_seeds = seeds.slice(positions.start, positions.stop)
            share = order.RankShare(len(positions))
            ((collated, _),) = self._reader.read_passes(items, list(positions), own_seeds, share)
        return self.pipeline.finish_pass(collated, positions, epoch, self.placement)

    @property
    def num_items(self) -> int | None:
        """The number of samples or ready batches in an epoch, if it is known."""
        return sum(self._epoch_items) if self._shard_lengths else None

    @property
    def item_limit(self) -> int:
        """The most items that a limit leaves, or 0 without one."""
        return sum(self._shard_limits)

    @property
    def differs_by_rank(self) -> bool:
        return self._is_sharded

    # Resuming in mid-epoch

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._state)
        if state.get("mark") and self._following:  # `probe_seeking` has shown that the items can be digested
            state["following"] = len(self._following), digest_items(list(self._following))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._following = ()
        self._stream.finished_epoch = None

    def _state_at(self, epoch: int, position: int) -> Mapping[str, Any]:
        """Return the state if it is of this position on every rank, or else an empty one."""
        state = self.state_dict()
        matches = [state.get(key) for key in ("epoch", "position", "place")] == [epoch, position, list(self._shard)]
        if self._is_sharded and position:
            matches = all(self.placement.cluster.all_gather(matches))
        return state if matches else {}

    def _seek(self, epoch: int, state: Mapping[str, Any]) -> tuple[Cursor, list[Item]]:
        """Return a cursor at the state's position, and the items that it has read beyond.

        If the stream's own state does not lead to the items that followed it, the epoch is read from its start.
        """
        bookmark = state.get("mark") if self._stream.can_seek else None
        if not bookmark or "following" not in state:
            return self._open_at(epoch, bookmark, state.get("items", 0)), []
        count, expected_digest = state["following"]
        for start in (bookmark, None):
            cursor = self._open_at(epoch, start, state["items"])
            following = cursor.take(count)
            if digest_items(following) == expected_digest:
                return cursor, following
            cursor.close()
            self._stream.finished_epoch = None
        log.data.warning(
            "Resume is not exact: the stream does not go on with the samples that it had next. Its state_dict must"
            " hold all of its place, with any buffer."
        )
        return self._open_at(epoch, bookmark, state["items"]), []

    def _open_at(self, epoch: int, bookmark: Bookmark | None, index: int) -> Cursor:
        """Open the stream at a bookmark or at its start, and skip the items before `index`."""
        if self._shard_limits or not self.training:  # every epoch repeats the first
            cursor = self._stream.open(self.placement.seed, 0, bookmark)
        else:
            self._finish_previous_epoch(epoch)
            cursor = self._stream.open(self.placement.seed, epoch, bookmark)
        per_step = self._items_per_step(self._shard.number)
        try:
            while cursor.index < index:
                if not cursor.take(min(index - cursor.index, per_step)):
                    break
        except BaseException:
            cursor.close()
            raise
        return cursor

    def _finish_previous_epoch(self, epoch: int) -> None:
        """Read past the last item of the epoch before, if the stream is not there, as after a resume.

        What a stream does at its end, such as going on to other files, belongs to the next epoch's start.
        """
        stream = self._stream
        state = self._state
        is_of_previous_epoch = state.get("epoch") == epoch - 1 and state["place"] == list(self._shard)
        if is_of_previous_epoch and state["mark"] and stream.can_seek and stream.finished_epoch != epoch - 1:
            with closing(stream.open(self.placement.seed, epoch - 1, state["mark"])) as cursor:
                cursor.take(state["items"] - cursor.index + 1)

    # The size of an epoch and of a step

    @property
    def num_total(self) -> int | None:
        return None if self.batched else self.num_items

    @property
    def num_batch(self) -> int | None:
        steps_by_shard = (
            order.count_batches(items, self._items_per_step(shard), self._merges_single)
            for shard, items in enumerate(self._epoch_items)
        )
        return max(steps_by_shard, default=None)

    def _local_length(self) -> list[int]:
        """Return a list with the length of this rank's stream, or an empty one if that is unknown."""
        return [len(self.source)] if has_length(self.source) else []

    @property
    def _epoch_items(self) -> list[int]:
        """The number of items that an epoch takes from each shard. The list is empty if that is unknown."""
        if self._shard_limits:
            return list(map(min, self._shard_lengths, self._shard_limits))
        return self._shard_lengths

    @property
    def _merges_single(self) -> bool:
        """Whether a last step of one sample joins the step before it."""
        return self.training and not self.batched

    @property
    def _shard(self) -> _Shard:
        return _Shard(self.placement.cluster.rank, self.placement.cluster.size) if self._is_sharded else _ONLY_SHARD

    def _items_per_step(self, shard: int) -> int:
        total = self.placement.cluster.size * self.passes if self.batched else self.step_size
        return _shard_portion(total, shard, self._shard.total)

    def _count_samples(self, items: list[Item]) -> int:
        return sum(nests.count_samples(item) for _, item in items) if self.batched else len(items)

    # The rest of Split's interface

    def check_repeatability(self) -> list[str]:
        cluster = self.placement.cluster
        count = 1 if self.batched else _PROBED_SAMPLES
        why_no_seek = self._stream.probe_seeking(self.placement.seed, count)
        if why_no_seek and self.training:
            log.data.info("The stream's state_dict %s, so a resume reads up to its place.", why_no_seek)

        start_digest, warnings = self._probe_repeatability(count)
        digests, lengths = zip(*cluster.all_gather((start_digest, self._local_length())), strict=True)
        self._is_sharded = len(set(digests)) > 1
        self._shard_lengths = [length for (length,) in lengths[: self._shard.total]] if all(lengths) else []
        if self._is_sharded:
            warnings.append(self._differs_by_rank_warning("stream"))
        elif self.batched and self.training and cluster.size * self.passes > 1:
            warnings.append(
                f"The training loader makes its own batches, and a step takes {cluster.size * self.passes} of them."
                " The result then depends on the number of workers and on accumulate."
            )
        if self.placement.workers and not hasattr(self.source, "num_workers"):
            warnings.append("num_workers has no effect on a stream. Wrap it in a DataLoader if it can be divided.")
        return warnings

    def _probe_repeatability(self, count: int) -> tuple[str, list[str]]:
        """Read the first items twice. Returns their digest, or "" if they have none, and any warning."""
        try:
            first = digest_items(self.first_items(count))
            second = digest_items(self.first_items(count))
        except digest.DigestError as why:
            warning = (
                f"dtrain cannot tell whether {self.name} is the same each time and on each rank, as it assumes: {why}."
                " Have the stream give tensors, numbers and texts."
            )
            return "", [warning]
        return first, [] if first == second else [self._not_repeatable_warning("stream")]

    def limit(self, limit: order.Limit) -> None:
        """Use only the beginning of the first epoch, in whole batches if the stream makes its own."""
        self._shard_limits = []
        if isinstance(limit, str):
            if not self._shard_lengths:
                setting = "limit_train" if self.training else "limit_valid"
                raise ConfigError(f"{setting} = {limit}: the stream's length is unknown. Give a number of samples.")
            self._shard_limits = [order.apply_limit(length, limit) for length in self._shard_lengths]
        elif limit:
            samples_per_item = max(1, self._count_samples(self.first_items(1)))
            items = math.ceil(limit / max(self.placement.cluster.all_gather(samples_per_item)))
            shards = self._shard.total
            self._shard_limits = [_shard_portion(items, shard, shards) for shard in range(shards)]

    def use_cache(self, name: str | None) -> None:
        if name is not None:
            log.data.warning("cache has no effect on the %s split, which is a stream.", name)

    def speedups(self) -> list[Speedup]:
        return [Speedup({}, "give the stream a DataLoader with more workers, among which it divides its samples")]

    def _compute_fingerprint(self) -> fingerprints.Fingerprint:
        if self._is_sharded:
            return fingerprints.Fingerprint(unseen=[f"{self.name} differs by rank"])
        dataset: Any = self.source.dataset if isinstance(self.source, DataLoader) else self.source
        read_samples = None if getattr(self.source, "num_workers", 0) else self._fingerprint_items
        length = len(dataset) if has_length(dataset) else None
        fingerprint = fingerprints.from_dataset(self.name, dataset, length, read_samples)
        if self.batched and not self.training:  # the size of its batches may change
            fingerprint.drop_samples()
        fingerprint.add("the limit", self._shard_limits)
        return fingerprint

    def _fingerprint_items(self, trial: int) -> list[Any]:
        """Read a few items in trial 0, and twice as many under another seed in trial 1."""
        self._reads_begun += 1
        count = 1 if self.batched else _FINGERPRINT_SAMPLES
        with closing(self._stream.open(trial, 0)) as cursor:
            return [item for _, item in cursor.take(count * (1 + trial))]


def _ready_batch_as_pass(index: int, batch: Any) -> tuple[Any, range]:
    """Return a ready batch with an index for each of its samples, by which augmentation tells them apart."""
    first = index << _BATCH_INDEX_SHIFT
    return batch, range(first, first + nests.count_samples(batch))


def _shard_portion(total: int, shard: int, shards: int) -> int:
    """Return how many of `total` items a shard gets when they are dealt out in turn, and at least one."""
    return max(1, (total + shards - 1 - shard) // shards)
