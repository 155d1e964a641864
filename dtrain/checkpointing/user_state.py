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
from dtrain.errors import join_names
from dtrain.estimator import Estimator, all_layers
from dtrain.hooks import ARGUMENTS_ATTRIBUTE, Hook
from dtrain.state import digest
from dtrain.state.codec.decoding import Decoder
from dtrain.state.codec.encoding import Encoder
from dtrain.state.facets import pairs
from dtrain.state.kinds import Kind, describe_kind, kind_of
from dtrain.state.snapshot import Changes, Snapshot, Version
from dtrain.state.walker import WalkRules
from dtrain.utils import private, seeding

REOPEN_ADVICE = "Make it in a hook's begin, or make it again where it is missing and name it in `transient`."
MAX_FULL_NAMES = 8  # further unsavable iterators are named by their container, so that one warning covers many
UNSAVABLE_ADVICE = "Give what holds it a state_dict, or if it is no state, name it in `transient`."


class UserState:
    """Takes a snapshot of the user's objects as a start has built them, and saves what has changed since.

    Each rank has its own. The contents of the weights are saved elsewhere, and so are the layers' modes. `modules` are
    the names of the modules whose weights are saved, by default all. With `buffers`, only parameters count as weights.
    The data's objects are included if `read_by_data` is given, which has the attributes that merely reading a sample
    changes.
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
        self._estimator = estimator
        self._buffers = buffers
        self._modules = modules
        self._secrets = secrets or {}
        named_hooks = _name_hooks(hooks)
        self._hooks = {name: hook for name, hook in named_hooks.items() if not _overrides_state_dict(hook)}
        roots: dict[str, Any] = {"self": estimator, **self._hooks}
        if read_by_data is not None:
            roots |= state_roots.data_roots(estimator)
        roots |= state_roots.optimizer_roots(estimator)
        optimizers = optim.flatten(getattr(estimator, "optimizer", [])).values()
        roots["optimizer.param_groups"] = state_roots.OptimizerMembers(optimizers)
        roots["added parameter groups"] = state_roots.AddedGroups(optimizers)
        outside = state_roots.outside_objects(estimator, trainer)
        outside |= {name: hook for name, hook in named_hooks.items() if name not in self._hooks}
        self._skipped = state_roots.skipped_attributes(estimator, hooks, read_by_data or {})
        rules = WalkRules(
            state_roots.is_saved_by_dtrain,
            self._skipped,
            uses_state_dict=state_roots.is_saved_by_state_dict,
            layer_classes=True,
        )
        self._first_weights = self._weights()
        self.snapshot = Snapshot(roots, rules, outside, self._first_weights)
        self._encoder = Encoder(self.snapshot, self._secrets)
        self.unsavable: dict[str, str] = {}  # what kind of thing each is, by name
        self._warned: set[str] = set()
        self._copies_of_weights: list[Tensor] = []

    def _weights(self) -> dict[int, Tensor]:
        """Return, by id, the tensors whose contents are saved as weights."""
        modules = self._estimator.modules()
        saved = [module for name, module in modules.items() if self._modules is None or name in self._modules]
        tensors: list[Tensor] = [param for module in saved for param in module.parameters()]
        if not self._buffers:
            tensors += [buffer for module in saved for buffer in module.buffers()]
        return {id(tensor): tensor for tensor in tensors}

    def has_replaced_weights(self) -> bool:
        """Whether a weight is another tensor than at first, as after `self.center = 0.9 * self.center + ...`.

        Loading this state then makes that tensor, but leaves it to the weights to fill it.
        """
        return list(self._weights()) != list(self._first_weights)

    # Undoing, within this process.

    def changes(self) -> Changes:
        """Capture the present state, which `reset` can restore."""
        return self.snapshot.changes(self._weights())

    @property
    def cost(self) -> float:
        """Roughly the seconds that it takes to find what has changed."""
        return self.snapshot.cost

    def changed(self) -> dict[str, Any]:
        """Return the present values of everything that has changed, by name."""
        return self.changes().places

    def changed_by(self, events: Collection[str]) -> bool:
        """Whether anything has changed, apart from the optimizers and the hooks that have none of these events."""
        ignored = [
            name
            for name, hook in self._hooks.items()
            if all(getattr(type(hook), event) is getattr(Hook, event) for event in events)
        ]
        ignored += state_roots.optimizer_roots(self._estimator)
        return any(place.partition(".")[0] not in ignored for place in self.changed())

    def reset(self, version: Version | None = None, exempt: Collection[Hook] = ()) -> None:
        """Restore the initial state, or a version. The `exempt` hooks stay as they are."""
        names = [name for name, hook in self._hooks.items() if any(hook is other for other in exempt)]
        if failed := self.snapshot.restore(version, names):
            log.std.warning(
                "%s stays as it is, since what it held at first was too large to keep, or cannot be put back. Stop the"
                " run and start it again to have it as it was.",
                join_names(failed),
            )

    @contextmanager
    def generators_seeded(self, seed: int) -> Iterator[None]:
        """Seed the RNG objects that the estimator and its modules hold, and restore them when the context ends."""
        states = [(generator, seeding.generator_state(generator)) for generator in self._generators.values()]
        try:
            for name, generator in self._generators.items():
                seeding.seed_generator(generator, seeding.derive_seed(seed, name))
            yield
        finally:
            for generator, state in states:
                seeding.restore_generator(generator, state)

    @cached_property
    def _generators(self) -> dict[str, Any]:
        graph = self.snapshot.graph
        groups = (group for group in graph.groups if group.root == "self" and group.cls in seeding.GENERATOR_TYPES)
        return {graph.name(generator): generator for group in groups for generator in group.objects}

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """Return the changes as simple values, and under "blocks" the Blocks that they refer to by digest."""
        weights = self._weights()
        changes = self.snapshot.changes(weights, self._copies_of_weights)
        for value, _ in changes.new_objects.opaque:
            group, _ = changes.new_objects.locate(value)
            shards.refuse_as_state(value, group.root)
        encoded = self._encoder.encode(changes)
        self._warn_of_unsavable(encoded.unsavable, weights)
        hooks = {
            name: {"arguments": vars(hook).get(ARGUMENTS_ATTRIBUTE, []), "first": self._initial_numbers(hook)}
            for name, hook in self._hooks.items()
        }
        saved = {"pages": encoded.pages, "blocks": encoded.blocks, "places": dict(encoded.sizes)}
        return saved | {"hooks": hooks, "opened": self._open_resources()}

    def _open_resources(self) -> dict[tuple[str, str], str]:
        """Describe the estimator's and the hooks' attributes that were given a file, a progress bar or the like."""
        owners = {"self": self._estimator, **self._hooks}
        attributes = ((name, key, value) for name, owner in owners.items() for key, value in vars(owner).items())
        return {
            (name, key): describe_kind(value)
            for name, key, value in attributes
            if kind_of(type(value)) is Kind.RESOURCE and value not in self.snapshot.graph
            if key not in self._skipped.get(id(owners[name]), ())
        }

    def _warn_of_unsavable(self, lost: Mapping[str, str], weights: Collection[int]) -> None:
        """Warn, once for each place, of what cannot be saved or read. `lost` is what the encoder could not save."""
        graph = self.snapshot.graph
        unreadable: dict[str, str] = {}
        for value, what in graph.opaque:
            if id(value) in weights:
                continue
            name = self.snapshot.place_name(value)
            shards.refuse_as_state(value, name)
            if isinstance(value, Iterator):
                self.unsavable.setdefault(graph.name(value) if len(self.unsavable) < MAX_FULL_NAMES else name, what)
            else:
                unreadable.setdefault(name, what)
        self.unsavable |= lost
        for name in self.unsavable.keys() - self._warned:
            message = "%s holds %s, which cannot be saved, so a resume may not be exact. %s"
            log.std.warning(message, name, self.unsavable[name], UNSAVABLE_ADVICE)
        for name in unreadable.keys() - self._warned:
            message = "dtrain cannot tell whether %s changes, since it holds %s. If so, a resume is not exact. %s"
            log.std.warning(message, name, unreadable[name], UNSAVABLE_ADVICE)
        self._warned |= {*self.unsavable, *unreadable}

    def note_copies_of_weights(self) -> None:
        """Mark the tensors that equal a weight, so that they are saved even if they never change.

        Such a copy, as an anchor that `begin` takes, would be a different one at the next start. Call this right after
        the snapshot, before the weights change.
        """
        weights = self._weights()
        weights_by_spec = defaultdict(list)
        for weight in weights.values():
            if type(weight) in (Tensor, torch.nn.Parameter) and weight.layout is torch.strided and not weight.is_meta:
                weights_by_spec[weight.shape, weight.dtype].append(weight)
        digests: dict[Any, set[str]] = {}  # computed only for the shapes that occur
        for group in self.snapshot.graph.groups:
            # More tensors in one place than the model has are samples.
            if not (group.has_bytes and issubclass(group.cls, Tensor) and len(group.objects) <= len(weights)):
                continue
            for tensor in group.objects:
                spec = tensor.shape, tensor.dtype
                if id(tensor) in weights or spec not in weights_by_spec:
                    continue
                if spec not in digests:
                    digests[spec] = set(map(digest.of_array, weights_by_spec[spec]))
                if digest.of_array(tensor) in digests[spec]:
                    self._copies_of_weights.append(tensor)

    def load_state_dict(
        self, state: Mapping[str, Any], exempt: Collection[Hook] = (), warn_missing: bool = True
    ) -> None:
        """Restore a saved state. Whatever it does not mention goes back to its initial value.

        With `warn_missing`, as in training, it warns of saved places that this program lacks.
        """
        if "values" in state:  # format 2
            self.reset(exempt=exempt)
            hooks = {name: hook for name, hook in self._hooks.items() if hook not in exempt}
            format2_state.load(state, self._estimator, hooks)
            return
        decoder = Decoder(self.snapshot, state.get("blocks", {}), self._secrets, self._estimator.device)
        excluded = defaultdict(set, {key: set(names) for key, names in self._skipped.items()})
        for name, saved in state.get("hooks", {}).items():
            if name in self._hooks:
                excluded[id(self._hooks[name])] |= self._overridden_by_arguments(self._hooks[name], saved)
        self.reset(decoder.decode(state.get("pages", []), excluded), exempt)
        _skip_used_hook_ids(self._estimator)
        if warn_missing:
            self._warn_of_unrestored(state, decoder.missed)

    def _warn_of_unrestored(self, state: Mapping[str, Any], missed: list[str]) -> None:
        """Warn of resources that are no longer open, and of `missed` places, unless those are in a removed hook."""
        for (name, key), what in state.get("opened", {}).items() - self._open_resources().items():
            log.std.warning("%s.%s was %s, which a checkpoint cannot hold. %s", name, key, what, REOPEN_ADVICE)
        removed_hooks = state.get("hooks", {}).keys() - self._hooks.keys()
        missed = [name for name in missed if name.partition(".")[0] not in removed_hooks]
        if missed:
            log.std.warning(
                "The checkpoint has state for %s, which this program does not have in the same form, so the run goes on"
                " without it.",
                join_names(dict.fromkeys(missed)),
            )

    def _initial_numbers(self, hook: Hook) -> dict[str, Any]:
        """Return the repr of each number that the hook had as an attribute in the snapshot."""
        rows = (row for facet, row in self.snapshot.graph.rows_of(hook) if facet.name == "attribute")
        return {key: repr(value) for row in rows for key, value in pairs(row) if isinstance(value, int | float)}

    def _overridden_by_arguments(self, hook: Hook, saved: Mapping[str, Any]) -> set[str]:
        """Return the attributes whose initial value has changed with the hook's arguments.

        These keep their new value, as a new setting does.
        """
        if vars(hook).get(ARGUMENTS_ATTRIBUTE, []) == saved["arguments"]:
            return set()
        return {key for key, value in self._initial_numbers(hook).items() if saved["first"].get(key, value) != value}


def _overrides_state_dict(hook: Hook) -> bool:
    return type(hook).state_dict is not Hook.state_dict


def _name_hooks(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Name the hooks by their class and order, so that hooks can be added or removed between starts."""
    named = {}
    seen = Counter[str]()
    for hook in hooks:
        class_name = type(hook).__name__
        seen[class_name] += 1
        named[class_name if seen[class_name] == 1 else f"{class_name} {seen[class_name]}"] = hook
    return named


def _skip_used_hook_ids(estimator: Estimator) -> None:
    """Advance torch's counter of hook ids past the restored hooks, so that a later hook replaces none of them."""
    tables = [table for layer in all_layers(estimator) for table in private.hook_tables(layer)]
    tables += filter(None, map(private.gradient_hooks, estimator.named_parameters().values()))
    used = (key for table in tables for key in table if type(key) is int)
    RemovableHandle.next_id = max(RemovableHandle.next_id, max(used, default=-1) + 1)
