"""The order that a DataLoader's own sampler or batch sampler gives, as a function of the seed and the epoch."""

from collections.abc import Collection, Iterator, Sized
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from dtrain.cluster.local import Cluster
from dtrain.data.order import Plan, Rows
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils import seeding

MOST = 1 << 27  # items in an epoch; a longer sampler is as good as endless, and is read as a stream


def set_epoch(epoch: int, *owners: Any) -> bool:
    """Call that method of each owner that has it. Returns whether any has."""
    methods = [method for owner in owners if callable(method := getattr(owner, "set_epoch", None))]
    for method in methods:
        method(epoch)
    return bool(methods)


def has_length(source: Any) -> bool:
    """A DataLoader or a BatchSampler has `__len__` even where what it reads has none."""
    try:
        return isinstance(source, Sized) and len(source) >= 0
    except (TypeError, NotImplementedError):
        return False


class SamplerOrder:
    """Draws each epoch's indices ahead, so that they can be divided and sought like dtrain's own."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._sharded = False  # each rank's sampler gives that rank's samples only

    def __len__(self) -> int:
        return len(self._loader.sampler)

    def can_be_listed(self) -> bool:
        """Whether an epoch has an end, and consists of row numbers."""
        batches = self._loader.batch_sampler
        if not has_length(batches) or len(batches) * (self._loader.batch_size or 1) > MOST:
            return False
        with self._seeded(0, 0):
            first = next(iter(batches), None)
        return isinstance(first, Collection) and all(np.ndim(key) == 0 and hasattr(key, "__index__") for key in first)

    @property
    def makes_batches(self) -> bool:
        """If not, it only gives an order, which is cut by `batch_size`."""
        return self._sharded or self._loader.batch_size is None

    def examine(self, seed: int, cluster: Cluster) -> tuple[bool, bool]:
        """Whether it gives the same again, and whether it differs by rank. Every rank calls this."""
        first, second = (digest.of(self._batches(seed, 0)) for _ in range(2))
        self._sharded = len(set(cluster.exchange(first))) > 1
        return first == second, self._sharded

    def rows(self, seed: int, epoch: int) -> Rows:
        with self._seeded(seed, epoch):
            return np.fromiter(self._loader.sampler, np.int64)

    def plan(self, seed: int, epoch: int, cluster: Cluster) -> Plan:
        """Where the ranks' samplers differ, a step is made of a batch from each."""
        batches = self._batches(seed, epoch)
        if self._sharded:
            steps = zip_longest(*cluster.exchange(batches), fillvalue=np.empty(0, np.int64))
            batches = [np.concatenate(step) for step in steps]
        if not batches:
            raise ConfigError("A loader's sampler gave no batch. It must start anew each time it is read.")
        return Plan.of_batches(batches)

    def _batches(self, seed: int, epoch: int) -> list[Rows]:
        with self._seeded(seed, epoch):
            return [np.fromiter(batch, np.int64) for batch in self._loader.batch_sampler if len(batch)]

    @contextmanager
    def _seeded(self, seed: int, epoch: int) -> Iterator[None]:
        loader = self._loader
        samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
        set_epoch(epoch, loader.dataset, *samplers)
        with seeding.RngStream(seeding.derive(seed, "stream", epoch)), ExitStack() as undo:
            for generator in {getattr(sampler, "generator", None) for sampler in samplers}:
                if isinstance(generator, torch.Generator):
                    undo.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(seeding.derive(seed, generator.initial_seed(), epoch))
            if loader.generator is None:  # as the loader would, for its workers, before it asks the sampler
                torch.empty((), dtype=torch.int64).random_()
            yield
