"""Encodes changes as pages of records, which hold no code.

Each object that takes part has a number, and a record `(tag, detail, rows)`. A row is a facet's name and its contents,
in which `(number,)` stands for an object. An object keeps its number from one save to the next, and a page has the
records of a range of numbers. So the old part of a replay buffer makes the same pages again, and is stored once.

| tag | detail |
|---|---|
| first | The path at which a new start has the object, and an array's new spec and content. The rows are patches |
| object | Its class, and for a deque or an array of objects its `maxlen` or its shape |
| array | Its class, spec and content: bytes, the digests of blocks, a place in another array, or None for a weight |
| named, member | The name of a class or a function; the class of an enum's member, and its name |
| made | None. The one row says how to make it |
| lost | None. It cannot be saved |
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache, cached_property
from itertools import compress, count
from operator import is_, is_not
from typing import Any, NamedTuple

import numpy as np

from dtrain.state import views
from dtrain.state.arrays import Array
from dtrain.state.blocks import Block
from dtrain.state.codec import names, records
from dtrain.state.copies import ArrayCopy
from dtrain.state.facets import Attributes, Contents, Recipe, flatten_pairs, pairs
from dtrain.state.garbage_collection import gc_paused
from dtrain.state.kinds import PRIMITIVE_TYPES, Kind, describe_kind, kind_of
from dtrain.state.snapshot import ABSENT, Changes, Edit, Snapshot
from dtrain.state.walker import Group, is_bound

NUMBERS_PER_PAGE = 4096
BYTES_PER_NUMBER = 512  # an array that stands in its record takes up more numbers, so that a page stays small
ITEMS_PER_PIECE = 8192  # items of a long row that are stored together
BYTES_PER_ITEM = 8  # an estimate, for the sizes that are reported
MAX_INLINE_BYTES = 1 << 18  # of an array that stands in its record
LOST = ("lost", None, ())

Record = tuple[str, Any, Any]


class Encoded(NamedTuple):
    """The result of encoding one version."""

    pages: list[str]  # the digests of their blocks
    blocks: dict[str, Block]  # all that is referred to, by digest
    sizes: dict[str, int]  # roughly the bytes that each place takes
    unsavable: dict[str, str]  # what kind of thing each such place holds


class Encoder:
    """Encodes the changes to one snapshot, and keeps each object's number from one call to the next."""

    def __init__(self, snapshot: Snapshot, secrets: Mapping[str, str]) -> None:
        self._snapshot = snapshot
        self._secrets = secrets
        self._numbers: dict[int, int] = {}  # by id
        self._numbered: list[Any] = []  # kept alive, so that their ids are not reused
        self._next_number = 0
        # Equal names and specs are interned, so that a page's pickle holds each once, and is the same each time.
        self._name_of: Callable[[type], names.Name | None] = cache(names.name_of)
        self._intern_tuple = cache(tuple)
        self._latest: Encoded | None = None  # so that its blocks need not be copied again

    @gc_paused()
    def encode(self, changes: Changes) -> Encoded:
        """Encode the changes as pages, which are stored as blocks in the snapshot's store."""
        self._previous_numbers = self._numbers
        earlier_objects = self._numbered  # kept alive until the end, so that their ids are not reused
        self._numbers = {}
        self._numbered = []
        self._records: dict[int, Record] = {}
        self._result = Encoded([], {}, Counter(dict.fromkeys(changes.places, 0)), {})
        self._place = ""  # the place that is being encoded, for `sizes` and `unsavable`
        self._add_new(changes)
        self._add_changed(changes)
        pages = defaultdict(list)
        for number in sorted(self._records):
            pages[number // NUMBERS_PER_PAGE].append((number, *self._records[number]))
        self._result.pages.extend(map(self._store, pages.values()))
        self._latest = self._result
        del earlier_objects, self._records
        return self._result

    def _assign_number(self, value: Any, size: int = 0) -> int:
        """Give an object the number that it had in the previous call, or else the next free one."""
        number = self._previous_numbers.get(id(value))
        if number is None:
            number = self._next_number
            self._next_number += 1 + size // BYTES_PER_NUMBER
        self._numbers[id(value)] = number
        self._numbered.append(value)
        return number

    def _store(self, value: Any) -> str:
        """Pickle a value into a block of the result, and return the block's digest."""
        block = self._snapshot.store.add(records.dumps(value, self._secrets))
        self._result.blocks[block.digest] = block
        return block.digest

    def _mark_unsavable(self, what: str) -> Record:
        self._result.unsavable.setdefault(self._place, what)
        return LOST

    # Contents.

    def _encode_contents(self, contents: Contents) -> Contents:
        """Replace each object in the contents by `(its number,)`."""
        self._result.sizes[self._place] += BYTES_PER_ITEM * len(contents)
        if all(cls in PRIMITIVE_TYPES or issubclass(cls, np.number | np.bool_) for cls in set(map(type, contents))):
            return contents
        numbers = self._numbers
        encoded = []
        for item in contents:
            if type(item) in PRIMITIVE_TYPES:
                encoded.append(item)
            elif id(item) in numbers:
                encoded.append((numbers[id(item)],))
            else:
                encoded.append(self._reference(item))
        return encoded

    def _reference(self, item: Any) -> Any:
        """Return a reference to an object of the snapshot, and add its record. A value stands for itself."""
        if kind_of(type(item)) is Kind.VALUE and (isinstance(item, np.generic) or records.can_round_trip(item)):
            return item
        number = self._assign_number(item)
        self._records[number] = self._initial_record(item)
        return (number,)

    def _initial_record(self, value: Any, copy: ArrayCopy | None = None, rows: Any = ()) -> Record:
        """Return the record of an object that a new start has too, with any changes in `copy` and `rows`."""
        if type(value) is tuple and not value:  # there is only one, so its path may lead anywhere
            return "object", (self._name_of(tuple), None), [("item", [])]
        if value not in self._snapshot.graph:
            return self._mark_unsavable(describe_kind(value))
        path = self._snapshot.graph.path(value)
        if not (copy or rows) and (by_name := self._named_record(value)):
            return by_name
        if any(step[0] == "member" for step in path[1:]):
            return self._mark_unsavable("an object in a set, where it cannot be found again")
        array = (tuple(copy.spec), self._content(copy)) if copy else None
        return "first", (path, array), rows

    def _split_long_row(self, contents: Contents) -> Any:
        """Store a long row as separate blocks, so that its unchanged pieces are stored only once."""
        if len(contents) <= ITEMS_PER_PIECE:
            return contents
        return {
            "pieces": [self._store(contents[i : i + ITEMS_PER_PIECE]) for i in range(0, len(contents), ITEMS_PER_PIECE)]
        }

    def _content(self, copy: ArrayCopy) -> Any:
        """Return an array's content for its record: bytes, the digests of its blocks, or None for a weight."""
        if copy.content is None:
            return None
        self._result.sizes[self._place] += copy.spec.nbytes
        if isinstance(copy.content, bytes):
            return copy.content
        self._result.blocks.update((block.digest, block) for block in copy.content if block.is_stored)
        return [block.digest for block in copy.content]

    # Objects of the snapshot that have changed.

    def _add_changed(self, changes: Changes) -> None:
        copies = {id(copy.array): copy for copy in changes.copies}
        edits = defaultdict(list)
        for edit in changes.edits:
            edits[id(edit.owner)].append(edit)
        owners = {id(edit.owner): edit.owner for edit in changes.edits}
        owners |= {key: copy.array for key, copy in copies.items()}
        for key, owner in owners.items():
            self._place = self._snapshot.place_name(owner)
            rows = [(edit.facet.name, self._patch(edit)) for edit in edits[key]]
            number = self._numbers[key] if key in self._numbers else self._assign_number(owner)
            self._records[number] = self._initial_record(owner, copies.get(key), rows)

    def _patch(self, edit: Edit) -> tuple[str, Any, Any]:
        """Encode an edit as `(mode, where, contents)`, where the mode is "keys", "positions" or "whole".

        If possible it has only what differs, since the rest may be different at the next start.
        """
        owner, facet, now = edit
        before = next(row for row_facet, row in self._snapshot.graph.rows_of(owner) if row_facet is facet)
        changed = self._snapshot.changed_attributes(now, before) if self._snapshot.has_named_keys(edit) else {}
        if changed:
            self._place = self._snapshot.place_name(owner, next(iter(changed)))
        if isinstance(facet, Attributes):
            kept = list[Any]()
            for key, value in changed.items():
                if value is not ABSENT:
                    self._place = self._snapshot.place_name(owner, key)
                    kept += [key, *self._encode_contents([value])]
            return "keys", [key for key, value in changed.items() if value is ABSENT], kept
        if facet.keyed and len(now) >= len(before) and all(map(is_, now[::2], before[::2])):
            changed_pairs = compress(pairs(now), map(is_not, now[1::2], before[1::2]))
            return (
                "keys",
                [],
                self._split_long_row(self._encode_contents(flatten_pairs(changed_pairs) + now[len(before) :])),
            )
        if facet.name == "item":
            positions = list(compress(count(), map(is_not, now, before)))
            contents = [*(now[i] for i in positions), *now[len(before) :]]
            where = min(len(now), len(before)), self._split_long_row(positions)
            return "positions", where, self._split_long_row(self._encode_contents(contents))
        return "whole", None, self._split_long_row(self._encode_contents(now))

    # Objects that are new.

    def _add_new(self, changes: Changes) -> None:
        copies = {id(copy.array): copy for copy in changes.new_copies}
        groups = [group for group in changes.new_objects.groups if group.origin != group.root]
        for group in groups:
            for value in group.objects:
                self._assign_number(value, min(value.nbytes, MAX_INLINE_BYTES) if group.has_bytes else 0)
        views_by_id = self._find_views([copy.array for copy in changes.new_copies if copy.content is not None])
        opaque = {id(value): what for value, what in changes.new_objects.opaque}
        for group in groups:
            self._place = group.root
            if id(group.objects[0]) in opaque:
                group_records = [self._mark_unsavable(opaque[id(value)]) for value in group.objects]
            else:
                group_records = self._group_records(group, copies, views_by_id)
            self._records.update(zip((self._numbers[id(value)] for value in group.objects), group_records, strict=True))

    def _group_records(
        self, group: Group, copies: Mapping[int, ArrayCopy], views_by_id: Mapping[int, views.View]
    ) -> list[Record]:
        """Return a record for each of a group's new objects."""
        kind = kind_of(group.cls)
        objects = group.objects
        if kind in (Kind.NAMED, Kind.FUNCTION) or (kind is Kind.METHOD and not is_bound(objects[0])):
            return [
                self._named_record(value) or self._mark_unsavable(f"{describe_kind(value)}, made in mid-run")
                for value in objects
            ]
        if not (group.tables or group.has_bytes) or kind in (Kind.CELL, Kind.READ_ONLY_MAPPING):
            return [self._mark_unsavable(describe_kind(value)) for value in objects]
        rows = self._rows(group)
        if not group.has_bytes and group.tables[0].facet.name in ("part", "sparse", "bound", "referent"):
            return [
                ("made", None, object_rows)
                if self._has_safe_constructor(group, index)
                else self._mark_unsavable(describe_kind(objects[index]))
                for index, object_rows in enumerate(rows)
            ]
        cls = self._name_of(group.cls)
        if not cls:
            return [
                self._mark_unsavable(f"{describe_kind(value)}, whose class has no name to be found by")
                for value in objects
            ]
        if group.has_bytes:
            details = (self._array_detail(copies[id(array)], views_by_id.get(id(array))) for array in objects)
            return [("array", (cls, *detail), object_rows) for detail, object_rows in zip(details, rows, strict=True)]
        if group.cls is Recipe and not all(names.is_safe_constructor(recipe.constructor) for recipe in objects):
            return [self._mark_unsavable("a part of pandas that cannot be made again") for _ in objects]
        if issubclass(group.cls, deque | np.ndarray):
            sizes = (value.maxlen if isinstance(value, deque) else value.shape for value in objects)
            return [("object", (cls, size), object_rows) for size, object_rows in zip(sizes, rows, strict=True)]
        detail = cls, None
        return [("object", detail, object_rows) for object_rows in rows]

    def _rows(self, group: Group) -> list[list[Any]]:
        """Return the encoded rows of each object in a group, with one row for each facet."""
        rows: list[list[Any]] = [[] for _ in group.objects]
        for table in group.tables:
            items = self._encode_contents(table.items)
            name = table.facet.name
            start = 0
            for object_rows, size in zip(rows, table.sizes, strict=True):
                object_rows.append((name, self._split_long_row(items[start : start + size])))
                start += size
        return rows

    def _has_safe_constructor(self, group: Group, index: int) -> bool:
        table = group.tables[0]
        return table.facet.name != "part" or names.is_safe_constructor(table.row(index)[0])

    def _named_record(self, value: Any) -> Record | None:
        """Return the record of a class, a function or an enum's member that can be found by name, or else None."""
        if isinstance(value, Enum):
            cls = names.name_of(type(value))
            return ("member", (cls, value.name), ()) if cls and value.name in type(value).__members__ else None
        if kind_of(type(value)) in (Kind.NAMED, Kind.FUNCTION, Kind.METHOD) and (name := names.name_of(value)):
            return "named", name, ()
        return None

    def _array_detail(self, copy: ArrayCopy, view: views.View | None) -> tuple[Any, Any]:
        spec = self._intern_tuple(copy.spec)
        if view is None:
            return spec, self._content(copy)
        return spec, {"base": self._encode_contents([view.base])[0], "offset": view.offset, "strides": view.strides}

    def _find_views(self, new_arrays: list[Array]) -> dict[int, views.View]:
        """Return, by id, the new arrays that lie within another array, whether that is the snapshot's or new."""
        candidates = views.may_be_views(new_arrays)
        if not candidates:
            return {}
        new_bases = views.BaseIndex(new_arrays)
        found = {id(array): self._initial_bases.view_of(array) for array in candidates}
        if new_bases.has_overlaps:
            found |= {id(array): new_bases.view_of(array) for array in new_arrays if not found.get(id(array))}
        return {key: view for key, view in found.items() if view}

    @cached_property
    def _initial_bases(self) -> views.BaseIndex:
        groups = (group for group in self._snapshot.graph.groups if group.has_bytes and not group.is_under_computed)
        return views.BaseIndex(array for group in groups for array in group.objects)
