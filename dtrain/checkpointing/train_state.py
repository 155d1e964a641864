"""The training state. `capture.py` makes a checkpoint of it, and `restore.py` loads one into it."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from dtrain.checkpointing.app_state import AppState
from dtrain.checkpointing.model_file import shapes_of
from dtrain.checkpointing.scored import ScoredWeights
from dtrain.cluster.local import Cluster
from dtrain.estimator import Estimator, named_buffers, named_layers
from dtrain.model.average import WeightAverage
from dtrain.model.modes import TrainingModes
from dtrain.storage.module_state import unwrapped_state_dict


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class TrainState:
    """The live objects that a checkpoint is taken from, on one rank.

    `entries` are dtrain's own parts, each saved under its name.
    """

    def __init__(
        self,
        estimator: Estimator,
        optimizers: Mapping[str, Optimizer],
        average: WeightAverage,
        modes: TrainingModes,
        app: AppState,
        scored: ScoredWeights,
        entries: Mapping[str, Stateful],
        cluster: Cluster,
    ) -> None:
        self.estimator = estimator
        self.progress = estimator.progress
        self.optimizers = optimizers
        self.average = average
        self.modes = modes
        self.app = app
        self.scored = scored
        self.entries = entries
        self.cluster = cluster
        self.built_shapes = shapes_of({name: unwrapped_state_dict(module) for name, module in self.modules().items()})
        self._built_structure = _structure(estimator)

    def modules(self) -> dict[str, nn.Module]:
        """The modules that the build methods made. Any later one is saved as an attribute."""
        return {name: module for name, module in self.estimator.modules().items() if name in self.app.built_modules}

    def is_restructured(self) -> bool:
        """Whether the layers, or the shapes of their tensors, are no longer as they were built."""
        return _structure(self.estimator) != self._built_structure

    @property
    def waits_for_begin(self) -> bool:
        """Whether a restore is not complete until the hooks have begun. Nothing can be captured before then."""
        return self.app.deferred_restore is not None


def _structure(estimator: Estimator) -> list[Any]:
    layers = [(name, type(layer).__name__) for name, layer in named_layers(estimator).items()]
    tensors = estimator.named_parameters() | named_buffers(estimator)
    return layers + [(name, None if nn.parameter.is_lazy(t) else (t.shape, t.dtype)) for name, t in tensors.items()]
