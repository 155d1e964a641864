"""The one walker over users' objects. It has no limit of depth or count, and reports what it cannot enter.

It goes through objects of one class together, so that a list of a million rows is read by compiled code.
"""

from bisect import bisect_right
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, compress, count
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from dtrain.state import arrays, facets
from dtrain.state.facets import Contents, Facet
from dtrain.state.kinds import (
    Kind,
    compiled_base,
    declares_state,
    described,
    is_framework_code,
    kind_of,
    refuses_to_be_copied,
)
from dtrain.utils import private

GROUP_SIZE = 4096

Step = tuple[str, Any]  # a facet's name and a key, or "position" and an index into its contents
Path = tuple[Any, ...]  # a root's name, and the steps from there


@dataclass(frozen=True)
class Rules:
    """Where a walk goes."""

    stop: Callable[[type], bool] = lambda cls: False  # instances of such classes are found, and not entered
    skipped: Mapping[int, Collection[str]] = field(default_factory=dict)  # attributes, by their owner's id
    declared: Callable[[type], bool] = lambda cls: False  # whether their own `state_dict` stands for their attributes
    closures: bool = True
    layer_classes: bool = False  # whether a module holds its class, which may be replaced
    constants: bool = False  # whether to enter such things as Arrow tables, which may copy them
    code: bool = False  # whether to go on into classes, and into the globals that functions mention


class Opaque(NamedTuple):
    """An object that holds what cannot be seen."""

    value: Any
    what: str  # such as "an iterator"


class Table:
    """What each object of a group held in one of its facets, when it was read."""

    def __init__(self, group: "Group", facet: Facet) -> None:
        self.group, self.facet = group, facet
        self.sizes, self.items = facet.read_all(group.objects)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.sizes)]

    @cached_property
    def _positions(self) -> dict[int, int]:
        return dict(zip(map(id, reversed(self.items)), reversed(range(len(self.items))), strict=True))

    def row(self, index: int) -> Contents:
        return self.items[self._starts[index] : self._starts[index + 1]]

    def is_current(self) -> bool:
        """Whether the objects still hold these very things."""
        if self._has_only_names and (dicts := self.facet.dicts(self.group.objects)) is not None:
            # The rows of a Dataset are often such, and this takes a fraction of the time.
            sizes, keys, values = self._columns
            same_keys = list(map(len, dicts)) == sizes and list(chain.from_iterable(dicts)) == keys
            if same_keys:
                return all(map(is_, chain.from_iterable(map(dict.values, dicts)), values))
        sizes, items = self.facet.read_all(self.group.objects)
        return sizes == self.sizes and all(map(is_, items, self.items))

    @cached_property
    def _has_only_names(self) -> bool:
        return self.facet.keyed and set(map(type, self.items[::2])) == {str}

    @cached_property
    def _columns(self) -> tuple[list[int], Contents, Contents]:
        return [size // 2 for size in self.sizes], self.items[::2], self.items[1::2]

    def position(self, child: Any) -> int:
        return self._positions[id(child)]

    def holder(self, child: Any) -> tuple[Any, Step]:
        """The first object that holds the child, and the step from there to it."""
        position = self.position(child)
        index = bisect_right(self._starts, position) - 1
        owner, place = self.group.objects[index], position - self._starts[index]
        if not self.facet.keyed:
            return owner, (self.facet.name, place)
        key = self.items[position - 1]
        is_hooks_number = type(owner) is OrderedDict and type(key) is int  # torch counts its hooks by the process
        if place % 2 and is_plain_key(key) and not is_hooks_number:
            return owner, (self.facet.name, key)
        return owner, ("position", place)


class Group:
    """Objects of one class that were found in one table. `start` is the number of the first."""

    def __init__(self, objects: list[Any], origin: "Table | str", start: int) -> None:
        self.objects, self.origin, self.start = objects, origin, start
        self.cls = type(objects[0])
        self.root: str = origin if isinstance(origin, str) else origin.group.root
        # Whether the way to them leads through contents that were computed, and so may be copies.
        self.is_in_computed: bool = not isinstance(origin, str) and (
            origin.facet.computed or origin.group.is_in_computed
        )
        self.tables: list[Table] = []
        self.has_memory = False  # whether they are arrays of numbers


class Graph:
    """All that can be reached from some roots, and what each object held.

    The roots are walked in turn, so an object's path leads from the first that reaches it. The objects `outside` have
    a path and are not entered. Those whose ids are `known` are passed over altogether.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        rules: Rules | None = None,
        outside: Mapping[str, Any] | None = None,
        known: Container[int] = (),
    ) -> None:
        self.rules, self._known = rules or Rules(), known
        self.roots = {**(outside or {}), **roots}
        self.groups: list[Group] = []
        self.numbers: dict[int, int] = {}  # by id
        self.opaque: list[Opaque] = []
        self._starts: list[int] = []
        self._keyed: dict[tuple[int, str], dict[Any, Any]] = {}
        for name, value in (outside or {}).items():
            self._add([value], name)
        for groups in [self._add([value], name) for name, value in roots.items()]:
            waiting = deque(found for group in groups for found in self._enter(group))
            while waiting:
                if not self.rules.stop((group := waiting.popleft()).cls):
                    waiting += self._enter(group)

    def _add(self, values: Iterable[Any], origin: Table | str) -> list[Group]:
        """Group those that are objects, and new."""
        values = values if isinstance(values, list) else list(values)
        wanted = {cls for cls in set(map(type, values)) if kind_of(cls) is not Kind.VALUE}
        if not wanted:
            return []
        objects = list(compress(values, map(wanted.__contains__, map(type, values))))
        by_id, numbers, known = dict(zip(map(id, objects), objects, strict=True)), self.numbers, self._known
        by_class = defaultdict(list)
        for key, value in by_id.items():
            if key not in numbers and key not in known:
                by_class[type(value)].append(value)
        first = len(self.groups)
        for cls, instances in by_class.items():
            for alike in _alike(cls, instances):
                for start in range(0, len(alike), GROUP_SIZE):
                    self._add_group(alike[start : start + GROUP_SIZE], origin)
        return self.groups[first:]

    def _add_group(self, objects: list[Any], origin: Table | str) -> None:
        self.groups.append(Group(objects, origin, start := len(self.numbers)))
        self._starts.append(start)
        self.numbers.update(zip(map(id, objects), count(start)))

    def _enter(self, group: Group) -> list[Group]:
        try:
            group.tables = [Table(group, facet) for facet in self._facets(group)]
        except Exception as error:  # whatever its `__reduce_ex__` or `state_dict` raises
            what = str(error) if isinstance(error, arrays.Unreadable) else ""
            self.opaque += [Opaque(value, what or described(value)) for value in group.objects]
        return [found for table in group.tables for found in self._add(table.items, table)]

    def _facets(self, group: Group) -> list[Facet]:
        cls, example, rules, kind = group.cls, group.objects[0], self.rules, kind_of(group.cls)
        found: list[Facet] = []
        if kind is Kind.ARRAY:
            found, group.has_memory = arrays.facets_of(example)
        elif kind is Kind.FUNCTION and is_framework_code(example):
            return [facets.Wrapped()]
        elif kind is Kind.FUNCTION:
            found += [facets.Closure()] if rules.closures else []
            found += [facets.Scope()] if rules.code else []
        elif kind is Kind.NAMED:
            return [facets.Members()] if rules.code and _is_users_class(example) else []
        elif kind is Kind.METHOD:
            return [facets.Binding()] if is_bound(example) else []
        elif kind is Kind.CELL:
            return [facets.Cell()]
        elif kind is Kind.WEAK_REFERENCE:
            return [facets.Referent()]
        elif kind is Kind.RESOURCE or (kind is Kind.CONSTANT and not rules.constants):
            return []
        elif rules.declared(cls):
            return [facets.Declared()]
        elif kind in (Kind.COMPILED, Kind.CONSTANT):
            return [facets.Reduced()]
        elif kind is Kind.READ_ONLY_MAPPING:
            return [facets.ReadOnlyEntries()]
        elif kind is Kind.CONTAINER:
            found = [facets.CONTAINERS[compiled_base(cls)]]
        elif refuses_to_be_copied(cls):
            example.__getstate__()
        if _has_attributes(cls):
            found.append(facets.Attributes(cls, rules.skipped))
        if rules.layer_classes and issubclass(cls, nn.Module):
            found.append(facets.LayerClass())
        if rules.code and not is_framework_code(cls):
            found.append(facets.Class())
        return found

    def __contains__(self, value: Any) -> bool:
        return id(value) in self.numbers

    def place_of(self, value: Any) -> tuple[Group, int]:
        number = self.numbers[id(value)]
        group = self.groups[bisect_right(self._starts, number) - 1]
        return group, number - group.start

    def rows_of(self, value: Any) -> list[tuple[Facet, Contents]]:
        """What the object held when it was walked."""
        group, index = self.place_of(value)
        return [(table.facet, table.row(index)) for table in group.tables]

    def instances(self, kinds: Any) -> Iterator[Any]:
        """The objects of these classes, the nearest first."""
        return (value for group in self.groups if issubclass(group.cls, kinds) for value in group.objects)

    def holders(self, value: Any) -> Iterator[tuple[Any, Step]]:
        """The objects on the way from this one back to a root, each with the step that leads on from it."""
        while not isinstance(origin := self.place_of(value)[0].origin, str):
            value, step = origin.holder(value)
            yield value, step

    def path(self, value: Any) -> Path:
        way = list(self.holders(value))
        return self.place_of(value)[0].root, *(step for _, step in reversed(way))

    def order(self, value: Any) -> list[int]:
        """What sorts objects as a reading from top to bottom would meet them."""
        way = [value, *(holder for holder, _ in self.holders(value))]
        origins = ((self.place_of(child)[0].origin, child) for child in reversed(way))
        return [origin.position(child) for origin, child in origins if isinstance(origin, Table)]

    def name(self, value: Any) -> str:
        return spelled(self.path(value))

    def follow(self, path: Path) -> Any:
        """The object that a path led to when the graph was walked. Raises LookupError if there was none."""
        value = self.roots[path[0]]
        for step in path[1:]:
            value = self._child(value, step)
        return value

    def _child(self, owner: Any, step: Step) -> Any:
        (name, key), (group, index) = step, self.place_of(owner)
        for number, table in enumerate(group.tables):
            if name == "position" or table.facet.name == name:
                if (cached := (id(owner), f"{name} {number}")) not in self._keyed:
                    row, by_key = table.row(index), table.facet.keyed and name != "position"
                    self._keyed[cached] = dict(facets.pairs(row) if by_key else enumerate(row))
                if key in self._keyed[cached]:
                    return self._keyed[cached][key]
        raise LookupError(key)


def _alike(cls: type, instances: list[Any]) -> Iterable[list[Any]]:
    """Instances of one class, divided into those that have the same facets."""
    kind = kind_of(cls)
    if kind is Kind.COMPILED or (kind is Kind.INSTANCE and declares_state(cls)):
        return ([value] for value in instances)  # each may raise for itself
    divide: dict[Kind, Callable[[Any], Hashable]] = {
        Kind.ARRAY: arrays.sort_key(cls),
        Kind.FUNCTION: is_framework_code,
        Kind.METHOD: is_bound,
        Kind.NAMED: _is_users_class,
    }
    if kind not in divide or len(instances) == 1:
        return [instances]
    divided = defaultdict(list)
    for key, value in zip(map(divide[kind], instances), instances, strict=True):
        divided[key].append(value)
    return divided.values()


def is_bound(method: Any) -> bool:
    """A built-in function counts as a method of its module."""
    return method.__self__ is not None and not isinstance(method.__self__, ModuleType) and not _is_record(method)


def _is_record(method: Any) -> bool:
    return type(method.__self__).__name__.startswith(("PyCapsule", "pybind11"))


def _is_users_class(value: Any) -> bool:
    return isinstance(value, type) and not is_framework_code(value)


def _has_attributes(cls: type) -> bool:
    return cls not in arrays.PLAIN and bool(cls.__dictoffset__ or facets.slots_of(cls))


def is_plain_key(key: Any) -> bool:
    return all(map(is_plain_key, key)) if type(key) is tuple else kind_of(type(key)) is Kind.VALUE


def spelled(path: Path) -> str:
    """As the user would write it, such as `self.model.head.scale` or `self.history["loss"][3]`."""
    words, in_module = [path[0]], False
    for name, key in path[1:]:
        if name == "attribute" and key in private.MODULE_TABLES:
            in_module = True
            continue
        if name == "attribute" or (name == "entry" and in_module):
            words.append(f".{key}")
        elif name in ("entry", "item"):
            words.append(f"[{key!r}]")
        in_module = False
    return "".join(words)


def find(roots: Mapping[str, Any], kinds: Any, rules: Rules | None = None) -> dict[str, Any]:
    """The instances of these classes that can be reached, by names that are the same at each start."""
    graph, found = Graph(roots, rules), dict[str, Any]()
    for value in graph.instances(kinds):
        name = graph.name(value)
        found[f"{name} {len(found)}" if name in found else name] = value
    return found
