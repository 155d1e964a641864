"""Decodes the pages that `encoding` wrote: creates the new objects again, and the edits to the snapshot's objects."""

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
from dtrain.state.arrays import ArraySpec
from dtrain.state.blocks import Block
from dtrain.state.codec import names, parametrized, records
from dtrain.state.copies import ArrayCopy, ContentNotStored
from dtrain.state.facets import Attributes, Contents, Facet, Recipe, flatten_pairs, pairs
from dtrain.state.garbage_collection import gc_paused
from dtrain.state.kinds import compiled_base
from dtrain.state.snapshot import Edit, Snapshot, Version
from dtrain.state.walker import format_path

_CREATION_ERRORS = LookupError, TypeError, ValueError, RuntimeError, AttributeError, ContentNotStored


class Decoder:
    """Decodes one saved version for a snapshot. `blocks` are those that were stored, by digest.

    If an object cannot be created, neither is whatever holds it, and the attribute or entry that was to have it stays
    as it is. `missed` has the names of those places, unless the object was known to be unsavable when it was saved.
    """

    def __init__(
        self, snapshot: Snapshot, blocks: Mapping[str, Block], secrets: Mapping[str, str], device: torch.device
    ) -> None:
        self._snapshot = snapshot
        self._blocks = blocks
        self._secrets = secrets
        self._device = device
        self._records: dict[int, tuple[str, Any, Any]] = {}
        self._objects: dict[int, Any] = {}
        self._failed: set[int] = set()
        self._look_up = cache(self._resolve)
        self.missed: list[str] = []

    @gc_paused()
    def decode(self, pages: list[str], excluded: Mapping[int, Collection[str]]) -> Version:
        """Return the version in these pages. `excluded` has attributes that keep their initial value, by owner's id."""
        for page in pages:
            for number, tag, detail, rows in self._load_block(page):
                self._records[number] = tag, detail, [(name, self._join_pieces(row)) for name, row in rows]
        lost = self._with_holders({number for number, record in self._records.items() if record[0] == "lost"})
        self._failed = set(lost)
        self._create_all()
        self._failed = self._with_holders(self._failed)
        self._unexpected = self._failed - lost
        version = Version()
        for number, (tag, detail, rows) in self._records.items():
            if tag == "first" and (rows or detail[1]):
                self._add_changed(version, number, excluded)
        return version

    def _load_block(self, name: str) -> Any:
        return records.loads(self._blocks[name].read(), self._secrets)

    def _join_pieces(self, row: Any) -> Any:
        """Return a row or a patch in which the pieces that were stored separately are joined again."""
        if isinstance(row, dict):
            return [item for piece in row["pieces"] for item in self._load_block(piece)]
        if isinstance(row, tuple):  # a patch
            mode, where, contents = row
            if mode == "positions":
                where = where[0], self._join_pieces(where[1])
            return mode, where, self._join_pieces(contents)
        return row

    def _children(self, number: int) -> list[int]:
        """Return the numbers of the objects that a new object holds. A view holds its base."""
        tag, detail, rows = self._records[number]
        if tag == "first":
            return []
        base = [detail[2]["base"]] if tag == "array" and isinstance(detail[2], dict) else []
        return [item[0] for _, row in [("", base), *rows] for item in row if type(item) is tuple]

    def _with_holders(self, numbers: set[int]) -> set[int]:
        """Return these numbers, and those of all objects that hold them, directly or not."""
        if not numbers:
            return set()
        holders = defaultdict(list)
        for number in self._records:
            for child in self._children(number):
                holders[child].append(number)
        found = set(numbers)
        pending = list(numbers)
        while pending:
            new = set(holders[pending.pop()]) - found
            found |= new
            pending += new
        return found

    # Creating objects.

    def _create_all(self) -> None:
        """Create the objects empty, so that they can refer to each other, and then fill each after its children."""
        for number in self._records.keys() - self._failed:
            self._attempt(self._create_empty, number)
        pending = [number for number in self._children_first() if number not in self._failed]
        while pending:
            blocked = []
            for number in pending:
                if all(child in self._objects for child in self._children(number)):
                    self._attempt(self._finish, number)
                else:
                    blocked.append(number)
            if len(blocked) == len(pending):
                self._failed.update(blocked)
                return
            pending = blocked

    def _attempt(self, make: Callable[[int], None], number: int) -> None:
        try:
            make(number)
        except _CREATION_ERRORS:  # the program has changed; `missed` will name the place
            self._failed.add(number)

    def _children_first(self) -> Iterator[int]:
        """Yield the records' numbers in post-order, without recursion."""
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
                    stack += [(child, False) for child in self._children(number) if child not in seen]

    def _resolve(self, name: names.Name) -> Any:
        """Return what a name stands for. Among local classes of one name, it is the one that the snapshot uses."""
        if names.PARAMETRIZED_SEPARATOR in name[1]:
            base, _, tensors = name[1].partition(names.PARAMETRIZED_SEPARATOR)
            return parametrized.make_class(self._safe_class((name[0], base)), tensors.split(","))
        if "<locals>" in name[1]:
            for group in self._snapshot.graph.groups:
                if (group.cls.__module__, group.cls.__qualname__) == name:
                    return group.cls
        return names.look_up(name)

    def _create_empty(self, number: int) -> None:
        """Find an object, or create it empty. Tuples, frozensets, views and constructed objects wait for `_finish`."""
        tag, detail, _ = self._records[number]
        if tag == "first":
            self._objects[number] = self._snapshot.graph.follow(detail[0])
        elif tag == "named":
            self._objects[number] = self._look_up(detail)
        elif tag == "member":
            self._objects[number] = self._look_up(detail[0])[detail[1]]
        elif tag == "array" and not isinstance(detail[2], dict):
            spec = ArraySpec(*detail[1])
            array = self._as_class(arrays.empty(spec, self._device), detail[0], spec)
            ArrayCopy(array, spec, self._content(detail[2])).write_back()
            self._objects[number] = array
        elif tag == "object":
            cls = self._safe_class(detail[0])
            base = compiled_base(cls)
            if base is np.ndarray:
                self._objects[number] = np.empty(detail[1], object).view(cls)
            elif base not in (tuple, frozenset):
                self._objects[number] = base.__new__(cls)
            if base is deque:
                deque.__init__(self._objects[number], (), detail[1])

    def _safe_class(self, name: names.Name) -> Any:
        """Return the class of this name. Raises TypeError unless loading may instantiate it."""
        cls = self._look_up(name)
        if not (isinstance(cls, type) and names.is_safe_to_instantiate(cls)):
            raise TypeError(name)
        return cls

    def _as_class(self, array: arrays.Array, name: names.Name, spec: ArraySpec) -> arrays.Array:
        cls = self._safe_class(name)
        if isinstance(array, np.ndarray):
            return array if cls is np.ndarray else array.view(cls)
        if cls is nn.Parameter:
            return nn.Parameter(array, spec.requires_grad)
        return (array if cls is Tensor else array.as_subclass(cls)).requires_grad_(spec.requires_grad)

    def _content(self, content: Any) -> bytes | list[Block] | None:
        if not isinstance(content, list):
            return content
        return [self._blocks.get(name) or Block(name, 0) for name in content]

    def _finish(self, number: int) -> None:
        """Fill an object with its contents, creating it first if `_create_empty` could not."""
        tag, detail, rows = self._records[number]
        if tag == "first":
            return
        contents = {name: self._decode_row(row) for name, row in rows}
        if tag == "made":
            self._objects[number] = _construct(*contents.popitem())
        elif tag == "array" and number not in self._objects:
            spec = ArraySpec(*detail[1])
            place = detail[2]
            view = views.View(self._objects[place["base"][0]], place["offset"], place["strides"])
            self._objects[number] = self._as_class(views.make_view(view, spec), detail[0], spec)
        elif number not in self._objects:
            cls = self._safe_class(detail[0])
            base = compiled_base(cls)
            self._objects[number] = base.__new__(cls, contents.pop("item" if base is tuple else "member"))
            if cls is Recipe:
                _require_safe_constructor(self._objects[number].constructor)
        owner = self._objects[number]
        for name in sorted(contents, key=lambda name: name != "attribute"):  # attributes first
            _facet_named(type(owner), name).write(owner, contents[name])

    def _decode_row(self, row: Contents) -> Contents:
        return [self._objects[item[0]] if type(item) is tuple else item for item in row]

    # Changes to the objects of the snapshot.

    def _add_changed(self, version: Version, number: int, excluded: Mapping[int, Collection[str]]) -> None:
        """Add the saved changes of one of the snapshot's objects to the version."""
        _, (path, array), rows = self._records[number]
        owner = self._objects.get(number)
        graph = self._snapshot.graph
        if number in self._failed or owner not in graph:
            self.missed.append(format_path(path))
            return
        if array:
            spec = ArraySpec(*array[0])
            if isinstance(owner, np.ndarray if spec.device == "numpy" else Tensor):
                version.copies.append(ArrayCopy(owner, spec, self._content(array[1])))
            else:
                self.missed.append(format_path(path))
        initial_rows = {facet.name: (facet, row) for facet, row in graph.rows_of(owner)}
        for name, patch in rows:
            if name not in initial_rows:
                self.missed.append(format_path(path))
                continue
            facet, initial = initial_rows[name]
            contents = self._apply_patch(patch, initial, format_path(path), excluded.get(id(owner), ()))
            if contents is not None and not _has_unsafe_new_constructor(facet, contents, initial):
                version.edits.append(Edit(owner, facet, contents))
            elif self._has_unexpected_failure(patch[2]) or not self._has_failed_item(patch[2]):
                self.missed.append(format_path(path))

    def _has_failed_item(self, row: Contents) -> bool:
        return bool(self._failed) and any(type(item) is tuple and item[0] in self._failed for item in row)

    def _has_unexpected_failure(self, row: Contents) -> bool:
        """Whether the row holds an object that could not be created, although it was saved."""
        return any(type(item) is tuple and item[0] in self._unexpected for item in row)

    def _apply_patch(self, patch: Any, initial: Contents, name: str, excluded: Collection[str]) -> Contents | None:
        """Return the initial contents with a patch applied, or None if it cannot be applied."""
        mode, where, row = patch
        if mode == "keys":
            entries = {key: value for key, value in pairs(initial) if key not in where or key in excluded}
            for pair in map(list, pairs(row)):
                if not self._has_failed_item(pair):
                    key, value = self._decode_row(pair)
                    if key not in excluded:
                        entries[key] = value
                elif self._has_unexpected_failure(pair):
                    self.missed.append(f"{name}.{pair[0]}")
            return flatten_pairs(entries.items())
        if self._has_failed_item(row):
            return None
        contents = self._decode_row(row)
        if mode == "whole":
            return contents
        shared_length, positions = where
        if len(initial) < shared_length:
            return None
        patched = initial[:shared_length] + contents[len(positions) :]
        for position, item in zip(positions, contents, strict=False):
            patched[position] = item
        return patched


def _has_unsafe_new_constructor(facet: Facet, contents: Contents, initial: Contents) -> bool:
    """Whether a patch gives a Recipe another constructor, which loading may not call."""
    if facet.name != "part" or not contents:
        return False
    return contents[0] is not initial[0] and not names.is_safe_constructor(contents[0])


def _construct(mode: str, contents: Contents) -> Any:
    """Create an object from the one row of a "made" record. `mode` is the name of that row's facet."""
    if mode == "sparse":
        return facets.Sparse().make(contents)
    if mode == "referent":
        # A reference that was dead gets a temporary referent, and so is dead again at once.
        return weakref.ref(set() if contents[0] is None else contents[0])
    if mode == "bound":
        owner, function = contents
        return getattr(owner, function) if isinstance(function, str) else MethodType(function, owner)
    _require_safe_constructor(contents[0])
    return facets.Reduced().make(contents)


def _require_safe_constructor(constructor: Any) -> None:
    if not names.is_safe_constructor(constructor):
        raise TypeError(constructor)


def _facet_named(cls: type, name: str) -> Facet:
    if name == "attribute":
        return Attributes(cls, {})
    if name in ("grad", "hooks"):
        return facets.Gradient() if name == "grad" else facets.GradientHooks()
    return facets.Elements() if issubclass(cls, np.ndarray) else facets.CONTAINERS[compiled_base(cls)]
