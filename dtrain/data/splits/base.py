"""A split of a data set, as the trainer reads it."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain.cluster.local import Cluster
from dtrain.data import order
from dtrain.data.fingerprint.fingerprints import Fingerprint
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.rng.draws import augmented, sample_keys
from dtrain.data.rng.seeds import Seeds
from dtrain.errors import ConfigError
from dtrain.utils import nests, seeding

Remedy = tuple[dict[str, Any], str]  # settings to try, and the words that advise them; either may be empty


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
        return batch if self.device.type == "cpu" else nests.to_device(batch, self.device)

    def lay_out(self, batch: Any) -> Any:
        return nests.map_tensors(self._lay_out, batch)

    def _lay_out(self, tensor: Tensor) -> Tensor:
        if self.channels_last and tensor.ndim == 4 and tensor.is_floating_point():
            return tensor.to(memory_format=torch.channels_last)
        return tensor.contiguous() if tensor.layout is torch.strided else tensor


class Split:
    """Iterating gives the batches of the first epoch.

    A training split's `batch_size` is that of a step, over all ranks. Another's is that of one rank's pass.
    """

    def __init__(self, training: bool, pipeline: Pipeline) -> None:
        self.training, self.pipeline = training, pipeline
        self.shuffle = training
        self.batch_size = 64
        self.together: int | None = None  # the samples of a step, where they do not depend on the number of ranks
        self.placement = Placement()
        self._fingerprinted: str | None = None

    @property
    def num_total(self) -> int | None:
        """The samples in an epoch, or None for a stream that does not tell."""
        raise NotImplementedError

    @property
    def num_batch(self) -> int | None:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return "data.train" if self.training else "data.valid"

    def connect(self, placement: Placement) -> None:
        """Say where the batches go."""
        self.placement, self._fingerprinted = placement, None

    def examine(self) -> list[str]:
        """The promises that cannot be kept with this split, and why. Every rank calls this, before it reads."""
        return []

    def limit(self, limit: order.Limit) -> None:
        """Use only a fixed part of the samples, or with None all of them. Every rank calls this, after `examine`."""
        raise NotImplementedError

    def use_cache(self, name: str | None) -> None:
        """Keep the samples' fixed stage, under this name for the split, or with None do not. Every rank calls this."""

    def remedies(self) -> list[Remedy]:
        """What may make reading quicker, the likeliest first."""
        return []

    def fingerprint(self, anew: bool = False) -> str:
        """What the data is, whatever the machine, the ranks, the folder and the augmentation.

        Unless `anew`, it is that of the first call since `connect`, before hooks and checkpoints changed the data.
        Compare two with `fingerprint.compare`.
        """
        if anew:
            return self._fingerprint().to_text()
        if self._fingerprinted is None:
            self._fingerprinted = self._fingerprint().to_text()
        return self._fingerprinted

    def _fingerprint(self) -> Fingerprint:
        raise NotImplementedError

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        """The batches of an epoch that follow `position` samples."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Plain data by which this rank finds its way back to after the last batch that `read` gave."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """For the next `read`, which passes over a state that is not of its position."""

    def peek(self) -> Any:
        """A first pass of this rank, or None if it has none. No later read is affected, and no other rank needed."""
        raise NotImplementedError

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
        return self.together or self.batch_size * (1 if self.training else self.placement.cluster.size)

    @property
    def passes(self) -> int:
        """That each rank makes in a step."""
        return self.placement.accumulate if self.training else 1

    def share(self, usual: int) -> order.Share:
        cluster = self.placement.cluster
        return order.Share(usual, cluster.rank, cluster.size, self.passes, self.placement.device.type == "cpu")

    def require_samples_in_every_pass(self, setting: str) -> None:
        ranks, (least, usual) = self.placement.cluster.size, self._step_sizes()
        if any(len(order.cuts(n, usual, ranks - 1, ranks, self.passes)) < self.passes for n in (least, usual)):
            raise ConfigError(
                f"{setting} needs samples in all {ranks * self.passes} passes of each step, and a batch of"
                f" {min(least, usual)} is too small for that. Choose another batch_size."
            )

    def _step_sizes(self) -> tuple[int, int]:
        """The samples in the smallest step, and in a full one."""
        total, size = self.num_total, self.batch_size
        return size if total is None else total - (len(self) - 1) * size, size

    def seeds(self, epoch: int, stream: int = 0) -> Seeds:
        """Those at the start of an epoch, of which `part` gives any."""
        return Seeds(seeding.derive(self.placement.seed, epoch if self.training else "evaluation", stream), 0, 0)

    def finished(self, collated: Any, rows: Sequence[int], epoch: int) -> Any:
        """A pass on the device, through the pipeline's whole-batch steps."""
        inputs = self.pipeline.normalized(self.placement.move(collated))
        if self.pipeline.augment:
            keys = sample_keys(self.placement.move(torch.tensor(rows)), self.placement.seed, epoch)
            inputs = augmented(inputs, self.pipeline.augment, keys)
        return self.placement.lay_out(inputs)

    def not_repeatable(self, what: str) -> str:
        return (
            f"{'Resume is not exact: the training' if self.training else 'Scores may vary: the validation'} {what}"
            " differs each time it is read. It must start anew in __iter__, and shuffle with the global generators"
            f" of torch, numpy or random{', or one that it keeps' if what == 'stream' else ''}, which dtrain seeds."
        )

    def differs_by_rank(self, what: str) -> str:
        return (
            f"The {'training' if self.training else 'validation'} {what} differs by rank, so each rank reads all"
            " of its own. The result then depends on the number of workers."
        )
