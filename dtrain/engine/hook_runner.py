"""Calling the user's hooks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from dtrain.hooks import EVENTS, Hook
from dtrain.storage.serialization import revive, snapshot

_FIRST_STATE = "_dtrain_first_state"  # a hook's attribute, once it has been in a run


class HookRunner:
    """Owns the hooks, and what the trainer shows them of the phase that it is in."""

    def __init__(self, hooks: Sequence[Hook], trainer: Any) -> None:
        self.hooks = hooks
        self.phase = "train"
        self.metrics: dict[str, float] = {}
        self.muted = False  # whether their commands are dropped
        self.calls: dict[str, list[Callable[[], None]]] = {}  # by event, less those that do nothing
        for event in EVENTS:
            methods, unused = (getattr(hook, event) for hook in hooks), getattr(Hook, event)
            self.calls[event] = [partial(m, trainer) for m in methods if getattr(m, "__func__", None) is not unused]
        for hook in hooks:  # one that has been in another run starts as it did there
            if _FIRST_STATE not in vars(hook):
                vars(hook)[_FIRST_STATE] = _declared_state(hook)
            elif state := vars(hook)[_FIRST_STATE]:
                hook.load_state_dict(revive(snapshot(state)))

    def call(self, event: str) -> None:
        for call in self.calls[event]:
            call()

    @contextmanager
    def begun(self, isolated_rng: AbstractContextManager[None]) -> Iterator[None]:
        """Between `begin` and `end`. `begin` runs once per start, so its draws must not count."""
        try:
            with isolated_rng:
                self.call("begin")
            yield
        finally:
            self.call("end")

    def state_dict(self) -> list[tuple[str, Any]]:
        return [(type(hook).__name__, _declared_state(hook)) for hook in self.hooks]

    def load_state_dict(self, saved: list[tuple[str, Any]]) -> None:
        """Matched by class name and order, so that hooks can be added or removed between starts."""
        left = list(saved)
        for hook in self.hooks:
            index = next((i for i, (name, _) in enumerate(left) if name == type(hook).__name__), None)
            if index is not None and (state := left.pop(index)[1]):
                hook.load_state_dict(state)


def _declared_state(hook: Hook) -> Any:
    return snapshot(hook.state_dict(), f"{type(hook).__name__}.state_dict()")
