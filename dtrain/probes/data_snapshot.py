"""Undoing what a rehearsed step does to the data's objects, such as the weights of a sampler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from dtrain.checkpointing import state_roots
from dtrain.estimator import Estimator, all_layers
from dtrain.state.snapshot import Snapshot
from dtrain.state.walker import ObjectGraph, WalkRules

_DATA_CLASSES = Dataset, Sampler, DataLoader


class DataSnapshot:
    """A lazy snapshot of the data's objects. Taking it may cost seconds, so that happens only if the step uses them."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._data = estimator.data
        self._snapshot: Snapshot | None = None
        rules = WalkRules(
            lambda cls: issubclass(cls, (type, *_DATA_CLASSES)) or state_roots.is_saved_by_dtrain(cls), code=True
        )
        named_by_step = ObjectGraph({"step": type(estimator).step}, rules)  # as a global, or in a closure
        if list(named_by_step.instances(_DATA_CLASSES)):
            self._take_snapshot()

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Take the snapshot at the first use of the estimator's `data` inside the context."""
        if self._snapshot is None:
            vars(self._estimator)["data"] = _LazyProxy(self._take_snapshot)
        try:
            yield
        finally:
            self._estimator.data = self._data

    def reset(self) -> dict[str, Any]:
        """Restore what has changed, and return it by name."""
        if self._snapshot is None:
            return {}
        changed = self._snapshot.changes().places
        if changed:
            self._snapshot.restore()
        return changed

    def _take_snapshot(self) -> Any:
        """Take the snapshot if there is none yet, remove the proxy, and return the real data."""
        estimator = self._estimator
        estimator.data = self._data
        if self._snapshot is None:
            skipped = state_roots.skipped_attributes(estimator, [], {})
            rules = WalkRules(
                state_roots.is_saved_by_dtrain, skipped, uses_state_dict=state_roots.is_saved_by_state_dict
            )
            others = {"self": estimator} | {f"layer {n}": layer for n, layer in enumerate(all_layers(estimator))}
            outside = {
                name: value
                for name, value in state_roots.outside_objects(estimator, None).items()
                if value is not self._data
            }
            self._snapshot = Snapshot(state_roots.data_roots(estimator), rules, outside | others)
        return self._data


class _LazyProxy:
    """Forwards every use of an attribute to the object that a function returns."""

    def __init__(self, get_target: Callable[[], Any]) -> None:
        vars(self)["_get_target"] = get_target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get_target(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._get_target(), name, value)
