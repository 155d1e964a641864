"""Calling the user's hooks, and keeping the state of the user's code."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from dtrain.checkpointing import state_roots
from dtrain.checkpointing.user_state import UserState
from dtrain.cluster.local import Cluster
from dtrain.data.splits.base import Batch
from dtrain.estimator import Estimator
from dtrain.hooks import EVENTS, Hook
from dtrain.metrics.meter import Meter
from dtrain.model.modes import Modes
from dtrain.state.codec import records
from dtrain.storage.serialization import revive, snapshot
from dtrain.utils import nests

_FIRST_STATE = "_dtrain_first_state"  # a hook's attribute, once it has been in a run
_LEAST_SECRET = 4  # characters; a shorter one would turn up in other words


class HookRunner:
    """Owns the hooks, what the trainer shows them, and the state that they declare or keep in `attributes`.

    `begin` runs at each start and often sets things up, so a saved state is put in place after it.
    """

    def __init__(self, hooks: Sequence[Hook], estimator: Estimator, trainer: Any, secrets: Mapping[str, str]) -> None:
        self.hooks, self._estimator, self._trainer = hooks, estimator, trainer
        self._secrets = {name: text for name, text in secrets.items() if len(text) >= _LEAST_SECRET}
        self.modes = Modes(estimator)
        self.built_modules = list(estimator.modules())  # their weights are saved as such, and later ones' as attributes
        self._watches_data = state_roots.may_change_data(estimator, hooks)
        probed = self._watches_data and trainer is not None
        self._read_by_data, self.read_by_data = state_roots.changed_by_reading(estimator) if probed else ({}, [])
        self.after_begin: Callable[[], None] | None = None  # what is left of a restore
        self.phase = "train"
        self.totals: dict[str, float] = {}  # the metrics of the epoch or validation that ended last
        self.batch: Batch | None = None
        self.meter = Meter({})  # of the phase
        self.muted = False  # whether their commands are dropped
        self.attributes: UserState | None = None  # from `begin` on
        self._running: tuple[str, Hook] | None = None
        self._spared: list[Hook] = []
        self._waiting: dict[str, Any] = {"declared": [], "attributes": {}}  # for `begin` to be over
        self.calls: dict[str, list[Callable[[], None]]] = {}  # by event, less those that do nothing
        for event in EVENTS:
            used = (
                hook for hook in hooks if getattr(getattr(hook, event), "__func__", None) is not getattr(Hook, event)
            )
            self.calls[event] = [partial(self._call, event, hook) for hook in used]
            if self.calls[event] and event in ("pre_epoch", "pre_step", "post_step"):
                self.calls[event].append(self._follow_freezing)
        _remember_first_states(hook for hook in hooks if type(hook).begin is Hook.begin)  # which may raise now

    def _call(self, event: str, hook: Hook) -> None:
        self._running = event, hook
        try:
            getattr(hook, event)(self._trainer)
        finally:
            self._running = None

    def call(self, event: str) -> None:
        for call in self.calls[event]:
            call()

    def _follow_freezing(self) -> None:
        if self.phase == "train":
            self.modes.follow_freezing()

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
            with isolated_rng, self.modes.noting():
                self.call("begin")
            _remember_first_states(self.hooks)
            self.take_up()
            yield
        finally:
            self.call("end")

    def take_up(self) -> None:
        """Note what the attributes are at first, and put any saved state in place."""
        waiting, self._waiting = self._waiting, {}
        had_data = any(place.startswith("data.") for place in waiting["attributes"].get("places", ()))
        self.attributes = UserState(
            self._estimator,
            self.hooks,
            self._trainer,
            modules=self.built_modules,
            read_by_data=self._read_by_data if self._watches_data or had_data else None,
            secrets=self._secrets,
        )
        self.attributes.note_copies_of_weights()
        if waiting["attributes"] or waiting["declared"]:
            self.load_state_dict(waiting)
        if after_begin := self.after_begin:
            self.after_begin = None
            after_begin()

    def undo_point(self) -> Callable[[], None]:
        """What puts the state of the user's code back to how it is now."""
        assert self.attributes
        attributes, declared, changes = self.attributes, self._declared(), self.attributes.changes()

        def undo() -> None:
            self._load_declared(declared)
            attributes.reset(changes, self._spared)

        return undo

    def _declared(self) -> list[tuple[str, Any]]:
        return [(type(hook).__name__, _declared_state(hook)) for hook in self.hooks]

    def spare_running_hook(self) -> None:
        """It has asked for a rollback, and keeps its state through that, or it would ask again and again."""
        self._spared += self._running[1:] if self._running else ()

    def share_spared(self, cluster: Cluster) -> None:
        """A hook that is spared on one rank is on all, or the others would repeat alone what it did."""
        places = [(number, type(hook).__name__) for number, hook in enumerate(self.hooks)]
        own = [places[number] for number, hook in enumerate(self.hooks) if any(hook is one for one in self._spared)]
        spared = set().union(*cluster.exchange(own))
        self._spared[:] = [hook for place, hook in zip(places, self.hooks, strict=True) if place in spared]

    def spare_none(self) -> None:
        self._spared.clear()

    def state_dict(self) -> dict[str, Any]:
        """This rank's."""
        if self.attributes is None:
            return self._waiting
        declared = self._with_texts(records.hidden, self._declared())
        return {"declared": declared, "attributes": self.attributes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.attributes is None:
            self._waiting = state
        else:
            self._load_declared(state["declared"])
            self.attributes.load_state_dict(state["attributes"], self._spared, whole=self._trainer is not None)

    def _with_texts(self, change: Callable[[str, Mapping[str, str]], str], declared: Any) -> Any:
        return (
            nests.map_instances(str, lambda text: change(text, self._secrets), declared) if self._secrets else declared
        )

    def _load_declared(self, saved: list[tuple[str, Any]]) -> None:
        """Matched by class name and order, so that hooks can be added or removed between starts."""
        left = list(self._with_texts(records.revealed, saved))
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
