"""Split: the interface through which the trainer reads any kind of data."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dtrain.data import order
from dtrain.data.fingerprint.fingerprints import Fingerprint
from dtrain.data.placement import Placement
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.rng.seeds import Seeds
from dtrain.errors import ConfigError
from dtrain.utils import seeding

DEFAULT_BATCH_SIZE = 64


class Batch(NamedTuple):
    """One rank's part of one step."""

    passes: list[tuple[Any, int]]  # what `step` is given, and how many samples that is
    samples: int  # in the step, over all ranks
    last: bool  # whether the step ends its epoch
    sources: Sequence[order.Indices] = ()  # of a Mix: for each pass, the number of each sample's source


class SourceRows(NamedTuple):
    """Some rows of a table, as its user wrote them."""

    labels: list[Any]  # their numbers in a spreadsheet, or their labels in a DataFrame's index
    columns: dict[str, list[str]]


class Speedup(NamedTuple):
    """A way to make reading quicker. Either field may be empty."""

    settings: dict[str, Any]  # to try
    advice: str  # a clause for the user


class Split:
    """The training, validation or test part of a `Data`. Iterating over it gives the batches of the first epoch.

    A training split's `batch_size` is that of a step, over all ranks. Another's is that of one rank's pass.

    A subclass implements `num_total`, `num_batch`, `read`, `peek`, `limit` and `_compute_fingerprint`.
    """

    def __init__(self, training: bool, pipeline: Pipeline) -> None:
        self.training = training
        self.pipeline = pipeline
        self.shuffle = training
        self.batch_size = DEFAULT_BATCH_SIZE
        self.fixed_step_size: int | None = None  # samples in a step, where that does not depend on the number of ranks
        self.placement = Placement()
        self.source_names: list[str] = []  # of a Mix
        self.own_weights: dict[str, float] = {}  # that a Mix was made with
        self.keeps_order = True  # whether the rows of a Mix's pass are known to be in the order of `Batch.sources`
        self.source_rows: Callable[[Sequence[int]], SourceRows] | None = None  # of a table: by the samples' indices
        self._first_fingerprint: str | None = None

    @property
    def num_total(self) -> int | None:
        """The number of samples in an epoch, or None for a stream that does not tell."""
        raise NotImplementedError

    @property
    def num_batch(self) -> int | None:
        """The number of steps in an epoch, or None for a stream that does not tell."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        """The name by which messages and fingerprints call the split."""
        return "data.train" if self.training else "data.valid"

    def connect(self, placement: Placement) -> None:
        """Set where the batches go."""
        self.placement = placement
        self._first_fingerprint = None

    def check_repeatability(self) -> list[str]:
        """Return a warning for each way in which the split is not reproducible. Every rank calls this first."""
        return []

    @property
    def differs_by_rank(self) -> bool:
        """Whether `check_repeatability` has found that each rank has other samples."""
        return False

    def check_passes(self, passes: int) -> None:
        """Raise ConfigError if a rank's share of a step cannot be cut into so many passes."""

    def check_weights(self, weights: Any) -> None:
        """Raise ValueError unless this can be the value of the setting `mix`."""
        if weights is not None:
            raise ValueError("the training data is no dt.data.Mix, so there is nothing to weigh")

    def set_weights(self, weights: Any) -> None:
        """Follow the setting `mix`, from the next batch on."""

    def limit(self, limit: order.Limit) -> None:
        """Use only a fixed part of the samples, or with None all of them.

        Every rank calls this, after `check_repeatability`.
        """
        raise NotImplementedError

    def use_cache(self, name: str | None) -> None:
        """Cache the deterministic stage of each sample under this name, or with None do not. Every rank calls this."""

    def speedups(self) -> list[Speedup]:
        """Return the ways that may make reading quicker, the likeliest first."""
        return []

    def fingerprint(self, recompute: bool = False) -> str:
        """Return a text that identifies the data, whatever the machine, the ranks, the folder and the augmentation.

        Unless `recompute`, it is that of the first call since `connect`, before hooks and checkpoints changed the
        data. Compare two with `fingerprints.compare`.
        """
        if recompute:
            return self._compute_fingerprint().to_text()
        if self._first_fingerprint is None:
            self._first_fingerprint = self._compute_fingerprint().to_text()
        return self._first_fingerprint

    def _compute_fingerprint(self) -> Fingerprint:
        raise NotImplementedError

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        """Yield the batches of an epoch that follow its first `position` samples."""
        raise NotImplementedError

    def indices_in_order(self) -> order.Indices | None:
        """Return the index of each sample in this rank's passes of the first epoch, or None if they cannot be told."""
        return None

    def read_for_training(self, epoch: int, position: int) -> Generator[Batch, None, None]:
        """Read as the training loop does, whose place `state_dict` tells. Every rank calls this."""
        return self.read(epoch, position)

    def revise(self, batch: Batch) -> Batch:
        """Return training's latest batch, which is made anew if `set_weights` has changed it since it was read."""
        return batch

    def peek(self) -> Any:
        """Return this rank's first pass, or None if it has none. No later read is affected, no other rank needed."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return plain data by which this rank can resume after the last batch that `read` gave."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the state for the next `read`, which ignores a state that is not of its position."""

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
        """The number of samples in a full step, over all ranks."""
        return self.fixed_step_size or self.batch_size * (1 if self.training else self.placement.cluster.size)

    @property
    def passes(self) -> int:
        """The number of passes that each rank makes in a step."""
        return self.placement.accumulate if self.training else self.placement.valid_passes

    def rank_share(self, full_size: int) -> order.RankShare:
        """Return this rank's share of steps that have `full_size` samples when they are full."""
        cluster = self.placement.cluster
        return order.RankShare(full_size, cluster.rank, cluster.size, self.passes, self.placement.device.type == "cpu")

    def epoch_seeds(self, epoch: int, shard: int = 0) -> Seeds:
        """Return the seeds at the start of an epoch, of which `slice` gives any. Evaluation has the same each time."""
        return Seeds(seeding.derive_seed(self.placement.seed, epoch if self.training else "evaluation", shard), 0, 0)

    def require_samples_in_every_pass(self, setting: str) -> None:
        """Raise ConfigError, in the name of `setting`, if any rank would have a pass without samples."""
        ranks = self.placement.cluster.size
        smallest_size, full_size = self._step_sizes()
        for size in (smallest_size, full_size):
            passes_of_last_rank = order.pass_ranges(size, full_size, ranks - 1, ranks, self.passes)
            if len(passes_of_last_rank) < self.passes:
                raise ConfigError(
                    f"{setting} needs samples in all {ranks * self.passes} passes of each step, and a batch of"
                    f" {min(smallest_size, full_size)} is too small for that. Choose another batch_size."
                )

    def _step_sizes(self) -> tuple[int, int]:
        """Return the number of samples in the smallest step, and in a full one."""
        total = self.num_total
        if total is None:
            return self.batch_size, self.batch_size
        return total - (len(self) - 1) * self.batch_size, self.batch_size

    def _not_repeatable_warning(self, what: str) -> str:
        opening = "Resume is not exact: the training" if self.training else "Scores may vary: the validation"
        other_generators = ", or one that it keeps" if what == "stream" else ""
        return (
            f"{opening} {what} differs each time it is read. It must start anew in __iter__, and shuffle with the"
            f" global generators of torch, numpy or random{other_generators}, which dtrain seeds."
        )

    def _differs_by_rank_warning(self, what: str) -> str:
        return (
            f"The {'training' if self.training else 'validation'} {what} differs by rank, so each rank reads all"
            " of its own. The result then depends on the number of workers."
        )
