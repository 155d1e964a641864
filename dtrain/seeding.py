"""Seeding, saving and restoring the random generators of Python, numpy and torch. The global ones go together."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_NO_NORMAL: Any = {"has_gauss": 0, "gauss": 0.0}  # that a RandomState keeps waiting
_PCG64: Any = {**np.random.PCG64(0).state, **_NO_NORMAL}


def derive(*parts: int | str) -> int:
    """A 63-bit seed that is a function of its parts alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed(value: int, device: torch.device = CPU) -> None:
    random.seed(value)
    np.random.seed(value % 2**32)
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def get_state(device: torch.device = CPU) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def undisturbed(device: torch.device = CPU) -> Iterator[None]:
    """Whatever is drawn or seeded inside, the streams go on afterwards as if nothing had been."""
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)


def state_of(generator: Any) -> Any:
    """Of an instance of one of GENERATORS. It holds no tensor, so equal states are pickled alike."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(torch.as_tensor(state) if isinstance(generator, torch.Generator) else state)


def reseed(generator: Any, value: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(value)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif type(bits := generator._bit_generator) is np.random.MT19937 and isinstance(generator, np.random.RandomState):
        generator.seed(value % 2**32)
    elif type(bits) is np.random.PCG64:  # numpy's default. Making a new one would take ten times as long.
        restore(generator, _PCG64 | {"state": {"state": value << 64 | value, "inc": _PCG64["state"]["inc"]}})
    else:
        restore(generator, type(bits)(value).state | _NO_NORMAL)
