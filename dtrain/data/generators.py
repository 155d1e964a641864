"""Lending the global generators of Python, numpy and torch to data code, cheaply enough to do so for every sample.

Python and numpy take 10 and 40 microseconds to give a state and 4 and 2 to be seeded, and a simple sample is read in 2.
So the bytes of their Mersenne Twisters are read and written instead. A twister gives out its 624 words in turn, and
then computes the next 624 from them. Seeding one *briefly* is to write its last 31 words and to set its place to the
first of them. For a sample that needs no more, that is the same as seeding it in full, which ends with the same write.
"""

import ctypes
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch

from dtrain import seeding
from dtrain.data.seeds import Seeds

T = TypeVar("T")

_WORDS, _BRIEF = 624, 31
_NUMPY: Any = np.random  # its stubs lack the functions for its bit generator


def _twister_at(address: int) -> memoryview:
    """The bytes of its words, and of its place among them, which Python has before them and numpy after."""
    return memoryview((ctypes.c_char * (4 * _WORDS + 4)).from_address(address)).cast("B")


class Generator:
    """A way to save, restore and seed a random generator."""

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, state: Any) -> None:
        raise NotImplementedError

    def has(self, state: Any) -> bool:
        return bool(self.get() == state)

    def seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        """The items. Before each is given, all of the state is made from that item's seed."""
        raise NotImplementedError

    def briefly_seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        """A quicker `seeded`, which gives the same draws as long as `guard` says so."""
        return self.seeded(items, seeds)

    def guard(self) -> Callable[[], bool]:
        """Call before seeding briefly. The result tells, once, whether that has been enough for all draws since."""
        return lambda: True


class _Python(Generator):
    _random: Any = getattr(random.random, "__self__")  # noqa: B009
    _twister = _twister_at(id(_random) + object.__basicsize__)

    def get(self) -> Any:
        return bytes(self._twister), self._random.gauss_next

    def set(self, state: Any) -> None:
        self._twister[:], self._random.gauss_next = state

    def seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        return self.briefly_seeded(each_after(random.seed, seeds.each("python"), items), seeds)

    def briefly_seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        place, last, generator = self._twister[:4], self._twister[-4 * _BRIEF :], self._random
        for item, end in zip(items, seeds.each("python's words", _ends), strict=True):
            place[:], last[:], generator.gauss_next = end[-4:], end[:-4], None
            yield item

    def guard(self) -> Callable[[], bool]:
        first = bytes(self._twister[4:20])
        return lambda: bytes(self._twister[4:20]) == first


class _Numpy(Generator):
    """It makes normal numbers in pairs, so one may be waiting. A program may have given it another bit generator."""

    _SEED = 0x5EED5EED
    _WAITING = np.random.RandomState(_SEED).standard_normal(2)[1]

    def get(self) -> Any:
        if (twister := _numpy_twister()) is None:
            return np.random.get_state(legacy=False)
        words, normal = bytes(twister), np.random.standard_normal()
        state = words, normal if bytes(twister) == words else None  # one that came without a draw was waiting
        self.set(state)
        return state

    def has(self, state: Any) -> bool:
        if (twister := _numpy_twister()) is None or state[1] is not None:
            return super().has(state)
        return bool(bytes(twister) == state[0])  # no normal number can have come to wait without a draw

    def set(self, state: Any) -> None:
        if (twister := _numpy_twister()) is None:
            np.random.set_state(state)
            return
        twister[:], normal = state
        _drop_normal()
        if normal is not None:
            np.random.set_state(np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": normal})

    def seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        return self.briefly_seeded(each_after(_seed_numpy, seeds.each("numpy"), items), seeds)

    def briefly_seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        last = (_numpy_twister() or bytearray(4 * _WORDS))[-4 * _BRIEF - 4 :]
        for item, end in zip(items, seeds.each("numpy's words", _ends), strict=True):
            last[:] = end
            yield item

    def guard(self) -> Callable[[], bool]:
        """A known normal number is left waiting. If it is gone, one sample may have left another for the next."""
        if (twister := _numpy_twister()) is None:
            return lambda: False
        np.random.seed(self._SEED)
        np.random.standard_normal()
        first = bytes(twister[:16])
        return lambda: bytes(twister[:16]) == first and np.random.standard_normal() == self._WAITING


def _numpy_twister() -> memoryview | None:
    return _twister_of(_NUMPY.get_bit_generator())


@lru_cache(maxsize=1)
def _twister_of(bits: Any) -> memoryview | None:
    return _twister_at(bits.ctypes.state_address) if type(bits) is np.random.MT19937 else None


def _drop_normal() -> None:
    _NUMPY.set_bit_generator(_NUMPY.get_bit_generator())


def _seed_numpy(seed: int) -> None:
    np.random.seed(seed % 2**32)
    _drop_normal()  # which seeding does only for a twister


def _ends(bits: np.random.PCG64, count: int) -> list[bytes]:
    """Each is a twister's last words, followed by the place of the first of them."""
    words = bits.random_raw((count, (_BRIEF + 1) // 2)).view(np.uint32)
    words[:, -1] = _WORDS - _BRIEF
    return list(words.view(f"V{4 * _BRIEF + 4}").ravel().tolist())


class _Torch(Generator):
    def get(self) -> Any:
        return torch.default_generator.get_state()

    def set(self, state: Any) -> None:
        torch.default_generator.set_state(state)

    def has(self, state: Any) -> bool:
        return torch.equal(self.get(), state)

    def seeded(self, items: Iterable[T], seeds: Seeds) -> Iterator[T]:
        return each_after(torch.default_generator.manual_seed, seeds.each("torch"), items)


def each_after(seed: Callable[[int], Any], numbers: list[int], items: Iterable[T]) -> Iterator[T]:
    """The items, each after `seed` has been called with its number."""
    for item, number in zip(items, numbers, strict=True):
        seed(number)
        yield item


GLOBAL: Sequence[Generator] = _Python(), _Numpy(), _Torch()


class Watch:
    """Whatever is drawn inside is undone. Afterwards the list holds the generators that moved."""

    def __init__(self, watched: Sequence[Generator] = GLOBAL) -> None:
        self._watched, self._moved = watched, list[Generator]()

    def __enter__(self) -> list[Generator]:
        self._before = [(generator, generator.get()) for generator in self._watched]
        return self._moved

    def __exit__(self, *_: Any) -> None:
        for generator, state in self._before:
            if not generator.has(state):
                generator.set(state)
                self._moved.append(generator)


class Private:
    """Inside this context the global generators go on from where they were when it was last left."""

    def __init__(self, seed: int) -> None:
        with Watch():
            seeding.seed(seed)
            self.states = [generator.get() for generator in GLOBAL]

    def __enter__(self) -> None:
        self._outer = _swapped(self.states)

    def __exit__(self, *_: Any) -> None:
        self.states = _swapped(self._outer)


def _swapped(states: Sequence[Any]) -> list[Any]:
    """Put these states in place, and give those that were."""
    before = [generator.get() for generator in GLOBAL]
    for generator, state in zip(GLOBAL, states, strict=True):
        generator.set(state)
    return before
