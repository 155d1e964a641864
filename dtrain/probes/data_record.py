"""Undoing what a rehearsed step does to the data's objects, such as the weights of a sampler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from dtrain.checkpointing import state_roots
from dtrain.estimator import Estimator, all_layers
from dtrain.state.snapshot import Snapshot
from dtrain.state.walker import Graph, Rules

_DATA = Dataset, Sampler, DataLoader


class DataRecord:
    """Owns a snapshot of the data's objects. That may take seconds, so it is made only if the step reaches for them."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._data = estimator, estimator.data
        self._snapshot: Snapshot | None = None
        rules = Rules(lambda cls: issubclass(cls, (type, *_DATA)) or state_roots.is_dtrains(cls), code=True)
        if list(Graph({"step": type(estimator).step}, rules).instances(_DATA)):  # by a global or a closure
            self._take()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Inside, the first use of the estimator's `data` has the snapshot made."""
        if self._snapshot is None:
            vars(self._estimator)["data"] = _StandIn(self._take)
        try:
            yield
        finally:
            self._estimator.data = self._data

    def reset(self) -> dict[str, Any]:
        """Put back what has changed, and return it by name."""
        if self._snapshot is None or not (changed := self._snapshot.changes().places):
            return {}
        self._snapshot.restore()
        return changed

    def _take(self) -> Any:
        estimator = self._estimator
        estimator.data = self._data
        if self._snapshot is None:
            skipped = state_roots.skipped(estimator, [], {})
            rules = Rules(state_roots.is_dtrains, skipped, declared=state_roots.goes_by_state_dict)
            others = {"self": estimator} | {f"layer {n}": layer for n, layer in enumerate(all_layers(estimator))}
            outside = {name: own for name, own in state_roots.outside(estimator, None).items() if own is not self._data}
            self._snapshot = Snapshot(state_roots.of_data(estimator), rules, outside | others)
        return self._data


class _StandIn:
    """Passes every use of an attribute on to the object that a function gives."""

    def __init__(self, real: Callable[[], Any]) -> None:
        vars(self)["_real"] = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._real(), name, value)
