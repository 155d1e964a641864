"""Seeds, saves and restores the RNGs of Python, numpy and torch, through their public interfaces only."""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
GENERATOR_TYPES = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_NUMPY: Any = np.random  # its stubs lack the functions for its bit generator
_NO_CACHED_NORMAL: Any = {"has_gauss": 0, "gauss": 0.0}  # a RandomState caches the second normal of each pair
_PCG64_STATE: Any = {**np.random.PCG64(0).state, **_NO_CACHED_NORMAL}

SeedFunction = Callable[[int], Any]


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that depends only on these parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed(value: int, device: torch.device = CPU) -> None:
    """Seed the global RNGs of Python, numpy and torch, and that of the device."""
    random.seed(value)
    _seed_numpy(value)
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def _seed_numpy(value: int) -> None:
    np.random.seed(value % 2**32)
    bit_generator = _NUMPY.get_bit_generator()
    if type(bit_generator) is not np.random.MT19937:
        _NUMPY.set_bit_generator(bit_generator)  # drops the cached normal, which seeding does only for MT19937


def get_state(device: torch.device = CPU) -> dict[str, Any]:
    """Return the states of the global RNGs, and of the device's."""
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
def fork_rng(device: torch.device = CPU) -> Iterator[None]:
    """Restore the global RNGs when the context ends, whatever was drawn or seeded inside it."""
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)


def generator_state(generator: Any) -> Any:
    """Return the state of an instance of `GENERATOR_TYPES`. It holds no tensor, so equal states have equal pickles."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def restore_generator(generator: Any, state: Any) -> None:
    """Give a generator a state from `generator_state`."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(torch.from_numpy(np.frombuffer(state, np.uint8).copy()))


def seed_generator(generator: Any, value: int) -> None:
    _seed_function(generator)(value)


def _seed_function(generator: Any) -> SeedFunction:
    """Return a quick function that seeds this generator in place."""
    if isinstance(generator, random.Random):
        return generator.seed
    if isinstance(generator, torch.Generator):
        return generator.manual_seed
    kind = generator_state(generator)["bit_generator"]
    if kind == "MT19937" and isinstance(generator, np.random.RandomState):
        return lambda value: generator.seed(value % 2**32)
    if kind == "PCG64":  # numpy's default. Making a new one would take ten times as long.
        increment = _PCG64_STATE["state"]["inc"]
        return lambda value: restore_generator(
            generator, _PCG64_STATE | {"state": {"state": value << 64 | value, "inc": increment}}
        )
    bit_generator = (
        type(generator.bit_generator) if isinstance(generator, np.random.Generator) else getattr(np.random, kind)
    )
    return lambda value: restore_generator(generator, bit_generator(value).state | _NO_CACHED_NORMAL)


def is_global(generator: Any) -> bool:
    """Whether a generator is the one behind the functions of `random`, `np.random` or torch."""
    owners = [getattr(function, "__self__", None) for function in (random.random, np.random.rand)]
    return any(generator is owner for owner in (*owners, torch.default_generator))


class Rng:
    """An interface to one random generator or several, which are saved, restored and seeded together."""

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, state: Any) -> None:
        raise NotImplementedError

    def has(self, state: Any) -> bool:
        """Whether the RNG is in this state."""
        return bool(self.get() == state)

    def seed_functions(self) -> dict[str, SeedFunction]:
        """Return a function that seeds each generator, by a name that is the same in every process."""
        raise NotImplementedError


class _MersenneTwister(Rng):
    """A global Mersenne Twister. Reading its state takes longer than loading a quick sample, but writing it is fast.

    So a state that two reads in a row have found is cached, with the number that comes next. While the twister gives
    that number, it has not been used. Once it gives another, its state is read in full and rewound by that one draw.
    """

    def __init__(self) -> None:
        self._last_state: Any = None
        self._next_number: int | None = None

    def get(self) -> Any:
        if self._next_number is None or not self._is_twister():
            state = self._read()
        elif self._draw() == self._next_number:
            self.set(self._last_state)
            return self._last_state
        else:
            state = self._one_draw_before(self._read())
            self.set(state)
        self._next_number = None
        if self._is_twister() and state == self._last_state and not self._has_cached_normal(state):
            self._next_number = self._draw()
            self.set(state)
        self._last_state = state
        return state

    def _is_twister(self) -> bool:
        return True

    def _read(self) -> Any:
        raise NotImplementedError

    def _draw(self) -> int:
        raise NotImplementedError

    def _one_draw_before(self, state: Any) -> Any:
        raise NotImplementedError

    def _has_cached_normal(self, state: Any) -> bool:
        """Whether a normal number is cached. They are made in pairs, and taking the second does not advance the RNG."""
        raise NotImplementedError


class _PythonRng(_MersenneTwister):
    def _read(self) -> Any:
        return random.getstate()

    def _draw(self) -> int:
        return random.getrandbits(32)

    def _one_draw_before(self, state: Any) -> Any:
        version, (*words, position), normal = state
        return version, (*words, position - 1), normal

    def _has_cached_normal(self, state: Any) -> bool:
        return state[2] is not None

    def set(self, state: Any) -> None:
        random.setstate(state)

    def seed_functions(self) -> dict[str, SeedFunction]:
        return {"python": random.seed}


class _NumpyRng(_MersenneTwister):
    def _is_twister(self) -> bool:
        """Whether numpy still uses MT19937. A program may have given it another bit generator."""
        return type(_NUMPY.get_bit_generator()) is np.random.MT19937

    def _read(self) -> Any:
        return _arrays_to_lists(np.random.get_state(legacy=False))

    def _draw(self) -> int:
        return _NUMPY.get_bit_generator().random_raw()

    def _one_draw_before(self, state: Any) -> Any:
        return state | {"state": state["state"] | {"pos": state["state"]["pos"] - 1}}

    def _has_cached_normal(self, state: Any) -> bool:
        return bool(state["has_gauss"])

    def set(self, state: Any) -> None:
        np.random.set_state(state)

    def seed_functions(self) -> dict[str, SeedFunction]:
        return {"numpy": _seed_numpy}


def _arrays_to_lists(state: Any) -> Any:
    """Replace the arrays in a state by lists, which can be compared, and which numpy loads twenty times as fast."""
    if isinstance(state, dict):
        return {key: _arrays_to_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


class _TorchRng(Rng):
    def get(self) -> Any:
        return torch.default_generator.get_state()

    def set(self, state: Any) -> None:
        torch.default_generator.set_state(state)

    def has(self, state: Any) -> bool:
        return torch.equal(self.get(), state)

    def seed_functions(self) -> dict[str, SeedFunction]:
        return {"torch": torch.default_generator.manual_seed}


class _GeneratorInstances(Rng):
    """The user's instances of `GENERATOR_TYPES`, by name."""

    def __init__(self, generators: Mapping[str, Any]) -> None:
        self._generators = generators

    def get(self) -> Any:
        return {name: _to_comparable(generator_state(generator)) for name, generator in self._generators.items()}

    def set(self, state: Any) -> None:
        for name in state.keys() & self._generators.keys():
            restore_generator(self._generators[name], state[name])

    def seed_functions(self) -> dict[str, SeedFunction]:
        return {name: _seed_function(generator) for name, generator in self._generators.items()}


def _to_comparable(state: Any) -> Any:
    return state.tobytes() if isinstance(state, np.ndarray) else _arrays_to_lists(state)


class _SeedSequences(Rng):
    """The SeedSequences behind numpy's `spawn`. They are not in a generator's state, slow to seed, and rarely used."""

    def __init__(self, sequences: Mapping[str, Any]) -> None:
        self._sequences = sequences

    def get(self) -> Any:
        return {name: _arrays_to_lists(sequence.state) for name, sequence in self._sequences.items()}

    def set(self, state: Any) -> None:
        for name in state.keys() & self._sequences.keys():
            self._sequences[name].__init__(**state[name])  # its attributes are read-only

    def seed_functions(self) -> dict[str, SeedFunction]:
        return {f"{name} spawning": sequence.__init__ for name, sequence in self._sequences.items()}


def global_rngs() -> list[Rng]:
    """Return the global RNGs of Python, numpy and torch on the CPU.

    They cache states, so they are quickest if they are kept and always asked about the same stream.
    """
    return [_PythonRng(), _NumpyRng(), _TorchRng()]


def instance_rngs(found: Mapping[str, Any]) -> list[Rng]:
    """Return Rngs for the user's instances of `GENERATOR_TYPES` and of numpy's SeedSequence, given by name."""
    if not found:
        return []
    generators = {name: value for name, value in found.items() if isinstance(value, GENERATOR_TYPES)}
    of_generators = {
        name: value.bit_generator.seed_seq for name, value in found.items() if isinstance(value, np.random.Generator)
    }
    sequences = {
        name: value for name, value in {**found, **of_generators}.items() if type(value) is np.random.SeedSequence
    }
    return [_GeneratorInstances(generators), _SeedSequences(sequences)]


def seed_rngs(rngs: Sequence[Rng], value: int) -> None:
    """Seed each generator with a different seed, derived from `value` and its name."""
    for rng in rngs:
        for name, seed_function in rng.seed_functions().items():
            seed_function(derive_seed(value, name))


class RngUseDetector:
    """A context that undoes every draw made inside it. Afterwards, the list that it gave has the RNGs used."""

    def __init__(self, rngs: Sequence[Rng]) -> None:
        self._rngs = rngs
        self._used: list[Rng] = []

    def __enter__(self) -> list[Rng]:
        self._before = [(rng, rng.get()) for rng in self._rngs]
        return self._used

    def __exit__(self, *_: Any) -> None:
        for rng, state in self._before:
            if not rng.has(state):
                rng.set(state)
                self._used.append(rng)


class RngStream:
    """A reusable context in which the global RNGs and `extra_rngs` continue from where it last left them."""

    def __init__(self, value: int, extra_rngs: Sequence[Rng] = ()) -> None:
        # Two sets, since each global Rng caches the state of one stream.
        self._outer = [*global_rngs(), *extra_rngs]
        self._inner = [*global_rngs(), *extra_rngs]
        self.states: Sequence[Any] = ()  # the global ones come first
        with self:
            seed(value)
            seed_rngs(extra_rngs, value)

    def __enter__(self) -> None:
        self._outer_states = _swap_states(self._outer, self.states)

    def __exit__(self, *_: Any) -> None:
        self.states = _swap_states(self._inner, self._outer_states)


def _swap_states(rngs: Sequence[Rng], states: Sequence[Any]) -> list[Any]:
    """Set these states, and return the previous ones."""
    before = [rng.get() for rng in rngs]
    for rng, state in zip(rngs, states, strict=False):
        rng.set(state)
    return before
