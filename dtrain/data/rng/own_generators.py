"""Finding the random generators that data keeps, or that its code names as globals or in closures."""

import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from dtrain.state import facets
from dtrain.state.kinds import is_framework_code
from dtrain.state.walker import Graph, Rules
from dtrain.utils import seeding
from dtrain.utils.libraries import is_library

LARGE = 256  # items from which on a container is taken to hold samples

_KINDS = *seeding.GENERATORS, np.random.SeedSequence
_CONTAINERS = list, tuple, dict, set, deque
_WITHOUT_GLOBAL_GENERATORS = {"torchvision", "datasets", "transformers", "pandas", "PIL", "pyarrow", "torch_geometric"}


def package_of(code: Any) -> str:
    """The top-level package that defines a class or a function."""
    return str(getattr(code, "__module__", "")).partition(".")[0]


def stops_search(cls: type) -> bool:
    """Of dtrain's own objects, only those that wrap a function lead on to the user's data code."""
    if package_of(cls) == "dtrain":
        return "__call__" not in dir(cls)
    return package_of(cls) == "pandas" or issubclass(cls, (*_KINDS, Tensor, Image.Image))


class OwnGenerators:
    """Those of some holders, by names that are the same in every process.

    The user's code is followed, and that of the installed packages whose objects the holders have. A later search
    passes over those packages, and over each large container that has kept its length.
    """

    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._holders = {name: holder for name, holder in holders.items() if holder is not None}
        self._large: list[tuple[Any, int]] = []  # with their lengths
        self._searched_packages: set[str] = set()
        self.found: dict[str, Any] = {}
        self._rngs: list[seeding.Rng] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker searches anew, since its globals are other objects."""
        return OwnGenerators, (self._holders,)

    @property
    def rngs(self) -> list[seeding.Rng]:
        """As the last search found them."""
        if self._rngs is None:
            self.search()
        return self._rngs or []

    def search(self) -> bool:
        """Returns whether there are new ones."""
        found = dict[str, Any]()
        for graph in self._graphs():
            for generator in graph.instances(_KINDS):
                if _needs_seeding(generator, graph):
                    name = graph.name(generator)
                    found[f"{name} {len(found)}" if name in found else name] = generator
            large = (held for held in graph.instances(_CONTAINERS) if type(held) in _CONTAINERS and len(held) > LARGE)
            self._large += [(held, len(held)) for held in large]
        found = {name: own for name, own in self.found.items() if own not in found.values()} | found
        are_new = found != self.found
        if are_new or self._rngs is None:
            self.found, self._rngs = found, seeding.own_rngs(found)
        return are_new

    def _graphs(self) -> Iterator[Graph]:
        """Of the holders, then of what their code names, then of what that code names, and so on."""
        self._large = [(held, length) for held, length in self._large if len(held) == length]
        known, followed = {id(held) for held, _ in self._large}, set[Any]()
        graphs = [Graph(self._holders, Rules(stop=stops_search), known=known)]  # kept, so that no id is used again
        packages = set(map(package_of, _code_in(graphs[0]))) - self._searched_packages
        self._searched_packages |= packages
        while graphs[-1].groups:
            yield graphs[-1]
            known.update(graphs[-1].numbers)
            named = dict[str, Any]()
            for code in _code_in(graphs[-1]):
                if code not in followed and (package_of(code) in packages or not is_installed(code)):
                    followed.add(code)
                    name = code.__qualname__
                    named[f"{name} {len(named)}" if name in named else name] = _named_by(code)
            graphs.append(Graph(named, Rules(stop=stops_search), known=known))


def _named_by(code: Any) -> dict[str, Any]:
    """A generator that only `__init__` names has made the data, and plays no part in reading it."""
    facet = facets.Members() if isinstance(code, type) else facets.Scope()
    return {name: value for name, value in facets.pairs(list(facet.read(code))) if name != "__init__"}


def _code_in(graph: Graph) -> list[Any]:
    """The classes and functions that may name a generator."""
    found = dict.fromkeys([*(group.cls for group in graph.groups), *graph.instances((type, FunctionType))])
    return [
        code for code in found if not is_framework_code(code) and package_of(code) not in _WITHOUT_GLOBAL_GENERATORS
    ]


def is_installed(code: Any) -> bool:
    module = str(code.__module__)
    return module != "__main__" and is_library(module, getattr(sys.modules.get(module), "__file__", None) or "")


def _needs_seeding(generator: Any, graph: Graph) -> bool:
    """A Hugging Face stream draws from copies of its generators, which keep the seed that the user gave."""
    holder, _ = next(graph.holders(generator), (None, None))
    is_copied = package_of(type(holder)) == "datasets"
    return not (is_copied or seeding.is_global(generator) or isinstance(generator, random.SystemRandom))
