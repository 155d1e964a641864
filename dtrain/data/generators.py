"""Lending the global generators of Python, numpy and torch to data code, cheaply enough to do so at every step."""

import ctypes
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain import seeding

_TWISTER_BYTES = 4 * 625  # a Mersenne Twister's words, and its place among them


class GlobalGenerator(NamedTuple):
    seed: Callable[[int], Any]
    get: Callable[[], Any]  # states are equal if nothing was drawn in between
    set: Callable[[Any], Any]


def _twister() -> int | None:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return generator.ctypes.state_address if type(generator) is np.random.MT19937 else None


def _get_numpy() -> Any:
    """numpy takes 40 microseconds to give or take a state, as long as a small batch takes, so its bytes are copied."""
    if not (address := _twister()):
        return np.random.get_state(legacy=False)
    raw, normal = ctypes.string_at(address, _TWISTER_BYTES), np.random.standard_normal()
    # Normal numbers are made in pairs. One that came without a draw was waiting, and is part of the state.
    state = raw, normal if ctypes.string_at(address, _TWISTER_BYTES) == raw else None
    _set_numpy(state)
    return state


def _set_numpy(state: Any) -> None:
    if not (address := _twister()):
        np.random.set_state(state)
        return
    raw, normal = state
    np.random.seed(0)  # which drops any waiting normal number
    ctypes.memmove(address, raw, min(len(raw), _TWISTER_BYTES))
    if normal is not None:
        np.random.set_state(np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": normal})


ALL = (
    GlobalGenerator(random.seed, random.getstate, random.setstate),
    GlobalGenerator(lambda seed: np.random.seed(seed % 2**32), _get_numpy, _set_numpy),
    GlobalGenerator(
        torch.default_generator.manual_seed,
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    ),
)


def get_states() -> list[Any]:
    return [generator.get() for generator in ALL]


def set_states(states: Sequence[Any]) -> None:
    for generator, state in zip(ALL, states, strict=True):
        generator.set(state)


@contextmanager
def watched(known: Iterable[GlobalGenerator] = ()) -> Iterator[list[GlobalGenerator]]:
    """Whatever is drawn inside is undone. Afterwards the list holds the generators that moved, besides the `known`."""
    before, moved = get_states(), list[GlobalGenerator]()
    try:
        yield moved
    finally:
        for generator, state in zip(ALL, before, strict=True):
            if generator in known:
                generator.set(state)
            elif generator.get() != state:
                generator.set(state)
                moved.append(generator)


class Private:
    """Inside this context the global generators go on from where they were when it was last left."""

    def __init__(self, seed: int) -> None:
        with watched(ALL):
            seeding.seed(seed)
            self.states = get_states()

    def __enter__(self) -> None:
        self._outer = get_states()
        set_states(self.states)

    def __exit__(self, *_: Any) -> None:
        self.states = get_states()
        set_states(self._outer)
