"""A split of a data set, as the trainer reads it."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from dtrain import nests, seeding
from dtrain.cluster.local import Cluster
from dtrain.data import order
from dtrain.data.draws import Augment, augmented, sample_keys
from dtrain.errors import ConfigError


class Batch(NamedTuple):
    """This rank's part of one step."""

    passes: list[tuple[Any, int]]  # what `step` is given, and how many samples that is
    samples: int  # over all ranks
    last: bool  # of its epoch


@dataclass(frozen=True)
class Placement:
    """Where a split's batches go."""

    seed: int = 0
    accumulate: int = 1
    workers: int = 0
    device: torch.device = seeding.CPU
    channels_last: bool = False
    cluster: Cluster = field(default_factory=Cluster)

    def move(self, batch: Any) -> Any:
        if self.device.type == "cpu":
            return batch
        return nests.map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True), batch)

    def lay_out(self, batch: Any) -> Any:
        return nests.map_tensors(self._lay_out, batch)

    def _lay_out(self, tensor: Tensor) -> Tensor:
        if self.channels_last and tensor.ndim == 4 and tensor.is_floating_point():
            return tensor.to(memory_format=torch.channels_last)
        return tensor if tensor.is_sparse else tensor.contiguous()


@dataclass(frozen=True)
class Pipeline:
    """What is done to a split's samples, in order. `Data` describes each part."""

    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    normalize: Callable[[Tensor], Tensor] | None = None
    augment: Sequence[Augment] = ()

    def collated(self, samples: Any, rows: list[int], seed: int) -> Any:
        """Each sample is fetched and transformed under a seed of its own."""

        def fetched() -> Iterator[Any]:  # a generator, so that a user's StopIteration is an error and ends no epoch
            for row in rows:
                seeding.seed(seeding.derive(seed, row))
                yield samples[row] if self.transform is None else nests.map_input(self.transform, samples[row])

        with seeding.undisturbed():
            return (self.collate or _stacked)(list(fetched()))

    def normalized(self, batch: Any) -> Any:
        return batch if self.normalize is None else nests.map_input(self.normalize, batch)


class Split:
    """Iterating gives the batches of the first epoch.

    A training split's `batch_size` is that of a step, over all ranks. Another's is that of one rank's pass.
    """

    num_total: int | None = None  # None for a stream of unknown length

    def __init__(self, training: bool, pipeline: Pipeline) -> None:
        self.training, self.pipeline = training, pipeline
        self.shuffle = training
        self.batch_size = 64
        self.placement = Placement()

    @property
    def num_batch(self) -> int | None:
        raise NotImplementedError

    def connect(self, placement: Placement) -> None:
        """Say where the batches go."""
        self.placement = placement

    def examine(self) -> list[str]:
        """The promises that cannot be kept with this split, and why. Every rank calls this, before it reads."""
        return []

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        """The batches of an epoch that follow `position` samples."""
        raise NotImplementedError

    def peek(self) -> Any:
        """A first pass of this rank, or None if it has none. No later read is affected."""
        batches = self.read()
        try:
            first = next(batches, None)
            return first.passes[0][0] if first and first.passes else None
        finally:
            batches.close()

    def close(self) -> None:
        """End any processes that reading started."""

    def __iter__(self) -> Iterator[Any]:
        return (inputs for batch in self.read() for inputs, _ in batch.passes)

    def __len__(self) -> int:
        if self.num_batch is None:
            raise TypeError("the split is a stream of unknown length")
        return self.num_batch

    def __bool__(self) -> bool:
        return self.num_total != 0

    @property
    def step_size(self) -> int:
        """The samples in a full Batch, over all ranks."""
        return self.batch_size * (1 if self.training else self.placement.cluster.size)

    def cuts(self, samples: int) -> tuple[tuple[int, int], ...]:
        cluster, passes = self.placement.cluster, self.placement.accumulate if self.training else 1
        return order.cuts(samples, self.step_size, cluster.rank, cluster.size, passes)

    def require_samples_in_every_pass(self, setting: str) -> None:
        cluster, passes = self.placement.cluster, self.placement.accumulate
        last = self.batch_size if self.num_total is None else self.num_total - (len(self) - 1) * self.batch_size
        if any(
            len(order.cuts(n, self.batch_size, cluster.size - 1, cluster.size, passes)) < passes
            for n in (last, self.batch_size)
        ):
            raise ConfigError(
                f"{setting} needs samples in all {cluster.size * passes} passes of each step, and a batch of"
                f" {min(last, self.batch_size)} is too small for that. Choose another batch_size."
            )

    def sample_seed(self, epoch: int) -> int:
        return seeding.derive(self.placement.seed, epoch if self.training else "evaluation")

    def finished(self, collated: Any, rows: list[int], epoch: int) -> Any:
        """A pass on the device, through the pipeline's whole-batch steps."""
        inputs = self.pipeline.normalized(self.placement.move(collated))
        if self.pipeline.augment:
            keys = sample_keys(self.placement.move(torch.tensor(rows)), self.placement.seed, epoch)
            inputs = augmented(inputs, self.pipeline.augment, keys)
        return self.placement.lay_out(inputs)


class Indexed(Split):
    """A split whose samples have numbers, so that any position is a seek away."""

    num_total: int
    drop_last = False

    @property
    def num_batch(self) -> int:
        return len(self._batching(self.batch_size))

    def _batching(self, size: int) -> order.Batching:
        dropped = self.num_total % size if self.drop_last and self.num_total > size else 0
        return order.Batching(self.num_total - dropped, size, self.training)

    def plan(self, epoch: int) -> tuple[order.Batching, NDArray[np.int64]]:
        """How an epoch is batched, and its samples in order."""
        total = self.num_total
        rows = order.permutation(total, self.placement.seed, epoch) if self.shuffle else np.arange(total)
        return self._batching(self.step_size), rows


def _stacked(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(
            f"The samples cannot be stacked into a batch ({error}). Give Data a collate function."
        ) from None
