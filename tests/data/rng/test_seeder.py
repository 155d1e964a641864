"""Each sample has its own draws from the global generators."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.random_datasets import DRAWS, Calling, Drawing, drawn
from support.split_reading import read
from torch.utils.data import DataLoader

import dtrain as dt
from dtrain.data.rng.seeds import Seeds
from dtrain.utils import seeding

pytestmark = pytest.mark.quick


class DrawingAtOnce(Drawing):
    __getitem__ = Drawing.__getitem__

    def __getitems__(self, rows):
        return [self[row] for row in rows]


@given(
    st.sampled_from([Drawing, DrawingAtOnce]),
    st.dictionaries(st.sampled_from(list(DRAWS)), st.integers(0, 29), max_size=3)
    | st.sampled_from([{"secret": 0}, {"python": 0, "much in secret": 0}]),
    st.integers(1, 12),
    st.booleans(),
)
def test_each_sample_draws_as_if_all_generators_were_seeded_for_it_and_training_is_not_disturbed(
    kind, starts, batch, spare_normal
):
    dataset, seeds, expected = kind(starts), Seeds(seeding.derive_seed(3, "evaluation", 0), 0, 30), []
    for row in range(30):
        random.seed(seeds.for_rng("python")[row])
        np.random.seed(seeds.for_rng("numpy")[row] % 2**32)
        torch.default_generator.manual_seed(seeds.for_rng("torch")[row])
        expected.append(dataset[row])

    def next_draws(between):
        seeding.seed(0)
        np.random.randn(1 + spare_normal)
        return between(), [draw() for draw in DRAWS.values()]

    steps, after = next_draws(lambda: read(dt.data.Data(valid=dataset), batch=batch, split="valid"))
    assert torch.cat([step.passes[0][0] for step in steps]).tolist() == expected
    assert after == next_draws(list)[1]


@pytest.mark.parametrize("count", [15, 400])  # a few, and beyond a twister's whole state
def test_the_draws_of_all_samples_and_generators_are_uniform_and_unrelated(count):
    def draw():
        python = [random.random() for _ in range(count)]
        return np.concatenate([python, np.random.rand(count), torch.rand(count, dtype=torch.float64).numpy()])

    numbers = drawn(dt.data.Data(Calling(draw, 2100)), batch=300).numpy()
    assert len(np.unique(numbers)) == numbers.size
    assert abs(numbers.mean(0) - 0.5).max() < 5 * (12 * 2100) ** -0.5
    with_the_next_samples = np.corrcoef(np.hstack([numbers[1:, ::3], numbers[:-1, ::3]]).T)
    assert abs(np.triu(with_the_next_samples, 1)).max() < 6 * 2100**-0.5


def test_a_sample_that_a_sampler_repeats_has_other_draws_each_time():
    assert len(drawn(dt.data.Data(DataLoader(Calling(random.random), 10, sampler=[7] * 20))).unique()) == 20


def test_numpy_may_have_another_bit_generator():
    data, twister = dt.data.Data(Calling(np.random.randn)), np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    try:
        assert torch.equal(numbers := drawn(data), drawn(data, ranks=3))
        assert len(numbers.unique()) == 30
    finally:
        np.random.set_bit_generator(twister)
