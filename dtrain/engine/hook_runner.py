"""Calling the user's hooks, and keeping the state of the user's code."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from dtrain.data.split import Batch
from dtrain.engine.attributes import Attributes
from dtrain.estimator import Estimator
from dtrain.hooks import EVENTS, Hook
from dtrain.metrics.meter import Meter
from dtrain.storage.serialization import revive, snapshot

_FIRST_STATE = "_dtrain_first_state"  # a hook's attribute, once it has been in a run


class HookRunner:
    """Owns the hooks, what the trainer shows them, and the state that they declare or keep in `attributes`.

    `begin` runs at each start and often sets things up, so a saved state is put in place after it.
    """

    def __init__(self, hooks: Sequence[Hook], estimator: Estimator, trainer: Any) -> None:
        self.hooks, self._estimator, self._trainer = hooks, estimator, trainer
        self.phase = "train"
        self.totals: dict[str, float] = {}  # the metrics of the epoch or validation that ended last
        self.batch: Batch | None = None
        self.meter = Meter({})  # of the phase
        self.muted = False  # whether their commands are dropped
        self.attributes: Attributes | None = None  # from `begin` on
        self._running: tuple[str, Hook] | None = None
        self._spared: list[Hook] = []
        self._waiting: dict[str, Any] = {"declared": [], "attributes": {}}  # for `begin` to be over
        self.calls: dict[str, list[Callable[[], None]]] = {}  # by event, less those that do nothing
        for event in EVENTS:
            used = (
                hook for hook in hooks if getattr(getattr(hook, event), "__func__", None) is not getattr(Hook, event)
            )
            self.calls[event] = [partial(self._call, event, hook) for hook in used]
        _remember_first_states(hook for hook in hooks if type(hook).begin is Hook.begin)  # which may raise now

    def _call(self, event: str, hook: Hook) -> None:
        self._running = event, hook
        try:
            getattr(hook, event)(self._trainer)
        finally:
            self._running = None

    def call(self, event: str) -> None:
        watched = self.calls[event] and event.endswith("_epoch")
        with self.attributes.around_hook() if self.attributes and watched else nullcontext():
            for call in self.calls[event]:
                call()

    @property
    def metrics(self) -> dict[str, float]:
        return self.meter.latest_values() if self._running and self._running[0] == "post_step" else self.totals

    @contextmanager
    def begun(self, isolated_rng: AbstractContextManager[None]) -> Iterator[None]:
        """Between `begin` and `end`. `begin` runs once per start, so its draws must not count."""
        try:
            self._load_declared([(type(hook).__name__, vars(hook).get(_FIRST_STATE)) for hook in self.hooks])
            if declared := self._waiting["declared"]:
                with suppress(AttributeError):  # `begin` may read its state, unless it has yet to make what holds that
                    _remember_first_states(self.hooks)
                    self._load_declared(declared)
            with isolated_rng:
                self.call("begin")
            _remember_first_states(self.hooks)
            self.take_up()
            yield
        finally:
            self.call("end")

    def take_up(self) -> None:
        """Note what the attributes are at first, and put any saved state in place."""
        self.attributes = Attributes(self._estimator, self.hooks, self._trainer)
        self._load_declared(self._waiting["declared"])
        self.attributes.load_state_dict(self._waiting["attributes"])

    def spare_running_hook(self) -> None:
        """It has asked for a rollback, and keeps its state through that, or it would ask again and again."""
        self._spared += self._running[1:] if self._running else ()

    def spare_none(self) -> None:
        self._spared.clear()

    def state_dict(self) -> dict[str, Any]:
        """This rank's."""
        if self.attributes is None:
            return self._waiting
        declared = [(type(hook).__name__, _declared_state(hook)) for hook in self.hooks]
        return {"declared": declared, "attributes": self.attributes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.attributes is None:
            self._waiting = state
        else:
            self._load_declared(state["declared"])
            self.attributes.load_state_dict(state["attributes"], self._spared)

    def _load_declared(self, saved: list[tuple[str, Any]]) -> None:
        """Matched by class name and order, so that hooks can be added or removed between starts."""
        left = list(saved)
        for hook in self.hooks:
            index = next((i for i, (name, _) in enumerate(left) if name == type(hook).__name__), None)
            if index is not None and (state := left.pop(index)[1]) and not any(hook is own for own in self._spared):
                hook.load_state_dict(revive(snapshot(state)))


def _remember_first_states(hooks: Iterable[Hook]) -> None:
    """So that a hook which is used in another run starts there as it did here."""
    for hook in hooks:
        if _FIRST_STATE not in vars(hook):
            vars(hook)[_FIRST_STATE] = _declared_state(hook)


def _declared_state(hook: Hook) -> Any:
    return snapshot(hook.state_dict(), f"{type(hook).__name__}.state_dict()")
