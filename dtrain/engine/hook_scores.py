"""The scores that hooks give at the end of a validation, and their means over the ranks."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dtrain.cluster.local import Cluster
from dtrain.errors import ConfigError
from dtrain.link.messages import RESERVED


class _Mean(NamedTuple):
    value: float
    weight: float


class HookScores:
    """Collects one validation's scores. `taken` are the names of its other metrics."""

    def __init__(self, cluster: Cluster, taken: Collection[str]) -> None:
        self._cluster = cluster
        self._taken = {*taken, *RESERVED}
        self._given: dict[str, _Mean] = {}  # on this rank, since the last exchange
        self.values: dict[str, float] = {}  # over all ranks

    def add(self, scores: Mapping[str, Any]) -> None:
        """Take this rank's scores. Raises ConfigError for a name that is in use, or a value that is no number."""
        if not isinstance(scores, Mapping) or not all(isinstance(name, str) and name for name in scores):
            raise ConfigError(f'trainer.score takes numbers by name, as in {{"bleu": 0.3}}; not {scores!r:.60}.')
        for name, score in scores.items():
            if name in self._taken or name in self.values or name in self._given:
                raise ConfigError(f"trainer.score: {name!r} is taken in this validation. Give the score another name.")
            self._given[name] = _as_mean(name, score)

    def exchange(self) -> dict[str, float]:
        """Combine what the ranks have added since the last call, and return all scores so far. Every rank calls it."""
        by_rank = self._cluster.all_gather(self._given)
        self._given = {}
        for name in dict.fromkeys(name for given in by_rank for name in given):
            self.values[name] = _combine([given[name] for given in by_rank if name in given])
        return self.values


def _as_mean(name: str, score: Any) -> _Mean:
    value, count = score if isinstance(score, tuple) and len(score) == 2 else (score, 1)
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, str) and 0 <= float(count) < math.inf:
            return _Mean(float(value), float(count))
    raise ConfigError(
        f"trainer.score: {name} must be one number, or a pair of a mean and its count; not {score!r:.60}."
    )


def _combine(means: list[_Mean]) -> float:
    """The weighted mean, which is NaN if nothing was counted. Equal values give that very value."""
    counted = [mean for mean in means if mean.weight]
    if len({mean.value for mean in counted}) <= 1:
        return counted[0].value if counted else math.nan
    return sum(mean.value * mean.weight for mean in counted) / sum(mean.weight for mean in counted)
