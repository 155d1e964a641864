"""Writing down changes as pages of records, which hold no code.

Each object that takes part has a number, and a record `(tag, detail, rows)`. A row is a facet's name and its contents,
in which `(number,)` stands for an object. An object keeps its number from one save to the next, and a page has the
records of a range of numbers. So the old part of a replay buffer makes the same pages again, and is stored once.

| tag | detail |
|---|---|
| first | The path at which a new start has the object, and an array's new form and content. The rows are patches |
| object | Its class, and for a deque or an array of objects its `maxlen` or its shape |
| array | Its class, form and content: bytes, the digests of blocks, a place in another array, or None for a weight |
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
from dtrain.state.collector import collector_paused
from dtrain.state.copies import Copy
from dtrain.state.facets import Attributes, Contents, Recipe, flattened, pairs
from dtrain.state.kinds import PLAIN_VALUES, Kind, described, kind_of
from dtrain.state.snapshot import ABSENT, Changes, Edit, Snapshot
from dtrain.state.walker import Group, is_bound

PAGE = 4096  # numbers
BYTES_A_NUMBER = 512  # an array that stands in its record takes up more numbers, so that a page stays small
PIECE = 8192  # items of a long row that are stored together
LOST = "lost", None, ()

Record = tuple[str, Any, Any]


class Encoded(NamedTuple):
    pages: list[str]  # the digests of their blocks
    blocks: dict[str, Block]  # all that is referred to, by digest
    sizes: dict[str, int]  # roughly the bytes that each place takes
    unsavable: dict[str, str]  # what kind of thing each such place holds


class Encoder:
    """Owns the numbers of the objects that were last written down."""

    def __init__(self, snapshot: Snapshot, secrets: Mapping[str, str]) -> None:
        self._snapshot, self._secrets = snapshot, secrets
        self._numbers: dict[int, int] = {}  # by id
        self._numbered: list[Any] = []  # so that those ids stay theirs
        self._next = 0
        # Equal things are one object, which a page then holds once, and in the same way each time.
        self._name_of: Callable[[type], names.Name | None] = cache(names.name_of)
        self._plain = cache(tuple)
        self._latest: Encoded | None = None  # so that its blocks need not be copied again

    @collector_paused()
    def encode(self, changes: Changes) -> Encoded:
        self._earlier, self._numbers, earlier_objects, self._numbered = self._numbers, {}, self._numbered, []
        self._records: dict[int, Record] = {}
        self._result = Encoded([], {}, Counter(dict.fromkeys(changes.places, 0)), {})
        self._place, self._made = "", changes.made
        self._add_made(changes)
        self._add_changed(changes)
        pages = defaultdict(list)
        for number in sorted(self._records):
            pages[number // PAGE].append((number, *self._records[number]))
        self._result.pages.extend(map(self._stored, pages.values()))
        self._latest = self._result
        del earlier_objects, self._records, self._made
        return self._result

    def _number(self, value: Any, size: int = 0) -> int:
        number = self._earlier.get(id(value))
        if number is None:
            number, self._next = self._next, self._next + 1 + size // BYTES_A_NUMBER
        self._numbers[id(value)] = number
        self._numbered.append(value)
        return number

    def _stored(self, plain: Any) -> str:
        block = self._snapshot.store.keep(records.dumps(plain, self._secrets))
        self._result.blocks[block.digest] = block
        return block.digest

    def _lose(self, what: str) -> Record:
        self._result.unsavable.setdefault(self._place, what)
        return LOST

    # Contents.

    def _encoded(self, contents: Contents) -> Contents:
        self._result.sizes[self._place] += 8 * len(contents)
        if all(cls in PLAIN_VALUES or issubclass(cls, np.number | np.bool_) for cls in set(map(type, contents))):
            return contents
        numbers = self._numbers
        return [
            item
            if type(item) in PLAIN_VALUES
            else (numbers[id(item)],)
            if id(item) in numbers
            else self._reference(item)
            for item in contents
        ]

    def _reference(self, item: Any) -> Any:
        """To an object of the snapshot's. A value stands for itself."""
        if kind_of(type(item)) is Kind.VALUE and (isinstance(item, np.generic) or records.survives(item)):
            return item
        self._records[number := self._number(item)] = self._first(item)
        return (number,)

    def _first(self, value: Any, copy: Copy | None = None, rows: Any = ()) -> Record:
        if type(value) is tuple and not value:  # there is only one, so its path may lead anywhere
            return "object", (self._name_of(tuple), None), [("item", [])]
        if value not in self._snapshot.graph:
            return self._lose(described(value))
        path = self._snapshot.graph.path(value)
        if not (copy or rows) and (by_name := self._by_name(value)):
            return by_name
        if any(step[0] == "member" for step in path[1:]):
            return self._lose("an object in a set, where it cannot be found again")
        return "first", (path, copy and (tuple(copy.form), self._content(copy))), rows

    def _in_pieces(self, contents: Contents) -> Any:
        if len(contents) <= PIECE:
            return contents
        return {"pieces": [self._stored(contents[i : i + PIECE]) for i in range(0, len(contents), PIECE)]}

    def _content(self, copy: Copy) -> Any:
        if copy.content is None:
            return None
        self._result.sizes[self._place] += copy.form.nbytes
        if isinstance(copy.content, bytes):
            return copy.content
        self._result.blocks.update((block.digest, block) for block in copy.content if block.is_kept)
        return [block.digest for block in copy.content]

    # Objects of the snapshot that have changed.

    def _add_changed(self, changes: Changes) -> None:
        edits, copies = defaultdict(list), {id(copy.array): copy for copy in changes.copies}
        for edit in changes.edits:
            edits[id(edit.owner)].append(edit)
        owners = {id(edit.owner): edit.owner for edit in changes.edits} | {k: c.array for k, c in copies.items()}
        for key, owner in owners.items():
            self._place = self._snapshot.place_of(owner)
            rows = [(edit.facet.name, self._patch(edit)) for edit in edits[key]]
            number = self._numbers[key] if key in self._numbers else self._number(owner)
            self._records[number] = self._first(owner, copies.get(key), rows)

    def _patch(self, edit: Edit) -> tuple[str, Any, Any]:
        """Only what differs, where that can be said, since the rest may be otherwise at the next start."""
        owner, facet, now = edit
        then = next(row for own, row in self._snapshot.graph.rows_of(owner) if own is facet)
        altered = self._snapshot.altered_attributes(now, then) if self._snapshot.goes_by_name(edit) else {}
        if altered:
            self._place = self._snapshot.place_of(owner, next(iter(altered)))
        if isinstance(facet, Attributes):
            kept = list[Any]()
            for key, value in altered.items():
                if value is not ABSENT:
                    self._place = self._snapshot.place_of(owner, key)
                    kept += [key, *self._encoded([value])]
            return "keys", [key for key, value in altered.items() if value is ABSENT], kept
        if facet.keyed and len(now) >= len(then) and all(map(is_, now[::2], then[::2])):
            altered_pairs = compress(pairs(now), map(is_not, now[1::2], then[1::2]))
            return "keys", [], self._in_pieces(self._encoded(flattened(altered_pairs) + now[len(then) :]))
        if facet.name == "item":
            positions = list(compress(count(), map(is_not, now, then)))
            contents = [*(now[i] for i in positions), *now[len(then) :]]
            where = min(len(now), len(then)), self._in_pieces(positions)
            return "positions", where, self._in_pieces(self._encoded(contents))
        return "whole", None, self._in_pieces(self._encoded(now))

    # Objects that are new.

    def _add_made(self, changes: Changes) -> None:
        copies = {id(copy.array): copy for copy in changes.made_copies}
        groups = [group for group in changes.made.groups if group.origin != group.root]
        for group in groups:
            for value in group.objects:
                self._number(value, min(value.nbytes, 1 << 18) if group.has_memory else 0)
        shared = self._views([copy.array for copy in changes.made_copies if copy.content is not None])
        opaque = {id(value): what for value, what in changes.made.opaque}
        for group in groups:
            self._place = group.root
            if id(group.objects[0]) in opaque:
                made = [self._lose(opaque[id(value)]) for value in group.objects]
            else:
                made = self._of_group(group, copies, shared)
            self._records.update(zip((self._numbers[id(value)] for value in group.objects), made, strict=True))

    def _of_group(self, group: Group, copies: Mapping[int, Copy], shared: Mapping[int, views.View]) -> list[Record]:
        kind, objects = kind_of(group.cls), group.objects
        if kind in (Kind.NAMED, Kind.FUNCTION) or (kind is Kind.METHOD and not is_bound(objects[0])):
            return [self._by_name(value) or self._lose(f"{described(value)}, made in mid-run") for value in objects]
        if not (group.tables or group.has_memory) or kind in (Kind.CELL, Kind.READ_ONLY_MAPPING):
            return [self._lose(described(value)) for value in objects]
        rows = self._rows(group)
        if not group.has_memory and group.tables[0].facet.name in ("part", "sparse", "bound", "referent"):
            return [
                ("made", None, own) if self._can_be_made(group, index) else self._lose(described(objects[index]))
                for index, own in enumerate(rows)
            ]
        if not (cls := self._name_of(group.cls)):
            return [self._lose(f"{described(value)}, whose class has no name to be found by") for value in objects]
        if group.has_memory:
            details = (self._array(copies[id(array)], shared.get(id(array))) for array in objects)
            return [("array", (cls, *detail), own) for detail, own in zip(details, rows, strict=True)]
        if group.cls is Recipe and not all(names.is_maker(recipe.maker) for recipe in objects):
            return [self._lose("a part of pandas that cannot be made again") for _ in objects]
        if issubclass(group.cls, deque | np.ndarray):
            sizes = (value.maxlen if isinstance(value, deque) else value.shape for value in objects)
            return [("object", (cls, size), own) for size, own in zip(sizes, rows, strict=True)]
        detail = cls, None
        return [("object", detail, own) for own in rows]

    def _rows(self, group: Group) -> list[list[Any]]:
        rows: list[list[Any]] = [[] for _ in group.objects]
        for table in group.tables:
            items, name, start = self._encoded(table.items), table.facet.name, 0
            for own, size in zip(rows, table.sizes, strict=True):
                own.append((name, self._in_pieces(items[start : (start := start + size)])))
        return rows

    def _can_be_made(self, group: Group, index: int) -> bool:
        table = group.tables[0]
        return table.facet.name != "part" or names.is_maker(table.row(index)[0])

    def _by_name(self, value: Any) -> Record | None:
        if isinstance(value, Enum):
            cls = names.name_of(type(value))
            return ("member", (cls, value.name), ()) if cls and value.name in type(value).__members__ else None
        if kind_of(type(value)) in (Kind.NAMED, Kind.FUNCTION, Kind.METHOD) and (name := names.name_of(value)):
            return "named", name, ()
        return None

    def _array(self, copy: Copy, view: views.View | None) -> tuple[Any, Any]:
        form = self._plain(copy.form)
        if view is None:
            return form, self._content(copy)
        return form, {"base": self._encoded([view.base])[0], "offset": view.offset, "strides": view.strides}

    def _views(self, made: list[Array]) -> dict[int, views.View]:
        """Of the new arrays, those that lie within another."""
        if not (candidates := views.may_be_views(made)):
            return {}
        own = views.Bases(made)
        found = {id(array): self._first_bases.view_of(array) for array in candidates}
        if own.has_overlaps:
            found |= {id(array): own.view_of(array) for array in made if not found.get(id(array))}
        return {key: view for key, view in found.items() if view}

    @cached_property
    def _first_bases(self) -> views.Bases:
        groups = (group for group in self._snapshot.graph.groups if group.has_memory and not group.is_in_computed)
        return views.Bases(array for group in groups for array in group.objects)
