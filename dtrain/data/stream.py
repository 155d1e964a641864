"""Splits that can only be read from the start: iterable data sets, and loaders that batch in their own way."""

import hashlib
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain import nests, seeding
from dtrain.data import order
from dtrain.data.split import Batch, Pipeline, Split
from dtrain.data.workers import Workers
from dtrain.errors import ConfigError

AHEAD = 8  # steps that ranks with streams of their own read before they compare counts
_SIGNATURE = 16  # samples by which two streams are told apart


class _Group(NamedTuple):
    """The items of one step, each with its place in the stream."""

    items: list[tuple[int, Any]]
    last: bool


class StreamSplit(Split):
    """With `batched`, each item is a ready batch, and makes one pass.

    If all ranks see the same stream, each reads all of it and keeps its share, and every promise holds. A stream
    that differs by rank has been sharded by the user, so each rank trains on all of its own.
    """

    def __init__(self, source: Any, training: bool, pipeline: Pipeline, batched: bool) -> None:
        super().__init__(training, pipeline)
        self.source, self.batched, self.shuffle = source, batched, False
        self._lengths = [len(source)] if _has_length(source) else []
        self._sharded = False
        self._workers = Workers()
        self.num_total = self._lengths[0] if self._lengths and not batched else None

    @property
    def num_batch(self) -> int | None:
        counts = (len(order.Batching(n, self._quota(rank), self._joins)) for rank, n in enumerate(self._lengths))
        return max(counts, default=None)

    @property
    def _joins(self) -> bool:
        return self.training and not self.batched

    def _quota(self, rank: int) -> int:
        """The items that one step takes from a rank's stream."""
        size = self.placement.cluster.size
        total = size * self._passes if self.batched else self.step_size
        return max(1, (total + size - 1 - rank) // size) if self._sharded else total

    @property
    def _passes(self) -> int:
        return self.placement.accumulate if self.training else 1

    def examine(self) -> list[str]:
        cluster, caveats = self.placement.cluster, []
        signature = self._signature()
        if signature != self._signature():
            caveats.append(
                f"{'Resume is not exact: the training' if self.training else 'Scores may vary: the validation'} stream"
                " differs each time it is read. It must start anew in __iter__, and shuffle with the global generators"
                " of torch, numpy or random, which dtrain seeds."
            )
        signatures, lengths = zip(*cluster.exchange((signature, self._lengths[:1])), strict=True)
        self._sharded = len(set(signatures)) > 1
        if self._sharded:
            self._lengths = [length[0] for length in lengths] if all(lengths) else []
            self.num_total = sum(self._lengths) if self._lengths and not self.batched else None
            caveats.append(
                f"The {'training' if self.training else 'validation'} stream differs by rank, so each rank reads all"
                " of its own. The result then depends on the number of workers."
            )
        elif self.batched and self.training and cluster.size * self._passes > 1:
            caveats.append(
                f"The training loader makes its own batches, and a step takes {cluster.size * self._passes} of them."
                " The result then depends on the number of workers and on accumulate."
            )
        if self.placement.workers and not hasattr(self.source, "num_workers"):
            caveats.append("num_workers has no effect on a stream. Wrap it in a DataLoader if it can be divided.")
        return caveats

    def _signature(self) -> bytes:
        with closing(self._groups(0, 1 if self.batched else _SIGNATURE)) as groups:
            digest = hashlib.sha256()
            _digest([item for group in islice(groups, 1) for item in group.items], digest)
        return digest.digest()

    def _groups(self, epoch: int, quota: int) -> Generator[_Group, None, None]:
        """The stream draws from random streams of its own, which begin anew with each epoch."""
        epoch = epoch if self.training else 0
        for owner in (
            self.source,
            *(getattr(self.source, part, None) for part in ("dataset", "sampler", "batch_sampler")),
        ):
            getattr(owner, "set_epoch", lambda _: None)(epoch)
        spare, waiting = int(self._joins), list[tuple[int, Any]]()
        try:
            with seeding.undisturbed():
                seeding.seed(seeding.derive(self.placement.seed, "stream", epoch))
                items, state = enumerate(self._workers.iterate(self.source)), seeding.get_state()
            while True:
                with seeding.undisturbed():
                    seeding.set_state(state)
                    waiting += islice(items, quota + spare + 1 - len(waiting))
                    state = seeding.get_state()
                if len(waiting) <= quota + spare:
                    yield from [_Group(waiting, True)] if waiting else []
                    return
                yield _Group(waiting[:quota], False)
                waiting = waiting[quota:]
        finally:
            self._workers.close()

    def _steps(self, groups: Iterator[_Group]) -> Iterator[tuple[list[Any], int, bool]]:
        """Each step's pieces for this rank, its samples over all ranks, and whether it is the last."""
        cluster = self.placement.cluster
        rank, ranks = (0, 1) if self._sharded else (cluster.rank, cluster.size)

        def pieces(group: _Group) -> list[Any]:
            cuts = order.cuts(len(group.items), self._quota(cluster.rank), rank, ranks, self._passes)
            return [group.items[a:b] for a, b in cuts]

        if not self._sharded:
            yield from ((pieces(group), self._samples(group.items), group.last) for group in groups)
            return
        more = True
        while more:  # a rank whose stream has ended goes on with empty shares
            own = list(islice(groups, AHEAD))
            counts, ends = zip(
                *cluster.exchange(([self._samples(g.items) for g in own], not own or own[-1].last)), strict=True
            )
            more, steps = not all(ends), max(map(len, counts))
            for i in range(steps):
                samples = sum(count[i] for count in counts if i < len(count))
                yield pieces(own[i]) if i < len(own) else [], samples, not more and i == steps - 1

    def _samples(self, items: list[tuple[int, Any]]) -> int:
        if not self.batched:
            return len(items)
        # The tensor of fewest dimensions, such as the labels, since a sequence may have time as its first.
        columns = ([tensor for tensor in nests.tensors(item) if tensor.ndim] for _, item in items)
        return sum(len(min(tensors, key=Tensor.dim)) if tensors else 1 for tensors in columns)

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        done, seed = 0, self.sample_seed(epoch)
        with closing(self._groups(epoch, self._quota(self.placement.cluster.rank))) as groups:
            for pieces, samples, last in self._steps(groups):
                if (done := done + samples) > position:
                    yield Batch(
                        [(self._pass(piece, seed, epoch), self._samples(piece)) for piece in pieces], samples, last
                    )
        if not done:
            raise ConfigError("A stream gave no samples. It must start anew each time it is read.")

    def _pass(self, piece: list[tuple[int, Any]], seed: int, epoch: int) -> Any:
        rows = [
            row * self.placement.cluster.size + self.placement.cluster.rank if self._sharded else row
            for row, _ in piece
        ]
        if self.batched:
            return self.finished(piece[0][1], [rows[0] << 24 | i for i in range(self._samples(piece))], epoch)
        items = dict(zip(rows, (item for _, item in piece), strict=True))
        return self.finished(self.pipeline.collated(items, rows, seed), rows, epoch)

    def peek(self) -> Any:
        with closing(self._groups(0, 1 if self.batched else math.ceil(self.batch_size / self._passes))) as groups:
            return next((self._pass(group.items, 0, 0) for group in groups), None)


def _has_length(source: Any) -> bool:
    """A DataLoader has `__len__` even where its data set has none."""
    try:
        len(source)
    except TypeError:
        return False
    return True


def _digest(value: Any, digest: Any) -> None:
    if isinstance(value, Tensor):
        digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
    elif hasattr(value, "values") and callable(value.values):
        _digest(list(value.values()), digest)
    elif isinstance(value, list | tuple):
        for item in value:
            _digest(item, digest)
    elif hasattr(value, "tobytes"):
        digest.update(value.tobytes())
    elif isinstance(value, str | bytes | int | float):
        digest.update(repr(value).encode())
