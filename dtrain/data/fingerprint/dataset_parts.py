"""The contents of a dataset as parts that have names, so that its data can be told from its memos and counters."""

import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from dtrain.data.packages import is_installed, package_of
from dtrain.data.rng.generator_finder import LARGE_CONTAINER, add_under_unique_name
from dtrain.state import facets
from dtrain.state.kinds import Kind, kind_of
from dtrain.state.walker import ObjectGraph, WalkRules
from dtrain.utils import seeding

MAX_SMALL_SEQUENCE = 16  # items of a sequence that holds options or other datasets, not samples
_MAX_SHORT_TEXT = 4096  # characters of a text that may be a name or a path
_CONTAINERS = list, tuple, dict, set, frozenset, deque
_READING_METHODS = "__getitem__", "__getitems__", "__iter__"


@dataclass
class Contents:
    """The parts of a dataset, each under its path, such as "dataset.labels"."""

    bulk: dict[str, Any] = field(default_factory=dict)  # arrays, tables, long texts and large containers
    details: dict[str, Any] = field(default_factory=dict)  # other values, and the lengths of small containers
    opaque_parts: list[str] = field(default_factory=list)  # a sentence for each thing that cannot be looked into


def collect(
    name: str, dataset: Any, length: int | None, skipped: re.Pattern[str], enter_callables: bool = False
) -> Contents:
    """Collect all that a dataset's attributes lead to, and the globals that its reading methods name.

    Parts whose paths match `skipped` are left out. Callable objects are entered only with `enter_callables`.
    """
    contents = Contents()
    known: set[int] = set()
    graphs: list[ObjectGraph] = []  # kept alive, so that no id in `known` is used again
    pending = {name: dataset}
    while pending:
        pending = {path: value for path, value in pending.items() if not skipped.search(path)}
        contents.bulk |= {path: value for path, value in pending.items() if _is_bulk(value, length)}
        roots = {path: value for path, value in pending.items() if path not in contents.bulk}
        known -= set(map(id, roots.values()))
        graph = ObjectGraph(roots, WalkRules(stop=_stops_walk), known=known)
        graphs.append(graph)
        known.update(graph.numbers)
        contents.opaque_parts += [f"{graph.name(value)} is {what}" for value, what in graph.opaque]
        for path, value in _simple_values(graph):
            if skipped.search(path):
                continue
            if isinstance(value, str | bytes) and len(value) > _MAX_SHORT_TEXT:
                contents.bulk[path] = value
            else:
                contents.details[path] = value
        pending = _unentered_objects(graph, enter_callables)
        pending |= {path: value for path, value in _named_globals(graph) if id(value) not in known}
    return contents


def changed_names(before: Mapping[str, Any], after: Mapping[str, Any]) -> set[str]:
    """Return the names whose values differ, or that only one has. A numbered item stands for its whole container."""
    names = (name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    return {re.sub(r"\[\d+\]$", "", name) for name in names}


def exclude(names: set[str], parts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parts without those that have one of these names, or that lie within one that has."""
    prefixes = tuple(name + separator for name in names for separator in ".[")
    return {name: part for name, part in parts.items() if name not in names and not name.startswith(prefixes)}


def is_dtrain_class(cls: type) -> bool:
    """Whether a class derives from one of dtrain's, as an estimator does. A dataset may reach one, but reads none."""
    return any(package_of(base) == "dtrain" for base in cls.__mro__)


def is_table(cls: type) -> bool:
    """Whether a class is that of a pandas frame or series, or of a Hugging Face dataset."""
    hugging_face_dataset = getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ())
    if issubclass(cls, hugging_face_dataset):
        return True
    return package_of(cls) == "pandas" and hasattr(cls, "to_numpy") and hasattr(cls, "ndim")


def is_callable_object(cls: type) -> bool:
    """Whether instances can be called, and are no functions or classes: a transform, a tokenizer or a model."""
    return "__call__" in dir(cls) and cls not in (FunctionType, MethodType) and not issubclass(cls, type)


def _holds_data(cls: type) -> bool:
    return issubclass(cls, (*_CONTAINERS, Tensor, np.ndarray)) or is_table(cls)


def _stops_walk(cls: type) -> bool:
    if _holds_data(cls) or issubclass(cls, seeding.GENERATOR_TYPES):
        return True
    return is_dtrain_class(cls) or is_callable_object(cls) or package_of(cls) == "datasets"


def _is_bulk(value: Any, length: int | None) -> bool:
    """Whether a value may hold the samples of a dataset of this length, and is to be taken as one part."""
    if isinstance(value, _CONTAINERS):
        max_small = LARGE_CONTAINER if isinstance(value, dict) else MAX_SMALL_SEQUENCE
        return len(value) == length or len(value) > max_small
    return isinstance(value, Tensor | np.ndarray) or is_table(type(value))


def _unentered_objects(graph: ObjectGraph, enter_callables: bool) -> dict[str, Any]:
    """Return, by path, the objects at which the walk stopped and that the next round has to look at."""
    root_ids = set(map(id, graph.roots.values()))
    objects: dict[str, Any] = {}
    for group in graph.groups:
        if is_dtrain_class(group.cls):
            continue
        if _holds_data(group.cls) or (enter_callables and is_callable_object(group.cls)):
            for value in group.objects:
                if id(value) not in root_ids:
                    add_under_unique_name(objects, graph.name(value), value)
    return objects


def _simple_values(graph: ObjectGraph) -> Iterator[tuple[str, Any]]:
    """Yield, with their paths, the plain values and functions of the entered objects, and each container's length."""
    for path, root in graph.roots.items():
        if kind_of(type(root)) is Kind.VALUE:
            yield path, root
    entered = (owner for group in graph.groups if group.tables for owner in group.objects)
    for owner in entered:
        name = graph.name(owner)
        if isinstance(owner, _CONTAINERS):
            yield name, len(owner)
        for facet, row in graph.rows_of(owner):
            members = facets.pairs(row) if facet.keyed else enumerate(row)
            for key, value in members:
                if kind_of(type(value)) in (Kind.VALUE, Kind.FUNCTION, Kind.NAMED):
                    yield f"{name}.{key}" if facet.name == "attribute" else f"{name}[{key!r}]", value


def _named_globals(graph: ObjectGraph) -> Iterator[tuple[str, Any]]:
    """Yield the variables in the scope of the user's reading methods and functions, as far as they may be data."""
    methods = [getattr(group.cls, name, None) for group in graph.groups for name in _READING_METHODS]
    for function in dict.fromkeys([*methods, *graph.instances(FunctionType)]):
        if isinstance(function, FunctionType) and not is_installed(function):
            for name, value in facets.pairs(list(facets.Scope().read(function))):
                if _may_be_data(value):
                    yield f"{function.__qualname__}'s {name}", value


def _may_be_data(value: Any) -> bool:
    if value is None or isinstance(value, (type, ModuleType, *seeding.GENERATOR_TYPES)):
        return False
    return not (is_dtrain_class(type(value)) or is_callable_object(type(value)))
