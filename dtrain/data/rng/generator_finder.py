"""Finding the random generators that data keeps, or that its code names as globals or in closures."""

import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from dtrain.data.packages import is_installed, package_of
from dtrain.state import facets
from dtrain.state.kinds import is_framework_code
from dtrain.state.walker import ObjectGraph, WalkRules
from dtrain.utils import seeding
from dtrain.utils.libraries import is_user_module

LARGE_CONTAINER = 256  # a container with more items is taken to hold samples

_GENERATOR_TYPES = *seeding.GENERATOR_TYPES, np.random.SeedSequence
_CONTAINERS = list, tuple, dict, set, deque
# The names by which code looks up a computed name: among its globals, in an object, or in any module.
_GLOBAL_LOOKUPS = {"globals", "eval"}
_ATTRIBUTE_LOOKUPS = {"getattr", "vars", "__dict__", "attrgetter"}
_MODULE_LOOKUPS = {"modules", "import_module", "__import__"}
_WITHOUT_GLOBAL_GENERATORS = {"torchvision", "datasets", "transformers", "pandas", "PIL", "pyarrow", "torch_geometric"}


def stops_search(cls: type) -> bool:
    """Whether a search for generators stays out of this class's instances."""
    if package_of(cls) == "dtrain":  # only those that wrap a function lead on to the user's data code
        return "__call__" not in dir(cls)
    return package_of(cls) == "pandas" or issubclass(cls, (*_GENERATOR_TYPES, Tensor, Image.Image))


class GeneratorFinder:
    """Finds the generators that some root objects lead to, under names that are the same in every process.

    The user's code is followed, and that of the installed packages whose objects the roots hold. A later search
    skips those packages, and each large container that has kept its length.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.found: dict[str, Any] = {}  # the generators, by name
        self._roots = {name: root for name, root in roots.items() if root is not None}
        self._large_containers: list[tuple[Any, int]] = []  # those searched, with their lengths at the time
        self._searched_packages: set[str] = set()
        self._rngs: list[seeding.Rng] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the roots. A spawned worker searches anew, since its globals are other objects."""
        return GeneratorFinder, (self._roots,)

    @property
    def rngs(self) -> list[seeding.Rng]:
        """The RNGs that the last search found. If there has been none, this searches."""
        if self._rngs is None:
            self.search()
        return self._rngs or []

    def search(self) -> bool:
        """Search for generators, and return whether there are new ones."""
        found: dict[str, Any] = {}
        for graph in self._walk():
            for generator in graph.instances(_GENERATOR_TYPES):
                if _needs_seeding(generator, graph):
                    add_under_unique_name(found, graph.name(generator), generator)
            for container in graph.instances(_CONTAINERS):
                if type(container) in _CONTAINERS and len(container) > LARGE_CONTAINER:
                    self._large_containers.append((container, len(container)))
        # Earlier searches went into packages and containers that this one has skipped.
        earlier = {name: generator for name, generator in self.found.items() if generator not in found.values()}
        found = earlier | found
        has_changed = found != self.found
        if has_changed or self._rngs is None:
            self._rngs = seeding.instance_rngs(found)
            self.found = found
        return has_changed

    def _walk(self) -> Iterator[ObjectGraph]:
        """Yield the object graph of the roots, then of what their code names, then of what that code names, etc."""
        self._large_containers = [(items, length) for items, length in self._large_containers if len(items) == length]
        known = {id(items) for items, _ in self._large_containers}
        followed: set[Any] = set()
        nameable: dict[str, Any] = {}
        graph = ObjectGraph(self._roots, WalkRules(stop=stops_search), known=known)
        graphs = [graph]  # kept alive, so that no id in `known` is used again
        new_packages = set(map(package_of, _code_in(graph))) - self._searched_packages
        self._searched_packages |= new_packages
        while graph.groups:
            yield graph
            known.update(graph.numbers)
            named: dict[str, Any] = {}
            for code in _code_in(graph):
                if code not in followed and (package_of(code) in new_packages or not is_installed(code)):
                    followed.add(code)
                    add_under_unique_name(named, code.__qualname__, _objects_named_by(code))
                    nameable |= _objects_nameable_by(code, graphs[0])
            if not named:  # last, so that a generator which code names keeps that name
                named, nameable = nameable, {}
            graph = ObjectGraph(named, WalkRules(stop=stops_search), known=known)
            graphs.append(graph)


def add_under_unique_name(objects: dict[str, Any], name: str, value: Any) -> None:
    """Add a value under `name`, with a number after it if the name is taken."""
    objects[f"{name} {len(objects)}" if name in objects else name] = value


def _objects_named_by(code: Any) -> dict[str, Any]:
    """Return the members of a class, or the variables in a function's scope.

    `__init__` is left out: a generator that only it names has made the data, and plays no part in reading it.
    """
    facet = facets.Members() if isinstance(code, type) else facets.Scope()
    return {name: value for name, value in facets.pairs(list(facet.read(code))) if name != "__init__"}


def _objects_nameable_by(code: Any, roots: ObjectGraph) -> dict[str, Any]:
    """Return, by module, the variables that a function of the user's may look up by a computed name."""
    if not isinstance(code, FunctionType) or is_installed(code):
        return {}
    names = set(facets.names_used(code.__code__))
    modules: list[Any] = []
    if names & _ATTRIBUTE_LOOKUPS:
        modules += [*facets.Scope().read(code), *roots.instances(ModuleType)]
    if names & _MODULE_LOOKUPS and names & _ATTRIBUTE_LOOKUPS:
        modules += sys.modules.values()
    namespaces = [vars(module) for module in modules if is_user_module(module)]
    if names & _GLOBAL_LOOKUPS:
        namespaces.append(code.__globals__)
    return {
        str(namespace.get("__name__")).replace("__mp_main__", "__main__"): {  # as a spawned worker calls the script
            name: namespace[name] for name in sorted(namespace) if not name.startswith("__")
        }
        for namespace in namespaces
    }


def _code_in(graph: ObjectGraph) -> list[Any]:
    """Return the classes and functions of a graph that may name a generator."""
    found = dict.fromkeys([*(group.cls for group in graph.groups), *graph.instances((type, FunctionType))])
    return [
        code for code in found if not is_framework_code(code) and package_of(code) not in _WITHOUT_GLOBAL_GENERATORS
    ]


def _needs_seeding(generator: Any, graph: ObjectGraph) -> bool:
    # A Hugging Face stream draws from copies of its generators, which keep the seed that the user gave.
    holder, _ = next(graph.holders(generator), (None, None))
    is_copied = package_of(type(holder)) == "datasets"
    return not (is_copied or seeding.is_global(generator) or isinstance(generator, random.SystemRandom))
