"""Zip and Mix, by which a user names the sources of a training split."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from torch.utils.data import DataLoader

from dtrain.errors import ConfigError, join_names

Weights = Mapping[str, float] | Sequence[float]


class Mixture:
    """Several sources of training samples. Those of a list are named "0", "1" and so on."""

    def __init__(self, sources: Mapping[str, Any] | Sequence[Any]) -> None:
        kind = type(self).__name__
        if not isinstance(sources, Mapping | list | tuple):
            raise ConfigError(f"{kind} takes a dict or a list of sources, not a {type(sources).__name__}.")
        if not sources:
            raise ConfigError(f'{kind} has no sources. Give some, as in {kind}({{"a": first, "b": second}}).')
        self.is_named = isinstance(sources, Mapping)
        self.sources: dict[str, Any] = (
            dict(sources) if isinstance(sources, Mapping) else {str(i): source for i, source in enumerate(sources)}
        )
        for name, source in self.sources.items():
            if not (isinstance(name, str) and name):
                raise ConfigError(f"A source of {kind} is named {name!r}. Give it a text as its name.")
            if source is None:
                raise ConfigError(f"The source {name} of {kind} is None. Give it samples, or leave it out.")
            if isinstance(source, Mixture):
                raise ConfigError(f"The source {name} of {kind} is a {type(source).__name__}, and they do not nest.")


class Zip(Mixture):
    """A training split whose steps have a batch of each source. Shorter sources start again, in a new order.

    Args:
        sources: A dict, for which `step` is given a dict of batches, or a list or tuple, for which it is given a list.
            Each is anything that `Data` takes as `train`, or a `Data` with its own `batch_size` and transforms.
    """


class Mix(Mixture):
    """A training split whose samples each come from one source, which is drawn by its weight.

    Args:
        sources: A dict or a list. Each is anything that `Data` takes as `train`, or a `Data` with its own transforms.
        weights: A number for each source, by name or in order. By default they are equal. The live setting `mix`
            replaces them.
    """

    def __init__(self, sources: Mapping[str, Any] | Sequence[Any], weights: Weights | None = None) -> None:
        super().__init__(sources)
        try:
            self.shares = shares_of([1] * len(self.sources) if weights is None else weights, list(self.sources))
        except ValueError as error:
            raise ConfigError(f"Mix has the weights {weights}: {error}.") from None


def as_mixture(train: Any) -> Mixture | None:
    """Return the mixture that a training split stands for, if it does. A dict or list of DataLoaders is a Zip."""
    if isinstance(train, Mixture):
        return train
    if isinstance(train, Mapping | list | tuple):
        first = next(iter(train.values() if isinstance(train, Mapping) else train), None)
        return Zip(train) if isinstance(first, DataLoader) else None
    return None


def shares_of(weights: Any, names: list[str]) -> tuple[float, ...]:
    """Return the share of each source, in order. Raises ValueError unless each has a weight that can be drawn by."""
    if hasattr(weights, "tolist"):
        weights = weights.tolist()
    if isinstance(weights, list | tuple) and len(weights) == len(names):
        weights = dict(zip(names, weights, strict=True))
    if not isinstance(weights, Mapping):
        raise ValueError(f"give one weight for each of {join_names(names)}, in a dict or a list")
    if unknown := [str(name) for name in weights if name not in names]:
        raise ValueError(f"no source is named {join_names(unknown)}; the sources are {join_names(names)}")
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"there is no weight for {join_names(missing)}; 0 leaves a source out")
    for name, weight in weights.items():
        if not (isinstance(weight, Real) and math.isfinite(weight)):
            raise ValueError(f"the weight of {name} is not a finite number")
        if weight < 0:
            raise ValueError(f"the weight of {name} is negative")
    total = sum(float(weights[name]) for name in names)
    if not 0 < total < math.inf:
        raise ValueError("the weights sum to zero, so no source can be drawn" if total == 0 else "they are too large")
    return tuple(float(weights[name]) / total for name in names)
