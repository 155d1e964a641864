"""The state of the user's code: what hooks declare by `state_dict`, and the attributes that training has changed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dtrain.checkpointing import state_roots
from dtrain.checkpointing.data_caches import attributes_changed_by_reading
from dtrain.checkpointing.user_state import UserState
from dtrain.cluster.local import Cluster
from dtrain.estimator import Estimator
from dtrain.hooks import Hook
from dtrain.state.codec import records
from dtrain.storage.serialization import decode_snapshot, snapshot
from dtrain.utils import nests

_FIRST_STATE = "_dtrain_first_state"  # a hook's attribute, once it has been in a run
_MIN_SECRET_LENGTH = 4  # a shorter secret would turn up in other words

Declared = list[tuple[str, Any]]  # each hook's class name and `state_dict`


class AppState:
    """Saves and restores one rank's state of the estimator, the hooks and the data.

    The hooks' `begin` runs at each start and often sets things up. So a state that is loaded before `start_tracking`
    is held back until then.
    """

    def __init__(self, estimator: Estimator, hooks: Sequence[Hook], trainer: Any, secrets: Mapping[str, str]) -> None:
        self.estimator = estimator
        self._hooks = hooks
        self._trainer = trainer
        self._secrets = {name: text for name, text in secrets.items() if len(text) >= _MIN_SECRET_LENGTH}
        self.built_modules = list(estimator.modules())  # their weights are saved as such, and later ones' as attributes
        self.attributes: UserState | None = None  # from `start_tracking` on
        self.deferred_restore: Callable[[], None] | None = None  # the part of a restore that has to wait for `begin`
        self._held_back: dict[str, Any] = {"declared": [], "attributes": {}}
        self._exempt_hooks: list[Hook] = []

        self._tracks_data = state_roots.may_change_data(estimator, hooks)
        self._changed_by_reading: state_roots.Skipped = {}
        self.names_changed_by_reading: list[str] = []  # the places in the data that are left out for that reason
        if self._tracks_data and trainer is not None:
            self._changed_by_reading, self.names_changed_by_reading = attributes_changed_by_reading(estimator, hooks)
        _remember_first_states(hook for hook in hooks if type(hook).begin is Hook.begin)  # which may raise now

    def before_begin(self) -> None:
        """Give each hook the state that it is to begin with: the checkpoint's, or else its first."""
        self._load_declared([(type(hook).__name__, vars(hook).get(_FIRST_STATE)) for hook in self._hooks])
        if declared := self._held_back["declared"]:
            with suppress(AttributeError):  # `begin` may read its state, unless it has yet to make what holds that
                _remember_first_states(self._hooks)
                self._load_declared(declared)

    def start_tracking(self) -> None:
        """Note what the attributes are at first, and restore any state that was held back."""
        _remember_first_states(self._hooks)
        held_back = self._held_back
        self._held_back = {}
        had_data = any(place.startswith("data.") for place in held_back["attributes"].get("places", ()))
        self.attributes = UserState(
            self.estimator,
            self._hooks,
            self._trainer,
            modules=self.built_modules,
            read_by_data=self._changed_by_reading if self._tracks_data or had_data else None,
            secrets=self._secrets,
        )
        self.attributes.note_copies_of_weights()
        if held_back["attributes"] or held_back["declared"]:
            self.load_state_dict(held_back)
        if restore := self.deferred_restore:
            self.deferred_restore = None
            restore()

    def undo_point(self) -> Callable[[], None]:
        """Return a function that puts the state back to how it is now."""
        assert self.attributes
        attributes = self.attributes
        declared = self._declared()
        changes = attributes.changes()

        def undo() -> None:
            self._load_declared(declared)
            attributes.reset(changes, self._exempt_hooks)

        return undo

    # A hook that has asked for a rollback keeps its state through it, or it would ask again and again.

    def exempt_from_rollback(self, hook: Hook) -> None:
        self._exempt_hooks.append(hook)

    def share_rollback_exemptions(self, cluster: Cluster) -> None:
        """Exempt on all ranks the hooks that are exempt on any, or the others would repeat alone what those did."""
        hooks = {(number, type(hook).__name__): hook for number, hook in enumerate(self._hooks)}
        exempt_here = [key for key, hook in hooks.items() if self._is_exempt(hook)]
        exempt = set().union(*cluster.all_gather(exempt_here))
        self._exempt_hooks[:] = [hook for key, hook in hooks.items() if key in exempt]

    def clear_rollback_exemptions(self) -> None:
        self._exempt_hooks.clear()

    def _is_exempt(self, hook: Hook) -> bool:
        return any(hook is exempt for exempt in self._exempt_hooks)

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        if self.attributes is None:
            return self._held_back
        declared = self._map_strings(records.redact_secrets, self._declared())
        return {"declared": declared, "attributes": self.attributes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.attributes is None:
            self._held_back = state
        else:
            self._load_declared(state["declared"])
            self.attributes.load_state_dict(
                state["attributes"], self._exempt_hooks, warn_missing=self._trainer is not None
            )

    def _declared(self) -> Declared:
        return [(type(hook).__name__, _declared_state(hook)) for hook in self._hooks]

    def _load_declared(self, saved: Declared) -> None:
        """Load the hooks' states by class name and order, so that hooks can be added or removed between starts."""
        unmatched = list(self._map_strings(records.restore_secrets, saved))
        for hook in self._hooks:
            names = [name for name, _ in unmatched]
            if type(hook).__name__ not in names:
                continue
            _, state = unmatched.pop(names.index(type(hook).__name__))
            if state and not self._is_exempt(hook):
                hook.load_state_dict(decode_snapshot(snapshot(state)))

    def _map_strings(self, convert: Callable[[str, Mapping[str, str]], str], declared: Declared) -> Declared:
        """Take the secrets out of every string, or put them back."""
        if not self._secrets:
            return declared
        return nests.map_instances(str, lambda text: convert(text, self._secrets), declared)


def _remember_first_states(hooks: Iterable[Hook]) -> None:
    """Note each hook's first state on the hook, so that in another run it starts as it did in this one."""
    for hook in hooks:
        if _FIRST_STATE not in vars(hook):
            vars(hook)[_FIRST_STATE] = _declared_state(hook)


def _declared_state(hook: Hook) -> Any:
    return snapshot(hook.state_dict(), f"{type(hook).__name__}.state_dict()")
