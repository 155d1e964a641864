"""The order that a DataLoader's own sampler or batch sampler gives, as a function of the seed and the epoch."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from dtrain.cluster.local import Cluster
from dtrain.data.datasets import has_length, set_epoch
from dtrain.data.order import EpochPlan, Indices
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils import seeding

MAX_EPOCH_INDICES = 1 << 27  # a longer sampler is as good as endless, and is read as a stream


class SamplerOrder:
    """Lists a sampler's indices ahead for each epoch, so that they can be divided and resumed like dtrain's own."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.is_sharded = False  # whether each rank's sampler gives that rank's samples only; `probe` finds out

    def __len__(self) -> int:
        return len(self._loader.sampler)

    def can_be_listed(self) -> bool:
        """Whether an epoch has an end, and consists of integer indices."""
        batches = self._loader.batch_sampler
        if not has_length(batches) or len(batches) * (self._loader.batch_size or 1) > MAX_EPOCH_INDICES:
            return False
        with self._seeded(0, 0):
            first = next(iter(batches), None)
        return isinstance(first, Collection) and all(np.ndim(key) == 0 and hasattr(key, "__index__") for key in first)

    @property
    def makes_batches(self) -> bool:
        """Whether the sampler decides the batches. If not, it only gives an order, which is cut by `batch_size`."""
        return self.is_sharded or self._loader.batch_size is None

    def probe(self, seed: int, cluster: Cluster) -> bool:
        """List the first epoch twice, set `is_sharded`, and return whether both are equal. Every rank calls this."""
        first = digest.of_object(self._list_batches(seed, 0))
        second = digest.of_object(self._list_batches(seed, 0))
        self.is_sharded = len(set(cluster.all_gather(first))) > 1
        return first == second

    def list_indices(self, seed: int, epoch: int) -> Indices:
        """Return an epoch's indices, for a sampler that does not make batches."""
        with self._seeded(seed, epoch):
            return np.fromiter(self._loader.sampler, np.int64)

    def plan(self, seed: int, epoch: int, cluster: Cluster) -> EpochPlan:
        """Return an epoch's batches as steps. Where the ranks' samplers differ, a step has a batch from each."""
        batches = self._list_batches(seed, epoch)
        if self.is_sharded:
            steps = zip_longest(*cluster.all_gather(batches), fillvalue=np.empty(0, np.int64))
            batches = [np.concatenate(step) for step in steps]
        if not batches:
            raise ConfigError("A loader's sampler gave no batch. It must start anew each time it is read.")
        return EpochPlan.from_batches(batches)

    def _list_batches(self, seed: int, epoch: int) -> list[Indices]:
        with self._seeded(seed, epoch):
            return [np.fromiter(batch, np.int64) for batch in self._loader.batch_sampler if len(batch)]

    @contextmanager
    def _seeded(self, seed: int, epoch: int) -> Iterator[None]:
        """Seed the global generators and the samplers' own for an epoch, and restore them afterwards."""
        loader = self._loader
        samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
        set_epoch(epoch, loader.dataset, *samplers)
        with seeding.RngStream(seeding.derive_seed(seed, "stream", epoch)), ExitStack() as undo:
            for generator in {getattr(sampler, "generator", None) for sampler in samplers}:
                if isinstance(generator, torch.Generator):
                    undo.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(seeding.derive_seed(seed, generator.initial_seed(), epoch))
            if loader.generator is None:  # the loader would draw its workers' seed, before it asks the sampler
                torch.empty((), dtype=torch.int64).random_()
            yield
