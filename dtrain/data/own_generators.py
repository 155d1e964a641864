"""The random generators that a Dataset or a transform keeps in attributes, as in `self.rng = random.Random()`."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from dtrain.data.generators import Generator, each_after
from dtrain.data.seeds import Seeds

T = TypeVar("T")

FEW = 32  # items in a container that holds parts, not samples
_KINDS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_GLOBAL = getattr(random.random, "__self__"), np.random.mtrand._rand, torch.default_generator  # noqa: B009
_NO_NORMAL: Any = {"has_gauss": 0, "gauss": 0.0}  # that a RandomState keeps waiting
_PCG64: Any = {**np.random.PCG64(0).state, **_NO_NORMAL}


def own_generators(holder: Any, depth: int) -> dict[str, Any]:
    """Those in it and in its parts, by the names that lead to them. The global ones are no one's own."""
    found, level, seen = {}, [("", holder)], set(map(id, _GLOBAL))
    for _ in range(depth + 1):
        values, level = level, []
        for name, value in values:
            if id(value) not in seen and not issubclass(type(value), type | ModuleType):
                seen.add(id(value))
                if issubclass(type(value), _KINDS):
                    found[name] = value
                else:
                    level += [(f"{name}.{key}", part) for key, part in _parts(value)]
    return found


def has_own_generator(holder: Any, depth: int = 4) -> bool:
    return bool(own_generators(holder, depth))


def _parts(value: Any) -> list[tuple[Any, Any]]:
    """The value is asked for no attribute, since it may be a proxy, or open a file when it is."""
    parts: list[tuple[Any, Any]] = []
    if issubclass(type(value), dict | list | tuple) and len(value) <= FEW:
        parts += value.items() if isinstance(value, dict) else enumerate(value)
    with suppress(AttributeError):
        parts += object.__getattribute__(value, "__dict__").items()
    return parts


class OwnGenerators(Generator):
    """Those of some holders, which are watched and seeded as one."""

    def __init__(self, holders: Any) -> None:
        self._holders = holders
        self.held: dict[str, Any] = {}

    def find(self) -> bool:
        """Look for them anew. Returns whether they are others than before."""
        found = own_generators(self._holders, depth=8).items()
        before = self.held
        self.held = {name: own for name, own in found if not isinstance(own, random.SystemRandom)}
        return self.held != before

    def get(self) -> Any:
        return [(own, pickle.dumps(_get(own))) for own in self.held.values()]

    def set(self, state: Any) -> None:
        for own, content in state:
            _set(own, pickle.loads(content))

    def seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        for name, own in self.held.items():
            items = each_after(partial(_seed, own), seeds.each(name), items)
        return iter(items)


def _get(own: Any) -> Any:
    if isinstance(own, random.Random):
        return own.getstate()
    if isinstance(own, torch.Generator):
        return own.get_state().numpy()
    return own.bit_generator.state if isinstance(own, np.random.Generator) else own.get_state(legacy=False)


def _set(own: Any, state: Any) -> None:
    if isinstance(own, random.Random):
        own.setstate(state)
    elif isinstance(own, np.random.Generator):
        own.bit_generator.state = state
    else:
        own.set_state(torch.from_numpy(state) if isinstance(own, torch.Generator) else state)


def _seed(own: Any, seed: int) -> None:
    if isinstance(own, random.Random):
        own.seed(seed)
    elif isinstance(own, torch.Generator):
        own.manual_seed(seed)
    elif type(bits := own._bit_generator) is np.random.MT19937 and isinstance(own, np.random.RandomState):
        own.seed(seed % 2**32)
    elif type(bits) is np.random.PCG64:  # numpy's default. Making a new one would take ten times as long.
        _set(own, _PCG64 | {"state": {"state": seed << 64 | seed, "inc": _PCG64["state"]["inc"]}})
    else:
        _set(own, type(bits)(seed).state | _NO_NORMAL)
