"""Lending the global generators of Python, numpy and torch to data code, cheaply enough to do so at every step.

Python and numpy take 10 and 40 microseconds to give a state, and a small batch is read in 200. So the bytes of their
Mersenne Twisters are looked at instead.
"""

import ctypes
import random
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain import seeding

_TWISTER_BYTES = 4 * 625  # its words, and its place among them
_PYTHON: Any = getattr(random.random, "__self__")  # noqa: B009
_PYTHON_TWISTER = (ctypes.c_char * _TWISTER_BYTES).from_address(id(_PYTHON) + object.__basicsize__)


class GlobalGenerator(NamedTuple):
    seed: Callable[[int], Any]
    get: Callable[[], Any]  # states are equal if nothing was drawn in between
    set: Callable[[Any], Any]


@lru_cache(maxsize=4)
def _python_state(twister: bytes, waiting_normal: float | None) -> Any:
    return random.getstate()


@lru_cache(maxsize=1)
def _twister_of(generator: Any) -> Any:
    is_twister = type(generator) is np.random.MT19937
    return (ctypes.c_char * _TWISTER_BYTES).from_address(generator.ctypes.state_address) if is_twister else None


def _numpy_twister() -> Any:
    return _twister_of(np.random.get_bit_generator())  # type: ignore[attr-defined]


def _get_numpy() -> Any:
    if (twister := _numpy_twister()) is None:
        return np.random.get_state(legacy=False)
    raw, normal = twister.raw, np.random.standard_normal()
    # Normal numbers are made in pairs. One that came without a draw was waiting, and is part of the state.
    if twister.raw == raw:
        _set_numpy((raw, normal))
        return raw, normal
    np.random.standard_normal()  # the other of the pair
    twister.raw = raw
    return raw, None


def _set_numpy(state: Any) -> None:
    if (twister := _numpy_twister()) is None:
        np.random.set_state(state)
        return
    np.random.seed(0)  # which drops any waiting normal number
    twister.raw, normal = state
    if normal is not None:
        np.random.set_state(np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": normal})


ALL = (
    GlobalGenerator(random.seed, lambda: _python_state(_PYTHON_TWISTER.raw, _PYTHON.gauss_next), random.setstate),
    GlobalGenerator(lambda seed: np.random.seed(seed % 2**32), _get_numpy, _set_numpy),
    GlobalGenerator(
        torch.default_generator.manual_seed,
        lambda: torch.default_generator.get_state().numpy().tobytes(),
        lambda state: torch.default_generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    ),
)


def get_states() -> list[Any]:
    return [generator.get() for generator in ALL]


def set_states(states: Sequence[Any]) -> None:
    for generator, state in zip(ALL, states, strict=True):
        generator.set(state)


class Watch:
    """Whatever is drawn inside is undone. Afterwards the list holds the generators that moved, besides the `known`."""

    def __init__(self, known: Sequence[GlobalGenerator] = ()) -> None:
        self._known, self._moved = known, list[GlobalGenerator]()

    def __enter__(self) -> list[GlobalGenerator]:
        self._before = get_states()
        return self._moved

    def __exit__(self, *_: Any) -> None:
        for generator, state in zip(ALL, self._before, strict=True):
            if generator in self._known:
                generator.set(state)
            elif generator.get() != state:
                generator.set(state)
                self._moved.append(generator)


class Private:
    """Inside this context the global generators go on from where they were when it was last left."""

    def __init__(self, seed: int) -> None:
        with Watch(ALL):
            seeding.seed(seed)
            self.states = get_states()

    def __enter__(self) -> None:
        self._outer = get_states()
        set_states(self.states)

    def __exit__(self, *_: Any) -> None:
        self.states = get_states()
        set_states(self._outer)
