"""Reading the pages that `encoding` wrote: making the new objects again, and the edits to a start's own."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtrain.state import arrays, facets, views
from dtrain.state.arrays import Form
from dtrain.state.blocks import Block
from dtrain.state.codec import names, parametrized, records
from dtrain.state.collector import collector_paused
from dtrain.state.copies import Copy, NotKept
from dtrain.state.facets import Attributes, Contents, Facet, Recipe, flattened, pairs
from dtrain.state.kinds import compiled_base
from dtrain.state.snapshot import Edit, Snapshot, Version
from dtrain.state.walker import spelled

_CANNOT_BE_MADE = LookupError, TypeError, ValueError, RuntimeError, AttributeError, NotKept


class Decoder:
    """Owns the objects of one saved version. `blocks` are those that were stored, by digest.

    Whatever holds a thing that cannot be made is not made either, and the attribute or entry that was to have it stays
    as it is. `missed` has the names of those places, unless the thing was known to be lost when it was saved.
    """

    def __init__(
        self, snapshot: Snapshot, blocks: Mapping[str, Block], secrets: Mapping[str, str], device: torch.device
    ) -> None:
        self._snapshot, self._blocks, self._secrets, self._device = snapshot, blocks, secrets, device
        self._records: dict[int, tuple[str, Any, Any]] = {}
        self._objects: dict[int, Any] = {}
        self._failed: set[int] = set()
        self._look_up = cache(self._find)
        self.missed: list[str] = []

    @collector_paused()
    def decode(self, pages: list[str], left_out: Mapping[int, Collection[str]]) -> Version:
        """`left_out` are attributes that keep their first value, by their owner's id."""
        for page in pages:
            for number, tag, detail, rows in self._loaded(page):
                self._records[number] = tag, detail, [(name, self._joined(row)) for name, row in rows]
        lost = self._with_holders({number for number, record in self._records.items() if record[0] == "lost"})
        self._failed = set(lost)
        self._make_all()
        self._failed = self._with_holders(self._failed)
        self._unexpected = self._failed - lost
        version = Version()
        for number, (tag, detail, rows) in self._records.items():
            if tag == "first" and (rows or detail[1]):
                self._add_changed(version, number, left_out)
        return version

    def _loaded(self, name: str) -> Any:
        return records.loads(self._blocks[name].read(), self._secrets)

    def _joined(self, row: Any) -> Any:
        if isinstance(row, dict):
            return [item for piece in row["pieces"] for item in self._loaded(piece)]
        if isinstance(row, tuple):  # a patch
            how, where, contents = row
            return how, (where[0], self._joined(where[1])) if how == "positions" else where, self._joined(contents)
        return row

    def _held(self, number: int) -> list[int]:
        """The numbers of the objects that a new one holds."""
        tag, detail, rows = self._records[number]
        if tag == "first":
            return []
        base = [detail[2]["base"]] if tag == "array" and isinstance(detail[2], dict) else []
        return [item[0] for _, row in [("", base), *rows] for item in row if type(item) is tuple]

    def _with_holders(self, numbers: set[int]) -> set[int]:
        holders = defaultdict(list)
        for number in self._records if numbers else ():
            for held in self._held(number):
                holders[held].append(number)
        found, waiting = set(numbers), list(numbers)
        while waiting:
            new = set(holders[waiting.pop()]) - found
            found |= new
            waiting += new
        return found

    # Making objects.

    def _make_all(self) -> None:
        """Empty ones first, so that they can refer to each other. Then each is finished after what it holds."""
        for number in self._records.keys() - self._failed:
            self._try(self._begin, number)
        waiting = [number for number in self._children_first() if number not in self._failed]
        while waiting:
            blocked = []
            for number in waiting:
                if all(held in self._objects for held in self._held(number)):
                    self._try(self._finish, number)
                else:
                    blocked.append(number)
            if len(blocked) == len(waiting):
                self._failed.update(blocked)
                return
            waiting = blocked

    def _try(self, make: Callable[[int], None], number: int) -> None:
        try:
            make(number)
        except _CANNOT_BE_MADE:  # the program has changed, and the place is named
            self._failed.add(number)

    def _children_first(self) -> Iterator[int]:
        seen = set()
        for root in self._records:
            stack = [(root, False)]
            while stack:
                number, is_done = stack.pop()
                if is_done:
                    yield number
                elif number not in seen:
                    seen.add(number)
                    stack.append((number, True))
                    stack += [(held, False) for held in self._held(number) if held not in seen]

    def _find(self, name: names.Name) -> Any:
        """Of local classes with one name, it is the one that this start uses."""
        if names.PARAMETRIZED in name[1]:
            base, _, tensors = name[1].partition(names.PARAMETRIZED)
            return parametrized.made(self._class((name[0], base)), tensors.split(","))
        if "<locals>" in name[1]:
            for group in self._snapshot.graph.groups:
                if (group.cls.__module__, group.cls.__qualname__) == name:
                    return group.cls
        return names.look_up(name)

    def _begin(self, number: int) -> None:
        tag, detail, _ = self._records[number]
        if tag == "first":
            self._objects[number] = self._snapshot.graph.follow(detail[0])
        elif tag == "named":
            self._objects[number] = self._look_up(detail)
        elif tag == "member":
            self._objects[number] = self._look_up(detail[0])[detail[1]]
        elif tag == "array" and not isinstance(detail[2], dict):
            form = Form(*detail[1])
            array = self._as_class(arrays.empty(form, self._device), detail[0], form)
            Copy(array, form, self._content(detail[2])).write_back()
            self._objects[number] = array
        elif tag == "object" and (base := compiled_base(cls := self._class(detail[0]))) not in (tuple, frozenset):
            self._objects[number] = np.empty(detail[1], object).view(cls) if base is np.ndarray else base.__new__(cls)
            if base is deque:
                deque.__init__(self._objects[number], (), detail[1])

    def _class(self, name: names.Name) -> Any:
        if not (isinstance(cls := self._look_up(name), type) and names.may_be_made(cls)):
            raise TypeError(name)
        return cls

    def _as_class(self, array: arrays.Array, name: names.Name, form: Form) -> arrays.Array:
        cls = self._class(name)
        if isinstance(array, np.ndarray):
            return array if cls is np.ndarray else array.view(cls)
        if cls is nn.Parameter:
            return nn.Parameter(array, form.requires_grad)
        return (array if cls is Tensor else array.as_subclass(cls)).requires_grad_(form.requires_grad)

    def _content(self, content: Any) -> bytes | list[Block] | None:
        if not isinstance(content, list):
            return content
        return [self._blocks.get(name) or Block(name, 0) for name in content]

    def _finish(self, number: int) -> None:
        tag, detail, rows = self._records[number]
        if tag == "first":
            return
        contents = {name: self._decoded(row) for name, row in rows}
        if tag == "made":
            self._objects[number] = _made(*contents.popitem())
        elif tag == "array" and number not in self._objects:
            form, place = Form(*detail[1]), detail[2]
            view = views.View(self._objects[place["base"][0]], place["offset"], place["strides"])
            self._objects[number] = self._as_class(views.made(view, form), detail[0], form)
        elif number not in self._objects:
            base = compiled_base(cls := self._class(detail[0]))
            self._objects[number] = base.__new__(cls, contents.pop("item" if base is tuple else "member"))
            if cls is Recipe:
                _require_callable(self._objects[number].maker)
        owner = self._objects[number]
        for name in sorted(contents, key=lambda name: name != "attribute"):
            _facet(type(owner), name).write(owner, contents[name])

    def _decoded(self, row: Contents) -> Contents:
        return [self._objects[item[0]] if type(item) is tuple else item for item in row]

    # Changes to the objects of the snapshot.

    def _add_changed(self, version: Version, number: int, left_out: Mapping[int, Collection[str]]) -> None:
        _, (path, array), rows = self._records[number]
        owner, graph = self._objects.get(number), self._snapshot.graph
        if number in self._failed or owner not in graph:
            self.missed.append(spelled(path))
            return
        if array:
            form = Form(*array[0])
            if isinstance(owner, np.ndarray if form.device == "numpy" else Tensor):
                version.copies.append(Copy(owner, form, self._content(array[1])))
            else:
                self.missed.append(spelled(path))
        firsts = {facet.name: (facet, row) for facet, row in graph.rows_of(owner)}
        for name, patch in rows:
            facet, first = firsts.get(name, (None, []))
            contents = self._patched(patch, first, spelled(path), left_out.get(id(owner), ())) if facet else None
            if facet and facet.name == "part" and contents and contents[0] is not first[0]:
                contents = contents if names.is_maker(contents[0]) else None
            if facet and contents is not None:
                version.edits.append(Edit(owner, facet, contents))
            elif not facet or self._is_unexpected(patch[2]) or not self._is_failed(patch[2]):
                self.missed.append(spelled(path))

    def _is_failed(self, row: Contents) -> bool:
        return bool(self._failed) and any(type(item) is tuple and item[0] in self._failed for item in row)

    def _is_unexpected(self, row: Contents) -> bool:
        return any(type(item) is tuple and item[0] in self._unexpected for item in row)

    def _patched(self, patch: Any, first: Contents, name: str, left_out: Collection[str]) -> Contents | None:
        how, where, row = patch
        if how == "keys":
            entries = {key: value for key, value in pairs(first) if key not in where or key in left_out}
            for pair in map(list, pairs(row)):
                if not self._is_failed(pair):
                    key, value = self._decoded(pair)
                    if key not in left_out:
                        entries[key] = value
                elif self._is_unexpected(pair):
                    self.missed.append(f"{name}.{pair[0]}")
            return flattened(entries.items())
        if self._is_failed(row):
            return None
        contents = self._decoded(row)
        if how == "whole":
            return contents
        shared, positions = where
        if len(first) < shared:
            return None
        patched = first[:shared] + contents[len(positions) :]
        for position, item in zip(positions, contents, strict=False):
            patched[position] = item
        return patched


def _made(how: str, contents: Contents) -> Any:
    if how == "sparse":
        return facets.Sparse().make(contents)
    if how == "referent":
        return weakref.ref(set() if contents[0] is None else contents[0])  # the first is dead at once
    if how == "bound":
        owner, function = contents
        return getattr(owner, function) if isinstance(function, str) else MethodType(function, owner)
    _require_callable(contents[0])
    return facets.Reduced().make(contents)


def _require_callable(maker: Any) -> None:
    if not names.is_maker(maker):
        raise TypeError(maker)


def _facet(cls: type, name: str) -> Facet:
    if name == "attribute":
        return Attributes(cls, {})
    if name in ("grad", "hooks"):
        return facets.Gradient() if name == "grad" else facets.GradientHooks()
    return facets.Elements() if issubclass(cls, np.ndarray) else facets.CONTAINERS[compiled_base(cls)]
