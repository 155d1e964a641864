"""Snapshots of objects: finding what has changed since one was taken, and restoring it or a later version.

Restoring happens in place. Objects keep their identity, so whatever else refers to them sees the restored state.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple

from dtrain.state import arrays, digest
from dtrain.state.blocks import BlockStore
from dtrain.state.copies import ArrayCopy, ContentNotStored, Pack, split_into_packs
from dtrain.state.facets import Attributes, Contents, Facet, NotInPlace, flatten_pairs, pairs
from dtrain.state.garbage_collection import gc_paused
from dtrain.state.kinds import Kind, kind_of
from dtrain.state.walker import ObjectGraph, Path, Table, WalkRules, format_path
from dtrain.utils import private

ABSENT: Any = object()  # in place of the value of an attribute that is not there

# The cost model of finding changes.
_SECONDS_PER_ITEM = 1e-7
_SECONDS_PER_ARRAY = 1e-6
_SECONDS_PER_BYTE = 1e-10


class Edit(NamedTuple):
    """The contents that one facet of an object is to have."""

    owner: Any
    facet: Facet
    contents: Contents


@dataclass
class Version:
    """A state of the objects, as its differences from their snapshot. An empty version is the snapshot itself."""

    edits: list[Edit] = field(default_factory=list)
    copies: list[ArrayCopy] = field(default_factory=list)


@dataclass
class Changes(Version):
    """A version taken from the live objects. `new_objects` has those that are new since the snapshot, rooted by place.

    A place is the name of an attribute or a container, such as `self.history`.
    """

    new_objects: ObjectGraph = field(default_factory=lambda: ObjectGraph({}))
    new_copies: list[ArrayCopy] = field(default_factory=list)
    places: dict[str, Any] = field(default_factory=dict)  # the names of what has changed, with the present values


class Snapshot:
    """A record of everything that can be reached from some roots. `roots`, `rules` and `outside` are the walker's.

    For the `weights`, given by id, only shape and dtype count, since their content is saved elsewhere.
    """

    @gc_paused()
    def __init__(
        self,
        roots: Mapping[str, Any],
        rules: WalkRules | None = None,
        outside: Mapping[str, Any] | None = None,
        weights: Container[int] = (),
        store: BlockStore | None = None,
    ) -> None:
        self.graph = ObjectGraph(roots, rules, outside)
        self.store = store or BlockStore()
        self._weights, packs = _split_arrays(self.graph, weights)
        # Smallest first: if not all can be stored, the largest are the likeliest to be data that never changes.
        packs.sort(key=lambda members: members[0].nbytes)
        self._packs = [Pack(members, self.store, initial=True) for members in packs]
        self._tables = [table for group in self.graph.groups for table in group.tables if table.facet.mutable]
        self._initial_cost = _cost(self.graph, weights)
        self.cost = self._initial_cost  # roughly the seconds that `changes` takes

    # Finding what has changed.

    @gc_paused()
    def changes(self, weights: Container[int] = (), always: Iterable[arrays.Array] = ()) -> Changes:
        """Capture what has changed since the snapshot.

        `weights` are the ids of the current weights. The arrays in `always` count as changed.
        """
        undo = self.undo_version()
        edits = [Edit(owner, facet, list(facet.read(owner))) for owner, facet, _ in undo.edits]
        copies = self._copy_changed_arrays(undo, weights, always)
        places, contents = self._changed_places(edits, undo.edits)
        places |= {self.place_name(copy.array): copy.array for copy in copies}
        rules = replace(
            self.graph.rules,
            uses_state_dict=WalkRules().uses_state_dict,
            closures=False,
            layer_classes=False,
            constants=True,
        )
        new_objects = ObjectGraph(contents, rules, known=self.graph.numbers)
        new_weights, packs = _split_arrays(new_objects, weights)
        new_copies = [*new_weights, *(copy for members in packs for copy in Pack(members, self.store).copies())]
        self.cost = self._initial_cost + _cost(new_objects, weights)
        return Changes(edits, copies, new_objects, new_copies, places)

    def _copy_changed_arrays(
        self, undo: Version, weights: Container[int], always: Iterable[arrays.Array]
    ) -> list[ArrayCopy]:
        """Copy the arrays that have changed, and former weights. A reshaped weight gets a copy without content."""
        changed = [copy.array for copy in undo.copies if copy.content is not None]
        changed += [copy.array for copy in self._weights if id(copy.array) not in weights and _is_readable(copy.array)]
        distinct = {id(array): array for array in (*changed, *always)}.values()
        copies = [next(Pack([array], self.store).copies()) for array in distinct]
        reshaped = (copy.array for copy in undo.copies if copy.content is None and id(copy.array) in weights)
        return copies + [ArrayCopy(array, arrays.spec_of(array), None) for array in reshaped]

    def _changed_places(
        self, edits: list[Edit], undo_edits: list[Edit]
    ) -> tuple[dict[str, Any], Mapping[str, Contents]]:
        """Return, by the name of each place that has changed, its present value and the objects that it now holds."""
        places: dict[str, Any] = {}
        contents = defaultdict[str, Contents](list)
        for edit, undo_edit in zip(edits, undo_edits, strict=True):
            if self.has_named_keys(edit):
                for key, value in self.changed_attributes(edit.contents, undo_edit.contents).items():
                    name = self.place_name(edit.owner, key)
                    places[name] = None if value is ABSENT else value
                    contents[name].extend([] if value is ABSENT else [value])  # a deleted one is a root too
            else:
                name = self.place_name(edit.owner)
                places[name] = edit.owner
                contents[name] += edit.contents
        return places, contents

    def undo_version(self) -> Version:
        """Return the edits and copies that would put back everything that has changed."""
        edits = [edit for table in self._tables for edit in self._stale_rows(table)]
        copies = [copy for pack in self._packs for copy in pack.changed()]
        copies += [copy for copy in self._weights if _is_reshaped(copy)]
        return Version(edits + self._computed_holder_edits(edits, copies), copies)

    def _computed_holder_edits(self, edits: list[Edit], copies: list[ArrayCopy]) -> list[Edit]:
        """Return an edit for each computed facet, such as a `state_dict`, in which a part has changed.

        The part may be a copy at the next start, so the entire facet is loaded again.
        """
        found = []
        seen = {(id(edit.owner), edit.facet.name) for edit in edits}
        for changed in [*(edit.owner for edit in edits), *(copy.array for copy in copies)]:
            group, _ = self.graph.locate(changed)
            if not group.is_under_computed:
                continue
            for holder, _ in self.graph.holders(changed):
                for facet, row in self.graph.rows_of(holder):
                    if facet.computed and (id(holder), facet.name) not in seen:
                        seen.add((id(holder), facet.name))
                        found.append(Edit(holder, facet, row))
        return found

    def _stale_rows(self, table: Table) -> Iterator[Edit]:
        """Yield an edit with the snapshot's row for each of the table's objects that has changed."""
        facet = table.facet
        objects = table.group.objects
        if not facet.computed and table.is_current():
            return
        sizes, items = facet.read_all(objects)
        start = 0
        for index, size in enumerate(sizes):
            now = items[start : start + size]
            before = table.row(index)
            start += size
            if isinstance(facet, Attributes):
                differs = bool(self.changed_attributes(now, before))
            else:
                differs = not self._are_same_contents(now, before, facet.computed)
            if differs:
                yield Edit(objects[index], facet, before)

    def changed_attributes(self, now: Contents, before: Contents) -> dict[str, Any]:
        """Return the present values of the attributes that differ, with ABSENT for a deleted one.

        An attribute that has been given a file or another object that is not state is left out.
        """
        present = dict(pairs(now))
        initial = dict(pairs(before))
        changed = dict.fromkeys(initial.keys() - present.keys(), ABSENT)
        for key, value in present.items():
            if not (self._is_same(value, initial.get(key, ABSENT), by_value=False) or self.is_new_non_state(value)):
                changed[key] = value
        return changed

    def has_named_keys(self, edit: Edit) -> bool:
        """Whether the user sees an edit's keys as attributes, as those in a module's tables of layers and weights."""
        _, step = next(self.graph.holders(edit.owner), (None, ("", "")))
        return isinstance(edit.facet, Attributes) or (edit.facet.keyed and step[1] in private.MODULE_TABLES)

    def is_new_non_state(self, value: Any) -> bool:
        """Whether an object is new and is not state: a resource, or an object at which the walk stops."""
        cls = type(value)
        return (kind_of(cls) is Kind.RESOURCE or self.graph.rules.stop(cls)) and value not in self.graph

    def _are_same_contents(self, now: Contents, before: Contents, by_value: bool) -> bool:
        if len(now) != len(before):
            return False
        return all(self._is_same(now[i], before[i], by_value) for i in compress(count(), map(is_not, now, before)))

    def _is_same(self, now: Any, before: Any, by_value: bool) -> bool:
        """Compare values by equality and objects by identity. With `by_value`, an equal container or array matches."""
        if now is before or type(now) is not type(before):
            return now is before
        kind = kind_of(type(now))
        if kind is Kind.VALUE:
            return now == before if type(now) in (int, str, bytes) else repr(now) == repr(before)
        if kind is Kind.METHOD:
            return bool(now == before)
        if not by_value or now in self.graph:
            return False
        if kind is Kind.CONTAINER:
            if isinstance(now, dict):
                return self._are_same_contents(flatten_pairs(now.items()), flatten_pairs(before.items()), by_value=True)
            return self._are_same_contents(list(now), list(before), by_value=True)
        if kind is Kind.CONSTANT:
            return callable(getattr(now, "equals", None)) and bool(now.equals(before))
        if kind is Kind.ARRAY and now.dtype == object:
            return self._are_same_contents(now.ravel().tolist(), before.ravel().tolist(), by_value=True)
        if kind is Kind.ARRAY and _is_readable(now) and arrays.spec_of(now) == arrays.spec_of(before):
            return arrays.address(now) == arrays.address(before) or digest.of_array(now) == digest.of_array(before)
        return False

    def place_name(self, value: Any, attribute: str | None = None) -> str:
        """Return the name of an object or of its attribute, or of the first container on the path there."""
        path = self.graph.path(value)
        if attribute is not None:
            path = (*path, ("attribute", attribute))
        return format_path(_truncate_at_container(path))

    # Restoring a version.

    def restore(self, version: Version | None = None, exempt: Collection[str] = ()) -> list[str]:
        """Restore a version, by default the snapshot itself, and return the names of what could not be restored.

        Objects that belong to the `exempt` roots stay as they are.
        """
        versions = [self.undo_version(), version or Version()]  # a later one overrides an earlier one
        graphs = [self.graph]
        if isinstance(version, Changes):
            versions.append(_version_of_new_objects(version))
            graphs.append(version.new_objects)
        copies = {id(copy.array): copy for source in versions for copy in source.copies}
        edits = {(id(edit.owner), edit.facet.name): edit for source in versions for edit in source.edits}

        def is_exempt(value: Any) -> bool:
            return bool(exempt) and value in self.graph and self.graph.locate(value)[0].root in exempt

        failed = []
        for copy in copies.values():
            try:
                if not is_exempt(copy.array):
                    copy.write_back()
            except ContentNotStored:
                failed.append(copy.array)
        replacements = {}
        for edit in sorted(edits.values(), key=_write_order):
            if not is_exempt(edit.owner):
                result = self._apply(edit)
                if result is not edit.owner:
                    replacements[id(edit.owner)] = result
        if replacements:
            failed += [owner for graph in graphs for owner in _replace_objects(graph, replacements)]
        return [self.graph.name(value) for value in failed if value in self.graph]

    def _apply(self, edit: Edit) -> Any:
        """Apply an edit, and return its owner, or a new object to replace an owner that cannot be changed in place."""
        owner, facet, contents = edit
        if isinstance(facet, Attributes):
            non_state = [(key, value) for key, value in pairs(list(facet.read(owner))) if self.is_new_non_state(value)]
            contents = contents + flatten_pairs(non_state)
        if not hasattr(facet, "make"):
            facet.write(owner, contents)
            return owner
        try:
            if not self._are_same_contents(list(facet.read(owner)), contents, by_value=True):
                facet.write(owner, contents)
            # The first two are its constructor and arguments, which cannot be changed in place.
            if self._are_same_contents(list(facet.read(owner))[:2], contents[:2], by_value=True):
                return owner
        except NotInPlace:
            pass
        return facet.make(contents)


def _write_order(edit: Edit) -> int:
    """Sort attributes first, since a key's hash may depend on them, and a `state_dict` last, after its parts."""
    if isinstance(edit.facet, Attributes):
        return 0
    return 2 if edit.facet.computed else 1


def _version_of_new_objects(changes: Changes) -> Version:
    """Return the version that gives the new objects the contents that they had when the changes were captured."""
    tables = (table for group in changes.new_objects.groups for table in group.tables if table.facet.mutable)
    edits = [
        Edit(owner, table.facet, table.row(index))
        for table in tables
        if table.group.origin != table.group.root
        for index, owner in enumerate(table.group.objects)
    ]
    return Version(edits, changes.new_copies)


def _replace_objects(graph: ObjectGraph, replacements: Mapping[int, Any]) -> Iterator[Any]:
    """Replace objects, given by id, wherever they are held. Yield the holders that cannot be changed."""
    for table in (table for group in graph.groups for table in group.tables if not table.facet.computed):
        for owner in table.group.objects:
            contents = list(table.facet.read(owner))
            if not replacements.keys().isdisjoint(map(id, contents)):
                if table.facet.mutable:
                    table.facet.write(owner, [replacements.get(id(item), item) for item in contents])
                elif not table.group.is_under_computed:
                    yield owner


def _split_arrays(graph: ObjectGraph, weights: Container[int]) -> tuple[list[ArrayCopy], list[list[arrays.Array]]]:
    """Return copies without content for a graph's weights, and its other arrays as the members of each Pack."""
    weight_copies: list[ArrayCopy] = []
    packs: list[list[arrays.Array]] = []
    for group in graph.groups:
        if group.has_bytes:
            weight_copies += [
                ArrayCopy(array, arrays.spec_of(array), None) for array in group.objects if id(array) in weights
            ]
            packs += split_into_packs([array for array in group.objects if id(array) not in weights])
    return weight_copies, packs


def _cost(graph: ObjectGraph, weights: Container[int]) -> float:
    """Estimate the seconds that finding changes takes. It uses counts and no clock, to be the same on any machine."""
    items = sum(len(table.items) for group in graph.groups for table in group.tables)
    sizes = [a.nbytes for group in graph.groups if group.has_bytes for a in group.objects if id(a) not in weights]
    return _SECONDS_PER_ITEM * items + _SECONDS_PER_ARRAY * len(sizes) + _SECONDS_PER_BYTE * sum(sizes)


def _is_reshaped(copy: ArrayCopy) -> bool:
    return (copy.array.shape, copy.array.dtype) != (copy.spec.shape, copy.spec.dtype)


def _is_readable(array: arrays.Array) -> bool:
    try:
        return arrays.facets_of(array)[1]
    except arrays.UnreadableArray:
        return False


def _truncate_at_container(path: Path) -> Path:
    """Cut a path before its first step into a container. A module's tables of layers and weights do not count."""
    previous_key = ""
    for length, (facet_name, key) in enumerate(path[1:], 1):
        if facet_name not in ("attribute", "cell") and previous_key not in private.MODULE_TABLES:
            return path[:length]
        previous_key = key
    return path
