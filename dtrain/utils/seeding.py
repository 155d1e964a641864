"""The one layer over the random generators of Python, numpy and torch. It uses their public interfaces only."""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_NUMPY: Any = np.random  # its stubs lack the functions for its bit generator
_NO_NORMAL: Any = {"has_gauss": 0, "gauss": 0.0}  # that a RandomState keeps waiting
_PCG64: Any = {**np.random.PCG64(0).state, **_NO_NORMAL}

Seed = Callable[[int], Any]


def derive(*parts: int | str) -> int:
    """A 63-bit seed that is a function of its parts alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed(value: int, device: torch.device = CPU) -> None:
    random.seed(value)
    _seed_numpy(value)
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def _seed_numpy(value: int) -> None:
    np.random.seed(value % 2**32)
    if type(bits := _NUMPY.get_bit_generator()) is not np.random.MT19937:
        _NUMPY.set_bit_generator(bits)  # which drops a waiting normal number, as seeding does only for a twister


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
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(torch.from_numpy(np.frombuffer(state, np.uint8).copy()))


def reseed(generator: Any, value: int) -> None:
    _seed_function(generator)(value)


def _seed_function(generator: Any) -> Seed:
    if isinstance(generator, random.Random):
        return generator.seed
    if isinstance(generator, torch.Generator):
        return generator.manual_seed
    kind = state_of(generator)["bit_generator"]
    if kind == "MT19937" and isinstance(generator, np.random.RandomState):
        return lambda value: generator.seed(value % 2**32)
    if kind == "PCG64":  # numpy's default. Making a new one would take ten times as long.
        increment = _PCG64["state"]["inc"]
        return lambda value: restore(generator, _PCG64 | {"state": {"state": value << 64 | value, "inc": increment}})
    bits = type(generator.bit_generator) if isinstance(generator, np.random.Generator) else getattr(np.random, kind)
    return lambda value: restore(generator, bits(value).state | _NO_NORMAL)


def is_global(generator: Any) -> bool:
    """Whether it is the one behind the functions of `random`, `np.random` or torch."""
    owners = [getattr(function, "__self__", None) for function in (random.random, np.random.rand)]
    return any(generator is owner for owner in (*owners, torch.default_generator))


class Rng:
    """One random generator or several, which are saved, restored and seeded together."""

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, state: Any) -> None:
        raise NotImplementedError

    def has(self, state: Any) -> bool:
        return bool(self.get() == state)

    def seed_functions(self) -> dict[str, Seed]:
        """One for each generator, by a name that is the same in every process."""
        raise NotImplementedError


class _Twister(Rng):
    """A global Mersenne Twister, whose state takes longer to read than a quick sample, and little time to write.

    So a state that two readings in a row have found is remembered, with the number that comes next. While the twister
    gives that number, it has not been used. Once it gives another, it is put back by that one draw and read in full.
    """

    def __init__(self) -> None:
        self._last: Any = None
        self._next_number: int | None = None

    def get(self) -> Any:
        if self._next_number is None or not self._is_twister():
            state = self._read()
        elif self._draw() == self._next_number:
            self.set(self._last)
            return self._last
        else:
            self.set(state := self._one_draw_before(self._read()))
        self._next_number = None
        if self._is_twister() and state == self._last and not self._has_waiting_normal(state):
            self._next_number = self._draw()
            self.set(state)
        self._last = state
        return state

    def _is_twister(self) -> bool:
        return True

    def _read(self) -> Any:
        raise NotImplementedError

    def _draw(self) -> int:
        raise NotImplementedError

    def _one_draw_before(self, state: Any) -> Any:
        raise NotImplementedError

    def _has_waiting_normal(self, state: Any) -> bool:
        """Normal numbers are made in pairs, and taking the second does not move the twister."""
        raise NotImplementedError


class _Python(_Twister):
    def _read(self) -> Any:
        return random.getstate()

    def _draw(self) -> int:
        return random.getrandbits(32)

    def _one_draw_before(self, state: Any) -> Any:
        version, (*words, position), normal = state
        return version, (*words, position - 1), normal

    def _has_waiting_normal(self, state: Any) -> bool:
        return state[2] is not None

    def set(self, state: Any) -> None:
        random.setstate(state)

    def seed_functions(self) -> dict[str, Seed]:
        return {"python": random.seed}


class _Numpy(_Twister):
    def _is_twister(self) -> bool:
        """A program may have given numpy another bit generator."""
        return type(_NUMPY.get_bit_generator()) is np.random.MT19937

    def _read(self) -> Any:
        return _with_lists(np.random.get_state(legacy=False))

    def _draw(self) -> int:
        return _NUMPY.get_bit_generator().random_raw()

    def _one_draw_before(self, state: Any) -> Any:
        return state | {"state": state["state"] | {"pos": state["state"]["pos"] - 1}}

    def _has_waiting_normal(self, state: Any) -> bool:
        return bool(state["has_gauss"])

    def set(self, state: Any) -> None:
        np.random.set_state(state)

    def seed_functions(self) -> dict[str, Seed]:
        return {"numpy": _seed_numpy}


def _with_lists(state: Any) -> Any:
    """In place of arrays: lists can be compared, and numpy takes them twenty times as fast."""
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


class _Torch(Rng):
    def get(self) -> Any:
        return torch.default_generator.get_state()

    def set(self, state: Any) -> None:
        torch.default_generator.set_state(state)

    def has(self, state: Any) -> bool:
        return torch.equal(self.get(), state)

    def seed_functions(self) -> dict[str, Seed]:
        return {"torch": torch.default_generator.manual_seed}


class _Own(Rng):
    """Instances of GENERATORS, by name."""

    def __init__(self, generators: Mapping[str, Any]) -> None:
        self._generators = generators

    def get(self) -> Any:
        return {name: _comparable(state_of(own)) for name, own in self._generators.items()}

    def set(self, state: Any) -> None:
        for name in state.keys() & self._generators.keys():
            restore(self._generators[name], state[name])

    def seed_functions(self) -> dict[str, Seed]:
        return {name: _seed_function(own) for name, own in self._generators.items()}


def _comparable(state: Any) -> Any:
    return state.tobytes() if isinstance(state, np.ndarray) else _with_lists(state)


class _SeedSequences(Rng):
    """What numpy's `spawn` draws on, which is no part of a generator's state. It is slow to seed, and seldom used."""

    def __init__(self, sequences: Mapping[str, Any]) -> None:
        self._sequences = sequences

    def get(self) -> Any:
        return {name: _with_lists(sequence.state) for name, sequence in self._sequences.items()}

    def set(self, state: Any) -> None:
        for name in state.keys() & self._sequences.keys():
            self._sequences[name].__init__(**state[name])  # its attributes are read-only

    def seed_functions(self) -> dict[str, Seed]:
        return {f"{name} spawning": sequence.__init__ for name, sequence in self._sequences.items()}


def global_rngs() -> list[Rng]:
    """Python's, numpy's and torch's on the CPU. They are quickest if kept, and always asked about the same stream."""
    return [_Python(), _Numpy(), _Torch()]


def own_rngs(found: Mapping[str, Any]) -> list[Rng]:
    """Of instances of GENERATORS and of numpy's SeedSequence, by name."""
    generators = {name: own for name, own in found.items() if isinstance(own, GENERATORS)}
    behind = {name: own.bit_generator.seed_seq for name, own in found.items() if isinstance(own, np.random.Generator)}
    sequences = {name: own for name, own in {**found, **behind}.items() if type(own) is np.random.SeedSequence}
    return [_Own(generators), _SeedSequences(sequences)] if found else []


def seed_rngs(rngs: Sequence[Rng], value: int) -> None:
    """Each generator gets a seed of its own."""
    for rng in rngs:
        for name, seed_function in rng.seed_functions().items():
            seed_function(derive(value, name))


class RngUseDetector:
    """Whatever is drawn inside this context is undone. Afterwards the list that it gave has the RNGs used."""

    def __init__(self, rngs: Sequence[Rng]) -> None:
        self._rngs, self._used = rngs, list[Rng]()

    def __enter__(self) -> list[Rng]:
        self._before = [(rng, rng.get()) for rng in self._rngs]
        return self._used

    def __exit__(self, *_: Any) -> None:
        for rng, state in self._before:
            if not rng.has(state):
                rng.set(state)
                self._used.append(rng)


class RngStream:
    """Inside this context the global RNGs and the `own` go on from where they were when it was last left."""

    def __init__(self, value: int, own: Sequence[Rng] = ()) -> None:
        self._outer, self._inner = [*global_rngs(), *own], [*global_rngs(), *own]
        self.states: Sequence[Any] = ()  # the global ones come first
        with self:
            seed(value)
            seed_rngs(own, value)

    def __enter__(self) -> None:
        self._outer_states = _swap(self._outer, self.states)

    def __exit__(self, *_: Any) -> None:
        self.states = _swap(self._inner, self._outer_states)


def _swap(rngs: Sequence[Rng], states: Sequence[Any]) -> list[Any]:
    """Put these states in place, and give those that were."""
    before = [rng.get() for rng in rngs]
    for rng, state in zip(rngs, states, strict=False):
        rng.set(state)
    return before
