"""What a Dataset or a stream holds, in parts that have names, so that data can be told from memos and counters."""

import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from dtrain.data.rng.own_generators import LARGE, is_installed, package_of
from dtrain.state import facets
from dtrain.state.kinds import Kind, kind_of
from dtrain.state.walker import Graph, Rules
from dtrain.utils import seeding

_CONTAINERS = list, tuple, dict, set, frozenset, deque
_READING_METHODS = "__getitem__", "__getitems__", "__iter__"
_FEW = 16  # items of a sequence that holds options or other sets, not samples
_LONG = 4096  # characters of a text that is no name or path


@dataclass
class Holdings:
    bulk: dict[str, Any] = field(default_factory=dict)  # arrays, tables, long texts and large containers
    details: dict[str, Any] = field(default_factory=dict)  # other values, and the lengths of small containers
    hidden: list[str] = field(default_factory=list)  # a sentence for each thing that cannot be looked into


def is_ours(cls: type) -> bool:
    """Whether it is a part of a run, such as an estimator, which a set may reach and does not read from."""
    return any(package_of(base) == "dtrain" for base in cls.__mro__)


def is_table(cls: type) -> bool:
    """Whether it is a frame of pandas or a Hugging Face set."""
    sets = getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ())
    return issubclass(cls, sets) or (package_of(cls) == "pandas" and hasattr(cls, "to_numpy") and hasattr(cls, "ndim"))


def is_callable_object(cls: type) -> bool:
    """Such as a transform, a tokenizer or a model."""
    return "__call__" in dir(cls) and cls not in (FunctionType, MethodType) and not issubclass(cls, type)


def _stops(cls: type) -> bool:
    is_whole = issubclass(cls, (*_CONTAINERS, Tensor, np.ndarray, *seeding.GENERATORS)) or is_table(cls)
    return is_whole or is_ours(cls) or is_callable_object(cls) or package_of(cls) == "datasets"


def _is_bulk(value: Any, samples: int | None) -> bool:
    if isinstance(value, _CONTAINERS):
        return len(value) == samples or len(value) > (LARGE if isinstance(value, dict) else _FEW)
    return isinstance(value, Tensor | np.ndarray) or is_table(type(value))


def holdings_of(name: str, source: Any, samples: int | None, skipped: re.Pattern[str], tools: bool = False) -> Holdings:
    """All that a source's attributes lead to, and the globals that its reading methods name.

    Parts whose names match `skipped` are left out. Callable objects are entered only with `tools`.
    """
    found, known, graphs = Holdings(), set[int](), list[Graph]()  # the graphs keep each id in use
    waiting = {name: source}
    while waiting:
        waiting = {place: value for place, value in waiting.items() if not skipped.search(place)}
        found.bulk |= {place: value for place, value in waiting.items() if _is_bulk(value, samples)}
        roots = {place: value for place, value in waiting.items() if place not in found.bulk}
        known -= set(map(id, roots.values()))
        graphs.append(graph := Graph(roots, Rules(stop=_stops), known=known))
        known.update(graph.numbers)
        found.hidden += [f"{graph.name(value)} is {what}" for value, what in graph.opaque]
        for place, value in _values(graph):
            if not skipped.search(place):
                is_long = isinstance(value, str | bytes) and len(value) > _LONG
                (found.bulk if is_long else found.details)[place] = value
        waiting = _not_entered(graph, tools)
        waiting |= {place: value for place, value in _globals(graph) if id(value) not in known}
    return found


def _not_entered(graph: Graph, tools: bool) -> dict[str, Any]:
    roots, found = set(map(id, graph.roots.values())), dict[str, Any]()
    for group in graph.groups:
        cls = group.cls
        holds_data = issubclass(cls, (*_CONTAINERS, Tensor, np.ndarray)) or is_table(cls)
        if not is_ours(cls) and (holds_data or (tools and is_callable_object(cls))):
            for value in (value for value in group.objects if id(value) not in roots):
                name = graph.name(value)
                found[f"{name} {len(found)}" if name in found else name] = value
    return found


def _values(graph: Graph) -> Iterator[tuple[str, Any]]:
    """Those that the entered objects hold, with each function, and the length of each container."""
    for place, root in graph.roots.items():
        if kind_of(type(root)) is Kind.VALUE:
            yield place, root
    for owner in (owner for group in graph.groups if group.tables for owner in group.objects):
        name = graph.name(owner)
        if isinstance(owner, _CONTAINERS):
            yield name, len(owner)
        for facet, row in graph.rows_of(owner):
            for key, value in facets.pairs(row) if facet.keyed else enumerate(row):
                if kind_of(type(value)) in (Kind.VALUE, Kind.FUNCTION, Kind.NAMED):
                    yield f"{name}.{key}" if facet.name == "attribute" else f"{name}[{key!r}]", value


def _globals(graph: Graph) -> Iterator[tuple[str, Any]]:
    methods = [getattr(group.cls, name, None) for group in graph.groups for name in _READING_METHODS]
    for function in dict.fromkeys([*methods, *graph.instances(FunctionType)]):
        if isinstance(function, FunctionType) and not is_installed(function):
            for name, value in facets.pairs(list(facets.Scope().read(function))):
                if value is not None and not isinstance(value, type | ModuleType) and not _is_tool(value):
                    yield f"{function.__qualname__}'s {name}", value


def _is_tool(value: Any) -> bool:
    return is_ours(type(value)) or is_callable_object(type(value)) or isinstance(value, seeding.GENERATORS)


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> set[str]:
    """The names whose marks differ, or that only one has. A numbered item stands for its whole container."""
    names = (name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    return {re.sub(r"\[\d+\]$", "", name) for name in names}


def without(names: set[str], parts: Mapping[str, Any]) -> dict[str, Any]:
    """The parts that have none of these names, and that lie within none that has."""
    prefixes = tuple(name + following for name in names for following in ".[")
    return {name: part for name, part in parts.items() if name not in names and not name.startswith(prefixes)}
