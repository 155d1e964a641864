import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dtrain.utils import seeding

pytestmark = pytest.mark.quick

DRAWS = {
    "nothing": lambda: None,
    "python": random.random,
    "python's normal": random.gauss,
    "to the end of python's words": lambda: random.getrandbits(32 * 623),
    "numpy": np.random.rand,
    "numpy's normal": np.random.randn,
    "to the end of numpy's words": lambda: np.random.bytes(4 * 623),
    "seeding": lambda: seeding.seed(5),
    "torch": lambda: torch.rand(()).item(),
}
NAMES = st.sampled_from([*DRAWS, "nothing", "nothing", "nothing"])
TURNS = st.lists(st.tuples(NAMES, NAMES), max_size=12).map(lambda turns: turns + [(name, name) for name in DRAWS])


def alone(seed, names):
    seeding.seed(seed)
    return [DRAWS[name]() for name in names]


@given(TURNS)
def test_a_stream_and_the_code_around_it_each_draw_as_if_alone(turns):
    expected = [alone(seed, names) for seed, names in enumerate(zip(*turns, strict=True))]
    seeding.seed(0)
    stream, found = seeding.RngStream(1), [[], []]
    for outer, inner in turns:
        found[0].append(DRAWS[outer]())
        with stream:
            found[1].append(DRAWS[inner]())
    assert found == expected


@given(TURNS)
def test_each_use_is_detected_and_undone(turns):
    expected, rngs, found = alone(0, [outer for outer, _ in turns]), seeding.global_rngs(), []
    seeding.seed(0)
    for outer, inner in turns:
        found.append(DRAWS[outer]())
        with seeding.RngUseDetector(rngs) as used:
            DRAWS[inner]()
        if inner != "seeding":
            libraries = [library for library in ("python", "numpy", "torch") if library in inner]
            assert [name for rng in used for name in rng.seed_functions()] == libraries
    assert found == expected


OWN = [
    (random.Random, lambda own: own.gauss()),
    (np.random.default_rng, lambda own: own.normal()),
    (np.random.default_rng, lambda own: own.spawn(1)[0].normal()),
    (np.random.RandomState, lambda own: own.normal()),
    (lambda: np.random.RandomState(np.random.SFC64()), lambda own: own.normal()),
    (lambda: np.random.Generator(np.random.Philox()), lambda own: own.normal()),
    (torch.Generator, lambda own: torch.randn((), generator=own).item()),
]


@pytest.mark.parametrize(("make", "draw"), OWN)
def test_an_own_generator_is_seeded_saved_and_restored(make, draw):
    def first(seed):
        draw(own)
        seeding.seed_rngs(rngs, seed)
        return draw(own)

    rngs = seeding.instance_rngs({"own": (own := make())})
    assert first(1) == first(1) != first(2)
    with seeding.RngUseDetector(rngs) as used:
        number = draw(own)
    assert len(used) == 1 and draw(own) == number
