"""The state that users keep in attributes: all that changes in a run on the estimator, its modules and its hooks."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from types import MethodType
from typing import Any

from torch import nn

from dtrain import log, optim, seeding
from dtrain.engine.values import SCALARS, Unsavable, Values, is_hidden_state
from dtrain.estimator import Estimator, all_buffers, all_layers, named_layers
from dtrain.hooks import ARGUMENTS, Hook
from dtrain.storage.serialization import revive, snapshot

_OURS = {"ctx", "data", "model", "optimizer", "progress", "device", "fresh", "loss_function", "_targets_checked"}
_OURS |= {"step", "valid_step"}
_TORCHS = {*vars(nn.Module()), "forward", "_compiled_call_impl", "_flat_weights", "_flat_weight_refs"}
_ABSENT = object()

Place = tuple[str, str]  # an owner's name, and an attribute's


class Attributes:
    """Owns what each attribute was when it was made, and saves those that have changed since. Each rank has its own.

    A hook with a `state_dict` of its own says for itself what its state is. Of the data's attributes only those count
    that a hook sets: what reading changes is a cache or an open file.
    """

    def __init__(self, estimator: Estimator, hooks: Sequence[Hook], trainer: Any = None) -> None:
        self._device = estimator.device
        self._owners: dict[str, Any] = {"self": estimator, **named_layers(estimator)}
        seen: Counter[str] = Counter()
        for hook in hooks:
            seen[kind := type(hook).__name__] += 1
            if type(hook).state_dict is Hook.state_dict:
                self._owners[kind + f" {seen[kind]}" * (seen[kind] > 1)] = hook
        self._data = estimator.data.parts if hooks else {}
        self._set_by_hooks: set[Place] = set()
        others = [
            *self._data.values(),
            trainer,
            estimator,
            estimator.data,
            estimator.ctx,
            estimator.progress,
            *hooks,
            *all_layers(estimator),
        ]
        others += [
            *optim.flat(estimator.optimizer).values(),
            *estimator.named_parameters().values(),
            *all_buffers(estimator),
        ]
        self._values = Values({id(other) for other in others if other is not None})
        self._first: dict[Place, tuple[Any, Any, Any]] = {}  # the value, its mark, and it as it was
        self.unsavable: dict[str, str] = {}  # what kind of thing each is, by name
        for place, value in chain(_attributes(self._owners), _attributes(self._data)):
            self._values.note(".".join(place), value)
            with suppress(Unsavable):
                encoded = None if isinstance(value, SCALARS) else snapshot(self._values.encode(value, value))
                self._first[place] = value, self._values.mark(value), encoded

    def _attributes(self) -> Iterator[tuple[Place, Any]]:
        yield from _attributes(self._owners)
        yield from ((place, value) for place, value in _attributes(self._data) if place in self._set_by_hooks)

    @contextmanager
    def around_hook(self) -> Iterator[None]:
        before = {place: self._values.mark(value) for place, value in _attributes(self._data)}
        yield
        after = {place: self._values.mark(value) for place, value in _attributes(self._data)}
        self._set_by_hooks |= {place for place, mark in after.items() if before.get(place, _ABSENT) != mark}

    @contextmanager
    def generators_seeded(self, seed: int) -> Iterator[None]:
        """The estimator's and its modules' own random generators. Afterwards they go on as if unused."""
        held = {place: own for place, own in self._values.generators.items() if place.startswith("self.")}
        states = [(own, seeding.state_of(own)) for own in held.values()]
        try:
            for place, own in held.items():
                seeding.reseed(own, seeding.derive(seed, place))
            yield
        finally:
            for own, state in states:
                seeding.restore(own, state)

    def changed(self) -> dict[Place, Any]:
        found = {}
        for place, value in self._attributes():
            first, mark, _ = self._first.get(place, (_ABSENT, _ABSENT, None))
            if not (value is first and isinstance(value, SCALARS)) and self._values.mark(value) != mark:
                found[place] = value
        return found

    def changed_by(self, events: Collection[str]) -> bool:
        """Whether the estimator or a module has state, or a hook that is called at one of these events."""
        owners = (self._owners.get(name) for name, _ in self.changed())
        return any(
            not isinstance(owner, Hook) or any(getattr(type(owner), e) is not getattr(Hook, e) for e in events)
            for owner in owners
        )

    def state_dict(self) -> dict[str, Any]:
        saved, unsavable = {}, {place: "an iterator" for place, value in self._attributes() if is_hidden_state(value)}
        for place, value in self.changed().items():
            try:
                saved[place] = self._values.encode(value, self._first.get(place, [_ABSENT])[0])
            except Unsavable as kind:
                unsavable[place] = str(kind)
        for name, kind_ in ((".".join(place), kind) for place, kind in unsavable.items()):
            if name not in self.unsavable:
                self.unsavable[name] = kind_
                log.std.warning("%s is %s, which cannot be saved, so a resume may not be exact. %s", name, kind_, FIX)
        arguments = {
            name: vars(owner).get(ARGUMENTS, []) for name, owner in self._owners.items() if isinstance(owner, Hook)
        }
        return {"values": saved, "arguments": arguments}

    def load_state_dict(self, state: dict[str, Any], spared: Collection[Hook] = ()) -> None:
        """An attribute that the state lacks had not changed yet, and goes back to what it was at first."""
        owners = self._owners | self._data
        saved = {place: encoded for place, encoded in state.get("values", {}).items() if place[0] in owners}
        self._set_by_hooks |= {place for place in saved if place[0] in self._data}
        for place in [*saved, *(self.changed().keys() - saved.keys())]:
            owner, key = owners[place[0]], place[1]
            first, _, encoded = self._first.get(place, (_ABSENT, None, None))
            if any(owner is hook for hook in spared) or ".".join(place) in self.unsavable:
                continue
            encoded = (
                revive(encoded) if place not in saved or _is_newly_given(owner, first, place, state) else saved[place]
            )
            now = vars(owner).get(key) if first is _ABSENT or isinstance(first, SCALARS) else first
            try:
                vars(owner)[key] = first if encoded is None else self._values.decode(encoded, now, self._device)
            except Unsavable as why:
                log.std.warning(
                    "%s.%s stays as it is: it is %s. Start the run again to have it as it was.", *place, why
                )
            if vars(owner).get(key) is _ABSENT:
                del vars(owner)[key]


FIX = "Keep what changes in tensors, numbers or lists, or in an object with a state_dict that is made before training."


def _attributes(owners: dict[str, Any]) -> Iterator[tuple[Place, Any]]:
    for name, owner in owners.items():
        skipped = _OURS if name == "self" else _TORCHS if isinstance(owner, nn.Module) else ()
        for key, value in list(vars(owner).items()):
            # torch's norms and pruning compute a weight anew before each pass.
            derived = isinstance(owner, nn.Module) and {f"{key}_orig", f"{key}_g"} & owner._parameters.keys()
            as_class_has = isinstance(value, MethodType) and value.__func__ is getattr(type(owner), key, None)
            if not (key in skipped or derived or as_class_has or key.startswith(("_dtrain_", "__composable_api"))):
                yield (name, key), value


def _is_newly_given(owner: Any, first: Any, place: Place, state: dict[str, Any]) -> bool:
    """An argument that a hook is now constructed with, and was not then, wins as a setting that is given anew does."""
    now, then = vars(owner).get(ARGUMENTS, ()), state["arguments"].get(place[0], ())
    return isinstance(first, SCALARS) and repr(first) in now and repr(first) not in then
