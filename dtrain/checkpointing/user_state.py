"""The state of the user's code: whatever changes in what the estimator, the hooks and the data can reach."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dtrain import log, optim
from dtrain.checkpointing import format2_state, state_roots
from dtrain.checkpointing.state_roots import Skipped
from dtrain.cluster import shards
from dtrain.errors import some_of
from dtrain.estimator import Estimator, all_layers
from dtrain.hooks import ARGUMENTS, Hook
from dtrain.state import digest
from dtrain.state.codec.decoding import Decoder
from dtrain.state.codec.encoding import Encoder
from dtrain.state.facets import pairs
from dtrain.state.kinds import Kind, described, kind_of
from dtrain.state.snapshot import Changes, Snapshot, Version
from dtrain.state.walker import Rules
from dtrain.utils import private, seeding

REOPEN = "Make it in a hook's begin, or make it again where it is missing and name it in `transient`."
FIX = "Give what holds it a state_dict, or if it is no state, name it in `transient`."


class UserState:
    """Owns a snapshot of the user's objects as a start has built them, and saves what has changed since.

    Each rank has its own. The contents of the weights are left to others, and so are the layers' modes. `modules` are
    the names of the modules whose weights are saved, by default all. With `buffers`, only parameters count as weights.
    The data's objects are looked at if `read_by_data` is given: the attributes that merely reading a sample changes.
    """

    def __init__(
        self,
        estimator: Estimator,
        hooks: Sequence[Hook] = (),
        trainer: Any = None,
        *,
        buffers: bool = False,
        modules: Collection[str] | None = None,
        read_by_data: Skipped | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> None:
        self._estimator, self._buffers, self._modules = estimator, buffers, modules
        self._secrets = secrets or {}
        self._hooks = {name: hook for name, hook in _named(hooks).items() if not declares_state(hook)}
        roots = {
            "self": estimator,
            **self._hooks,
            **(state_roots.of_data(estimator) if read_by_data is not None else {}),
        }
        roots |= state_roots.of_optimizers(estimator)
        roots["optimizer.param_groups"] = state_roots.OptimizerMembers(
            optim.flat(getattr(estimator, "optimizer", [])).values()
        )
        outside = state_roots.outside(estimator, trainer) | {
            name: hook for name, hook in _named(hooks).items() if name not in self._hooks
        }
        self._skipped = state_roots.skipped(estimator, hooks, read_by_data or {})
        rules = Rules(
            state_roots.is_dtrains, self._skipped, declared=state_roots.goes_by_state_dict, layer_classes=True
        )
        self.snapshot = Snapshot(roots, rules, outside, self._weights())
        self._encoder = Encoder(self.snapshot, self._secrets)
        self.unsavable: dict[str, str] = {}  # what kind of thing each is, by name
        self._said: set[str] = set()
        self._copies_of_weights: list[Tensor] = []

    def _weights(self) -> dict[int, Tensor]:
        modules = self._estimator.modules()
        saved = [module for name, module in modules.items() if self._modules is None or name in self._modules]
        tensors: list[Tensor] = [param for module in saved for param in module.parameters()]
        if not self._buffers:
            tensors += [buffer for module in saved for buffer in module.buffers()]
        return {id(tensor): tensor for tensor in tensors}

    # Undoing, within this process.

    def changes(self) -> Changes:
        """The present state, for `reset`."""
        return self.snapshot.changes(self._weights())

    @property
    def cost(self) -> float:
        """Roughly the seconds that it takes to find what has changed."""
        return self.snapshot.cost

    def changed(self) -> dict[str, Any]:
        """The present values of all that has changed, by name."""
        return self.changes().places

    def changed_by(self, events: Collection[str]) -> bool:
        """Whether anything has changed, apart from the optimizers and the hooks that have none of these events."""
        idle = [
            name
            for name, hook in self._hooks.items()
            if all(getattr(type(hook), event) is getattr(Hook, event) for event in events)
        ]
        idle += state_roots.of_optimizers(self._estimator)
        return any(place.partition(".")[0] not in idle for place in self.changed())

    def reset(self, version: Version | None = None, spared: Collection[Hook] = ()) -> None:
        """Put everything back to how it was at first, or to a version. The `spared` hooks stay as they are."""
        names = [name for name, hook in self._hooks.items() if any(hook is own for own in spared)]
        if failed := self.snapshot.restore(version, names):
            log.std.warning(
                "%s stays as it is, since what it held at first was too large to keep, or cannot be put back. Stop the"
                " run and start it again to have it as it was.",
                some_of(failed),
            )

    @contextmanager
    def generators_seeded(self, seed: int) -> Iterator[None]:
        """The estimator's and its modules' own random generators. Afterwards they go on as if unused."""
        states = [(own, seeding.state_of(own)) for own in self._generators.values()]
        try:
            for name, own in self._generators.items():
                seeding.reseed(own, seeding.derive(seed, name))
            yield
        finally:
            for own, state in states:
                seeding.restore(own, state)

    @cached_property
    def _generators(self) -> dict[str, Any]:
        graph = self.snapshot.graph
        groups = (group for group in graph.groups if group.root == "self" and group.cls in seeding.GENERATORS)
        return {graph.name(own): own for group in groups for own in group.objects}

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """Plain data, apart from "blocks", which has the Blocks that it refers to by their digests."""
        changes = self.snapshot.changes(weights := self._weights(), self._copies_of_weights)
        for value, _ in changes.made.opaque:
            shards.refuse_as_state(value, changes.made.place_of(value)[0].root)
        encoded = self._encoder.encode(changes)
        self._name_the_unsaved(encoded.unsavable, weights)
        hooks = {
            name: {"arguments": vars(hook).get(ARGUMENTS, []), "first": self._first_numbers(hook)}
            for name, hook in self._hooks.items()
        }
        saved = {"pages": encoded.pages, "blocks": encoded.blocks, "places": dict(encoded.sizes)}
        return saved | {"hooks": hooks, "opened": self._opened()}

    def _opened(self) -> dict[tuple[str, str], str]:
        """The attributes of the estimator and the hooks that have been given a file, a progress bar or the like."""
        owners = {"self": self._estimator, **self._hooks}
        attributes = ((name, key, value) for name, owner in owners.items() for key, value in vars(owner).items())
        return {
            (name, key): described(value)
            for name, key, value in attributes
            if kind_of(type(value)) is Kind.RESOURCE and value not in self.snapshot.graph
            if key not in self._skipped.get(id(owners[name]), ())
        }

    def _name_the_unsaved(self, lost: Mapping[str, str], weights: Collection[int]) -> None:
        graph, hidden = self.snapshot.graph, dict[str, str]()
        for value, what in (entry for entry in graph.opaque if id(entry.value) not in weights):
            shards.refuse_as_state(value, name := self.snapshot.place_of(value))
            if isinstance(value, Iterator):
                self.unsavable.setdefault(graph.name(value) if len(self.unsavable) < 8 else name, what)
            else:
                hidden.setdefault(name, what)
        self.unsavable |= lost
        for name in self.unsavable.keys() - self._said:
            message = "%s holds %s, which cannot be saved, so a resume may not be exact. %s"
            log.std.warning(message, name, self.unsavable[name], FIX)
        for name in hidden.keys() - self._said:
            message = "dtrain cannot tell whether %s changes, since it holds %s. If so, a resume is not exact. %s"
            log.std.warning(message, name, hidden[name], FIX)
        self._said |= {*self.unsavable, *hidden}

    def note_copies_of_weights(self) -> None:
        """Call at once. A copy of a weight, such as an anchor that `begin` takes, is another at the next start.

        So it is saved even if it never changes.
        """
        weights = self._weights()
        alike, digests = defaultdict(list), dict[Any, set[str]]()
        for weight in weights.values():
            if type(weight) in (Tensor, torch.nn.Parameter) and weight.layout is torch.strided and not weight.is_meta:
                alike[weight.shape, weight.dtype].append(weight)
        for group in self.snapshot.graph.groups:
            # More tensors in one place than the model has are samples.
            if group.has_memory and issubclass(group.cls, Tensor) and len(group.objects) <= len(weights):
                for tensor in group.objects:
                    if id(tensor) not in weights and (form := (tensor.shape, tensor.dtype)) in alike:
                        if form not in digests:
                            digests[form] = set(map(digest.of_array, alike[form]))
                        if digest.of_array(tensor) in digests[form]:
                            self._copies_of_weights.append(tensor)

    def load_state_dict(self, state: Mapping[str, Any], spared: Collection[Hook] = (), whole: bool = True) -> None:
        """What the state does not mention goes back to what it was at first.

        Unless the program is `whole`, as it is in training, places that it lacks are passed over in silence.
        """
        if "values" in state:
            self.reset(spared=spared)
            format2_state.load(state, self._estimator, {n: h for n, h in self._hooks.items() if h not in spared})
            return
        decoder = Decoder(self.snapshot, state.get("blocks", {}), self._secrets, self._estimator.device)
        left_out = defaultdict(set, {key: set(names) for key, names in self._skipped.items()})
        for name, then in state.get("hooks", {}).items():
            if name in self._hooks:
                left_out[id(self._hooks[name])] |= self._newly_given(self._hooks[name], then)
        self.reset(decoder.decode(state.get("pages", []), left_out), spared)
        _skip_used_hook_ids(self._estimator)
        if whole:
            for (name, key), what in state.get("opened", {}).items() - self._opened().items():
                log.std.warning("%s.%s was %s, which a checkpoint cannot hold. %s", name, key, what, REOPEN)
        gone = state.get("hooks", {}).keys() - self._hooks.keys()
        if whole and (missed := [name for name in decoder.missed if name.partition(".")[0] not in gone]):
            log.std.warning(
                "The checkpoint has state for %s, which this program does not have in the same form, so the run goes on"
                " without it.",
                some_of(dict.fromkeys(missed)),
            )

    def _first_numbers(self, hook: Hook) -> dict[str, Any]:
        rows = (row for facet, row in self.snapshot.graph.rows_of(hook) if facet.name == "attribute")
        return {key: repr(value) for row in rows for key, value in pairs(row) if isinstance(value, int | float)}

    def _newly_given(self, hook: Hook, then: Mapping[str, Any]) -> set[str]:
        """The attributes that other arguments have given another first value. They win, as a new setting does."""
        if vars(hook).get(ARGUMENTS, []) == then["arguments"]:
            return set()
        return {key for key, value in self._first_numbers(hook).items() if then["first"].get(key, value) != value}


def declares_state(hook: Hook) -> bool:
    return type(hook).state_dict is not Hook.state_dict


def _named(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """By class and order, so that hooks can be added or removed between starts."""
    named, seen = {}, Counter[str]()
    for hook in hooks:
        seen[kind := type(hook).__name__] += 1
        named[kind if seen[kind] == 1 else f"{kind} {seen[kind]}"] = hook
    return named


def _skip_used_hook_ids(estimator: Estimator) -> None:
    """torch numbers a layer's hooks by a count of the process's, and a later hook must not replace a restored one."""
    tables = [table for layer in all_layers(estimator) for table in private.hook_tables(layer)]
    tables += filter(None, map(private.gradient_hooks, estimator.named_parameters().values()))
    used = (key for table in tables for key in table if type(key) is int)
    RemovableHandle.next_id = max(RemovableHandle.next_id, max(used, default=-1) + 1)
