"""The data of a run whose `build_data` returns None, since its step makes its own, as in reinforcement learning."""

from collections.abc import Generator

from dtrain.data import order
from dtrain.data.data import Data
from dtrain.data.fingerprint.fingerprints import Fingerprint
from dtrain.data.placement import Placement
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.splits.base import Batch, Split
from dtrain.errors import ConfigError

STEPS_PER_EPOCH = 1000  # by which such a run reports, validates and saves


class StepsOnly(Split):
    """A training split that gives every rank the batch None. Each step counts as one sample."""

    def __init__(self) -> None:
        super().__init__(training=True, pipeline=Pipeline())
        self._steps = STEPS_PER_EPOCH

    @property
    def num_total(self) -> int:
        return self._steps

    @property
    def num_batch(self) -> int:
        return self._steps

    def connect(self, placement: Placement) -> None:
        super().connect(placement)
        self.batch_size = 1  # the setting is the user's to give a meaning

    def limit(self, limit: order.Limit) -> None:
        """Take `limit_train` as the steps in an epoch."""
        if not (limit is None or isinstance(limit, int)):
            raise ConfigError(f"limit_train = {limit}: without a data set, it is the number of steps in an epoch.")
        self._steps = limit or STEPS_PER_EPOCH

    def read(self, epoch: int = 0, position: int = 0) -> Generator[Batch, None, None]:
        for step in range(position + 1, self._steps + 1):
            yield Batch([(None, 1)], samples=1, last=step == self._steps)

    def peek(self) -> None:
        return None

    def require_samples_in_every_pass(self, setting: str) -> None:
        """Raise nothing, since every rank has one pass."""

    def _compute_fingerprint(self) -> Fingerprint:
        return Fingerprint()


class NoData(Data):
    """Stands for the None that `build_data` has returned."""

    def __init__(self) -> None:
        super().__init__()
        self.train = StepsOnly()


def can_validate(data: Data) -> bool:
    """Whether a validation can give scores: from a set, or without any data from the hooks."""
    return bool(data.valid) or isinstance(data, NoData)
