"""The walker over the user's objects. It has no limit of depth or count, and reports what it cannot enter.

Objects of one class are read together as a Group, so that a list of a million rows is read by compiled code. A group
has one Table for each of its facets, and the objects in a table form the next groups.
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
    describe_kind,
    has_state_dict,
    is_framework_code,
    is_iterator_with_getstate,
    kind_of,
)
from dtrain.utils import private

GROUP_SIZE = 4096  # objects at most

Step = tuple[str, Any]  # a facet's name and a key, or "position" and an index into its contents
Path = tuple[Any, ...]  # a root's name, and the steps from there


@dataclass(frozen=True)
class WalkRules:
    """Options that say which objects a walk enters, and how."""

    stop: Callable[[type], bool] = lambda cls: False  # instances of such classes are found, and not entered
    skipped: Mapping[int, Collection[str]] = field(default_factory=dict)  # attributes, by their owner's id
    uses_state_dict: Callable[[type], bool] = lambda cls: False  # whether `state_dict` stands for the attributes
    closures: bool = True
    layer_classes: bool = False  # whether a module holds its class, which may be replaced
    constants: bool = False  # whether to enter such things as Arrow tables, which may copy them
    code: bool = False  # whether to go on into classes, and into the globals that functions mention


class Opaque(NamedTuple):
    """An object whose contents cannot be read."""

    value: Any
    what: str  # such as "an iterator"


class Table:
    """The contents of one facet for each object of a group, as they were when the table was made.

    `items` has all the contents concatenated, and `sizes` the length of each object's row.
    """

    def __init__(self, group: "Group", facet: Facet) -> None:
        self.group = group
        self.facet = facet
        self.sizes, self.items = facet.read_all(group.objects)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.sizes)]

    @cached_property
    def _positions(self) -> dict[int, int]:
        return dict(zip(map(id, reversed(self.items)), reversed(range(len(self.items))), strict=True))

    def row(self, index: int) -> Contents:
        """Return the contents of the group's object at this index."""
        return self.items[self._starts[index] : self._starts[index + 1]]

    def is_current(self) -> bool:
        """Whether the group's objects still hold the identical items."""
        if self._has_only_string_keys and (dicts := self.facet.dicts(self.group.objects)) is not None:
            # The rows of a Dataset are often dicts with string keys, and this takes a fraction of the time.
            sizes, keys, values = self._columns
            same_keys = list(map(len, dicts)) == sizes and list(chain.from_iterable(dicts)) == keys
            if same_keys:
                return all(map(is_, chain.from_iterable(map(dict.values, dicts)), values))
        sizes, items = self.facet.read_all(self.group.objects)
        return sizes == self.sizes and all(map(is_, items, self.items))

    @cached_property
    def _has_only_string_keys(self) -> bool:
        return self.facet.keyed and set(map(type, self.items[::2])) == {str}

    @cached_property
    def _columns(self) -> tuple[list[int], Contents, Contents]:
        return [size // 2 for size in self.sizes], self.items[::2], self.items[1::2]

    def position(self, child: Any) -> int:
        """Return the index of the child's first occurrence in `items`."""
        return self._positions[id(child)]

    def holder(self, child: Any) -> tuple[Any, Step]:
        """Return the first object that holds the child, and the step from that object to the child."""
        position = self.position(child)
        index = bisect_right(self._starts, position) - 1
        owner = self.group.objects[index]
        offset = position - self._starts[index]
        if not self.facet.keyed:
            return owner, (self.facet.name, offset)
        key = self.items[position - 1]
        is_hook_id = type(owner) is OrderedDict and type(key) is int  # torch's hook ids differ between processes
        is_value = offset % 2 == 1
        if is_value and is_value_key(key) and not is_hook_id:
            return owner, (self.facet.name, key)
        return owner, ("position", offset)


class Group:
    """Objects of one class that were found in one table, or a root. `start` is the graph's number for the first."""

    def __init__(self, objects: list[Any], origin: "Table | str", start: int) -> None:
        self.objects = objects
        self.origin = origin  # the table that holds them, or a root's name
        self.start = start
        self.cls = type(objects[0])
        self.root: str = origin if isinstance(origin, str) else origin.group.root
        # Whether the path to them leads through a computed facet, so that they may be copies.
        self.is_under_computed: bool = not isinstance(origin, str) and (
            origin.facet.computed or origin.group.is_under_computed
        )
        self.tables: list[Table] = []
        self.has_bytes = False  # whether they are arrays of numbers


class ObjectGraph:
    """The objects that can be reached from some roots, and what each of them held at the time of the walk.

    The roots are walked in turn, so an object's path starts at the first root that reaches it. The objects in `outside`
    have a path but are not entered. Objects whose ids are in `known` are skipped altogether.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        rules: WalkRules | None = None,
        outside: Mapping[str, Any] | None = None,
        known: Container[int] = (),
    ) -> None:
        self.rules = rules or WalkRules()
        self._known = known
        self.roots = {**(outside or {}), **roots}
        self.groups: list[Group] = []
        self.numbers: dict[int, int] = {}  # by id: each object's number, in the order in which they were found
        self.opaque: list[Opaque] = []
        self._starts: list[int] = []
        self._children: dict[tuple[int, str], dict[Any, Any]] = {}
        for name, value in (outside or {}).items():
            self._add([value], name)
        # All roots are added first, so that a root which another one holds keeps its own name.
        root_groups = [self._add([value], name) for name, value in roots.items()]
        for groups in root_groups:
            self._walk(groups)

    def _walk(self, root_groups: list[Group]) -> None:
        """Walk breadth first. A root is entered even if the rules stop at its class."""
        queue = deque(found for group in root_groups for found in self._enter(group))
        while queue:
            group = queue.popleft()
            if not self.rules.stop(group.cls):
                queue += self._enter(group)

    def _add(self, values: Iterable[Any], origin: Table | str) -> list[Group]:
        """Add groups for the objects among `values` that are new to the graph, and return these groups."""
        values = values if isinstance(values, list) else list(values)
        wanted = {cls for cls in set(map(type, values)) if kind_of(cls) is not Kind.VALUE}
        if not wanted:
            return []
        objects = list(compress(values, map(wanted.__contains__, map(type, values))))
        by_id = dict(zip(map(id, objects), objects, strict=True))
        numbers = self.numbers  # locals are quicker in the loop
        known = self._known
        by_class = defaultdict(list)
        for key, value in by_id.items():
            if key not in numbers and key not in known:
                by_class[type(value)].append(value)
        first = len(self.groups)
        for cls, instances in by_class.items():
            for similar in _split_by_facets(cls, instances):
                for start in range(0, len(similar), GROUP_SIZE):
                    self._add_group(similar[start : start + GROUP_SIZE], origin)
        return self.groups[first:]

    def _add_group(self, objects: list[Any], origin: Table | str) -> None:
        start = len(self.numbers)
        self.groups.append(Group(objects, origin, start))
        self._starts.append(start)
        self.numbers.update(zip(map(id, objects), count(start)))

    def _enter(self, group: Group) -> list[Group]:
        """Read a group's tables, and return the groups of the new objects in them."""
        try:
            group.tables = [Table(group, facet) for facet in self._facets(group)]
        except Exception as error:  # whatever its `__reduce_ex__` or `state_dict` raises
            what = str(error) if isinstance(error, arrays.UnreadableArray) else ""
            self.opaque += [Opaque(value, what or describe_kind(value)) for value in group.objects]
        return [found for table in group.tables for found in self._add(table.items, table)]

    def _facets(self, group: Group) -> list[Facet]:
        """Choose the facets to read for a group. Raises if its objects cannot be read."""
        cls = group.cls
        example = group.objects[0]
        rules = self.rules
        kind = kind_of(cls)
        found: list[Facet] = []
        if kind is Kind.ARRAY:
            found, group.has_bytes = arrays.facets_of(example)
        elif kind is Kind.FUNCTION and is_framework_code(example):
            return [facets.Wrapped()]
        elif kind is Kind.FUNCTION:
            if rules.closures:
                found.append(facets.Closure())
            if rules.code:
                found.append(facets.Scope())
        elif kind is Kind.NAMED:
            return [facets.Members()] if rules.code and _is_user_class(example) else []
        elif kind is Kind.METHOD:
            return [facets.Binding()] if is_bound(example) else []
        elif kind is Kind.CELL:
            return [facets.Cell()]
        elif kind is Kind.WEAK_REFERENCE:
            return [facets.Referent()]
        elif kind is Kind.RESOURCE or (kind is Kind.CONSTANT and not rules.constants):
            return []
        elif rules.uses_state_dict(cls):
            return [facets.StateDict()]
        elif kind in (Kind.COMPILED, Kind.CONSTANT):
            return [facets.Reduced()]
        elif kind is Kind.READ_ONLY_MAPPING:
            return [facets.ReadOnlyEntries()]
        elif kind is Kind.CONTAINER:
            found = [facets.CONTAINERS[compiled_base(cls)]]
        elif is_iterator_with_getstate(cls):
            example.__getstate__()  # raises if the iterator cannot be copied, which makes it opaque
        if _has_attributes(cls):
            found.append(facets.Attributes(cls, rules.skipped))
        if rules.layer_classes and issubclass(cls, nn.Module):
            found.append(facets.LayerClass())
        if rules.code and not is_framework_code(cls):
            found.append(facets.Class())
        return found

    def __contains__(self, value: Any) -> bool:
        return id(value) in self.numbers

    def locate(self, value: Any) -> tuple[Group, int]:
        """Return an object's group, and its index in that group."""
        number = self.numbers[id(value)]
        group = self.groups[bisect_right(self._starts, number) - 1]
        return group, number - group.start

    def rows_of(self, value: Any) -> list[tuple[Facet, Contents]]:
        """Return each facet of an object, with the contents that it had at the time of the walk."""
        group, index = self.locate(value)
        return [(table.facet, table.row(index)) for table in group.tables]

    def instances(self, kinds: Any) -> Iterator[Any]:
        """Yield the instances of these classes, those nearest to a root first."""
        return (value for group in self.groups if issubclass(group.cls, kinds) for value in group.objects)

    def holders(self, value: Any) -> Iterator[tuple[Any, Step]]:
        """Yield the objects on the path from this one back to its root, each with the step that leads on from it."""
        while not isinstance(origin := self.locate(value)[0].origin, str):
            value, step = origin.holder(value)
            yield value, step

    def path(self, value: Any) -> Path:
        holders = list(self.holders(value))
        return self.locate(value)[0].root, *(step for _, step in reversed(holders))

    def order(self, value: Any) -> list[int]:
        """Return a key that sorts objects depth first, in the order in which their holders list them."""
        lineage = [value, *(holder for holder, _ in self.holders(value))]
        origins = ((self.locate(child)[0].origin, child) for child in reversed(lineage))
        return [origin.position(child) for origin, child in origins if isinstance(origin, Table)]

    def name(self, value: Any) -> str:
        """Return an object's path as the user would write it."""
        return format_path(self.path(value))

    def follow(self, path: Path) -> Any:
        """Return the object that a path led to at the time of the walk. Raises LookupError if there was none."""
        value = self.roots[path[0]]
        for step in path[1:]:
            value = self._child(value, step)
        return value

    def _child(self, owner: Any, step: Step) -> Any:
        name, key = step
        group, index = self.locate(owner)
        for number, table in enumerate(group.tables):
            if name == "position" or table.facet.name == name:
                cache_key = id(owner), f"{name} {number}"
                if cache_key not in self._children:
                    row = table.row(index)
                    by_key = table.facet.keyed and name != "position"
                    self._children[cache_key] = dict(facets.pairs(row) if by_key else enumerate(row))
                if key in self._children[cache_key]:
                    return self._children[cache_key][key]
        raise LookupError(key)


def _split_by_facets(cls: type, instances: list[Any]) -> Iterable[list[Any]]:
    """Split instances of one class into lists whose members have the same facets."""
    kind = kind_of(cls)
    if kind is Kind.COMPILED or (kind is Kind.INSTANCE and has_state_dict(cls)):
        return ([value] for value in instances)  # reading one may raise, and must not make the others opaque
    key_functions: dict[Kind, Callable[[Any], Hashable]] = {
        Kind.ARRAY: arrays.group_key(cls),
        Kind.FUNCTION: is_framework_code,
        Kind.METHOD: is_bound,
        Kind.NAMED: _is_user_class,
    }
    if kind not in key_functions or len(instances) == 1:
        return [instances]
    by_key = defaultdict(list)
    for key, value in zip(map(key_functions[kind], instances), instances, strict=True):
        by_key[key].append(value)
    return by_key.values()


def is_bound(method: Any) -> bool:
    """Whether a method is bound to an object. A built-in function also has a `__self__`, which is its module."""
    return (
        method.__self__ is not None
        and not isinstance(method.__self__, ModuleType)
        and not _is_extension_function(method)
    )


def _is_extension_function(method: Any) -> bool:
    """Whether it is a function of an extension module, whose `__self__` is only the binding's own record."""
    return type(method.__self__).__name__.startswith(("PyCapsule", "pybind11"))


def _is_user_class(value: Any) -> bool:
    return isinstance(value, type) and not is_framework_code(value)


def _has_attributes(cls: type) -> bool:
    return cls not in arrays.BASE_ARRAY_TYPES and bool(cls.__dictoffset__ or facets.slots_of(cls))


def is_value_key(key: Any) -> bool:
    """Whether a dict's key is a value or a tuple of values, and so can stand in a path."""
    return all(map(is_value_key, key)) if type(key) is tuple else kind_of(type(key)) is Kind.VALUE


def format_path(path: Path) -> str:
    """Format a path as the user would write it, such as `self.model.head.scale` or `self.history["loss"][3]`."""
    words = [path[0]]
    in_module_table = False
    for name, key in path[1:]:
        if name == "attribute" and key in private.MODULE_TABLES:
            in_module_table = True
            continue
        if name == "attribute" or (name == "entry" and in_module_table):
            words.append(f".{key}")
        elif name in ("entry", "item"):
            words.append(f"[{key!r}]")
        in_module_table = False
    return "".join(words)
