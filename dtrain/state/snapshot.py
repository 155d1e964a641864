"""What some objects held at one time, what has changed in them since, and putting either back in place.

Objects keep their identity through that, so whatever else refers to them follows.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, compress, count
from operator import is_not
from typing import Any, NamedTuple

from dtrain.state import arrays, digest
from dtrain.state.blocks import BlockStore
from dtrain.state.collector import collector_paused
from dtrain.state.copies import Copy, NotKept, Pack, packed
from dtrain.state.facets import Attributes, Contents, Facet, NotInPlace, flattened, pairs
from dtrain.state.kinds import Kind, kind_of
from dtrain.state.walker import Graph, Path, Rules, Table, spelled
from dtrain.utils import private

ABSENT: Any = object()  # in place of the value of an attribute that is not there


class Edit(NamedTuple):
    """The contents that one facet of an object is to have."""

    owner: Any
    facet: Facet
    contents: Contents


@dataclass
class Version:
    """A state of the objects, by what differs from their snapshot. An empty one is the snapshot's own."""

    edits: list[Edit] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)


@dataclass
class Changes(Version):
    """A version that was taken of the live objects. `made` are those that are new since the snapshot, by place."""

    made: Graph = field(default_factory=lambda: Graph({}))
    made_copies: list[Copy] = field(default_factory=list)
    places: dict[str, Any] = field(default_factory=dict)  # the names of what has changed, with the present values


class Snapshot:
    """Owns a record of all that can be reached from some roots. `roots`, `rules` and `outside` are the walker's.

    Of the `weights`, given by id, only shape and dtype count, since their content is saved elsewhere.
    """

    @collector_paused()
    def __init__(
        self,
        roots: Mapping[str, Any],
        rules: Rules | None = None,
        outside: Mapping[str, Any] | None = None,
        weights: Container[int] = (),
        store: BlockStore | None = None,
    ) -> None:
        self.graph, self.store = Graph(roots, rules, outside), store or BlockStore()
        self._weights, lots = _divided(self.graph, weights)
        lots.sort(key=lambda lot: lot[0].nbytes)  # if not all can be kept, the largest are the likeliest to be data
        self._packs = [Pack(lot, self.store, first=True) for lot in lots]
        self._tables = [table for group in self.graph.groups for table in group.tables if table.facet.mutable]
        self._first_cost = _cost(self.graph, weights)
        self.cost = self._first_cost  # roughly the seconds that `changes` takes

    # Finding what has changed.

    @collector_paused()
    def changes(self, weights: Container[int] = (), always: Iterable[arrays.Array] = ()) -> Changes:
        """`weights` are today's. The arrays `always` count as changed."""
        found = self.undoing()
        stale = [copy.array for copy in found.copies if copy.content is not None]
        stale += [copy.array for copy in self._weights if id(copy.array) not in weights and _is_readable(copy.array)]
        stale = list({id(array): array for array in (*stale, *always)}.values())
        edits = [Edit(owner, facet, list(facet.read(owner))) for owner, facet, _ in found.edits]
        copies = [next(Pack([array], self.store).copies()) for array in stale]
        reshaped = (copy.array for copy in found.copies if copy.content is None and id(copy.array) in weights)
        copies += [Copy(array, arrays.form_of(array), None) for array in reshaped]

        places, values = {}, defaultdict[str, list[Any]](list)
        for edit, first in zip(edits, found.edits, strict=True):
            if self.goes_by_name(edit):
                for key, value in self.altered_attributes(edit.contents, first.contents).items():
                    places[name := self.place_of(edit.owner, key)] = None if value is ABSENT else value
                    values[name] += [] if value is ABSENT else [value]
            else:
                places[name := self.place_of(edit.owner)] = edit.owner
                values[name] += edit.contents
        places |= {self.place_of(copy.array): copy.array for copy in copies}
        rules = replace(
            self.graph.rules, declared=Rules().declared, closures=False, layer_classes=False, constants=True
        )
        made = Graph(values, rules, known=self.graph.numbers)
        made_weights, lots = _divided(made, weights)
        made_copies = [*made_weights, *(copy for lot in lots for copy in Pack(lot, self.store).copies())]
        self.cost = self._first_cost + _cost(made, weights)
        return Changes(edits, copies, made, made_copies, places)

    def undoing(self) -> Version:
        """What it takes to put back all that has changed."""
        edits = [edit for table in self._tables for edit in self._stale_rows(table)]
        copies = [copy for pack in self._packs for copy in pack.changed()]
        copies += [copy for copy in self._weights if _is_reshaped(copy)]
        # A part of a `state_dict` may be a copy at the next start, so the whole is loaded again.
        known = {(id(edit.owner), edit.facet.name) for edit in edits}
        for changed in [*(edit.owner for edit in edits), *(copy.array for copy in copies)]:
            for holder, _ in self.graph.holders(changed) if self.graph.place_of(changed)[0].is_in_computed else ():
                for facet, row in self.graph.rows_of(holder):
                    if facet.computed and (id(holder), facet.name) not in known:
                        known.add((id(holder), facet.name))
                        edits.append(Edit(holder, facet, row))
        return Version(edits, copies)

    def _stale_rows(self, table: Table) -> Iterator[Edit]:
        """The table's rows, for the objects that no longer hold them."""
        facet, objects = table.facet, table.group.objects
        if not facet.computed and table.is_current():
            return
        (sizes, items), start = facet.read_all(objects), 0
        for index, size in enumerate(sizes):
            now, then = items[start : (start := start + size)], table.row(index)
            if isinstance(facet, Attributes):
                differs = bool(self.altered_attributes(now, then))
            else:
                differs = not self._same_contents(now, then, facet.computed)
            if differs:
                yield Edit(objects[index], facet, then)

    def altered_attributes(self, now: Contents, then: Contents) -> dict[str, Any]:
        """The present values of those that differ. One that has been given a file or the like is left out."""
        present, first = dict(pairs(now)), dict(pairs(then))
        altered = dict.fromkeys(first.keys() - present.keys(), ABSENT)
        for key, value in present.items():
            if not (self._same(value, first.get(key, ABSENT), False) or self.is_foreign(value)):
                altered[key] = value
        return altered

    def goes_by_name(self, edit: Edit) -> bool:
        """Whether its keys are attributes to the user, as those in a module's tables of layers and weights are."""
        _, step = next(self.graph.holders(edit.owner), (None, ("", "")))
        return isinstance(edit.facet, Attributes) or (edit.facet.keyed and step[1] in private.MODULE_TABLES)

    def is_foreign(self, value: Any) -> bool:
        """Whether it is new, and no state: a resource, or an object at which the walk stops."""
        cls = type(value)
        return (kind_of(cls) is Kind.RESOURCE or self.graph.rules.stop(cls)) and value not in self.graph

    def _same_contents(self, now: Contents, then: Contents, by_value: bool) -> bool:
        if len(now) != len(then):
            return False
        return all(self._same(now[i], then[i], by_value) for i in compress(count(), map(is_not, now, then)))

    def _same(self, now: Any, then: Any, by_value: bool) -> bool:
        """Objects are the same if they are one. `by_value`, a new container or array may stand for an equal one."""
        if now is then or type(now) is not type(then):
            return now is then
        kind = kind_of(type(now))
        if kind is Kind.VALUE:
            return now == then if type(now) in (int, str, bytes) else repr(now) == repr(then)
        if kind is Kind.METHOD:
            return bool(now == then)
        if not by_value or now in self.graph:
            return False
        if kind is Kind.CONTAINER:
            ours, theirs = (flattened(one.items()) if isinstance(one, dict) else list(one) for one in (now, then))
            return self._same_contents(ours, theirs, True)
        if kind is Kind.CONSTANT:
            return callable(getattr(now, "equals", None)) and bool(now.equals(then))
        if kind is Kind.ARRAY and now.dtype == object:
            return self._same_contents(now.ravel().tolist(), then.ravel().tolist(), True)
        if kind is Kind.ARRAY and _is_readable(now) and arrays.form_of(now) == arrays.form_of(then):
            return arrays.address(now) == arrays.address(then) or digest.of_array(now) == digest.of_array(then)
        return False

    def place_of(self, value: Any, attribute: str | None = None) -> str:
        """The name of an object or of its attribute, or of the first container on the way there."""
        path = self.graph.path(value)
        return spelled(_up_to_container(path if attribute is None else (*path, ("attribute", attribute))))

    # Putting a version in place.

    def restore(self, version: Version | None = None, spared: Collection[str] = ()) -> list[str]:
        """Returns the names of what could not be put back. What belongs to the `spared` roots stays as it is."""
        version, undoing = version or Version(), self.undoing()
        made = _made_again(version) if isinstance(version, Changes) else Version()

        def is_spared(value: Any) -> bool:
            return bool(spared) and value in self.graph and self.graph.place_of(value)[0].root in spared

        failed, replacements = [], {}
        for copy in {id(c.array): c for c in (*undoing.copies, *version.copies, *made.copies)}.values():
            try:
                if not is_spared(copy.array):
                    copy.write_back()
            except NotKept:
                failed.append(copy.array)
        edits = {(id(e.owner), e.facet.name): e for e in (*undoing.edits, *version.edits, *made.edits)}.values()
        for edit in sorted(edits, key=writing_order):
            if not is_spared(edit.owner) and (other := self._written(edit)) is not edit.owner:
                replacements[id(edit.owner)] = other
        if replacements:
            graphs = [self.graph, version.made] if isinstance(version, Changes) else [self.graph]
            failed += [owner for graph in graphs for owner in _substitute(graph, replacements)]
        return [self.graph.name(value) for value in failed if value in self.graph]

    def _written(self, edit: Edit) -> Any:
        """The object that has the edit's contents: its owner, or else another in its place."""
        owner, facet, contents = edit
        if isinstance(facet, Attributes):
            foreign = [(key, value) for key, value in pairs(list(facet.read(owner))) if self.is_foreign(value)]
            contents = contents + flattened(foreign)
        if not hasattr(facet, "make"):
            facet.write(owner, contents)
            return owner
        try:
            if not self._same_contents(list(facet.read(owner)), contents, True):
                facet.write(owner, contents)
            # The first two are what it was made with, which an object keeps.
            if self._same_contents(list(facet.read(owner))[:2], contents[:2], True):
                return owner
        except NotInPlace:
            pass
        return facet.make(contents)


def writing_order(edit: Edit) -> int:
    """A key's hash may depend on its attributes, and a `state_dict` is loaded once its parts are filled."""
    return 0 if isinstance(edit.facet, Attributes) else 2 if edit.facet.computed else 1


def _made_again(changes: Changes) -> Version:
    """What it takes to put the new objects back to how they were found."""
    tables = (table for group in changes.made.groups for table in group.tables if table.facet.mutable)
    edits = [
        Edit(owner, table.facet, table.row(index))
        for table in tables
        if table.group.origin != table.group.root
        for index, owner in enumerate(table.group.objects)
    ]
    return Version(edits, changes.made_copies)


def _substitute(graph: Graph, replacements: Mapping[int, Any]) -> Iterator[Any]:
    """Put objects in the place of others, wherever those are held. Gives the holders that cannot be changed."""
    for table in (table for group in graph.groups for table in group.tables if not table.facet.computed):
        for owner in table.group.objects:
            contents = list(table.facet.read(owner))
            if not replacements.keys().isdisjoint(map(id, contents)):
                if table.facet.mutable:
                    table.facet.write(owner, [replacements.get(id(item), item) for item in contents])
                elif not table.group.is_in_computed:
                    yield owner


def _divided(graph: Graph, weights: Container[int]) -> tuple[list[Copy], list[list[arrays.Array]]]:
    """The forms of a graph's weights, and its other arrays in lots."""
    forms, lots = [], list[list[arrays.Array]]()
    for group in (group for group in graph.groups if group.has_memory):
        forms += [Copy(array, arrays.form_of(array), None) for array in group.objects if id(array) in weights]
        lots += packed([array for array in group.objects if id(array) not in weights])
    return forms, lots


def _cost(graph: Graph, weights: Container[int]) -> float:
    """By counts and not by the clock, so that it is the same on any machine."""
    items = sum(len(table.items) for group in graph.groups for table in group.tables)
    sizes = [a.nbytes for group in graph.groups if group.has_memory for a in group.objects if id(a) not in weights]
    return 1e-7 * items + 1e-6 * len(sizes) + 1e-10 * sum(sizes)


def _is_reshaped(copy: Copy) -> bool:
    return (copy.array.shape, copy.array.dtype) != (copy.form.shape, copy.form.dtype)


def _is_readable(array: arrays.Array) -> bool:
    try:
        return arrays.facets_of(array)[1]
    except arrays.Unreadable:
        return False


def _up_to_container(path: Path) -> Path:
    """A module's own tables of layers and weights count as attributes."""
    for length, (step, before) in enumerate(zip(path[1:], chain([("", "")], path[1:]), strict=False), 1):
        if step[0] not in ("attribute", "cell") and before[1] not in private.MODULE_TABLES:
            return path[:length]
    return path
