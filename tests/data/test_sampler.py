import random
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.estimators import Noisy, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same
from support.split_reading import read, rows
from torch.utils import data as tud

import dtrain as dt


class Buckets:
    """Batches of uneven size."""

    def __len__(self):
        return 8

    def __iter__(self):
        order = random.sample(range(53), 53)
        return (order[a:b] for a, b in pairwise([0, 3, 14, 20, 22, 31, 40, 47, 53]))


def own_generator():
    return tud.SubsetRandomSampler(range(10, 50), torch.Generator().manual_seed(1))


OPTIONS = {
    "weighted": lambda: {"batch_size": 10, "sampler": tud.WeightedRandomSampler(range(53), 64)},
    "own generator": lambda: {"batch_size": 10, "sampler": own_generator()},
    "batch sampler": lambda: {"batch_sampler": Buckets()},
    "worker_init_fn": lambda: {"batch_size": 10, "shuffle": True, "drop_last": True, "worker_init_fn": id},
}


@given(st.sampled_from(list(OPTIONS)), st.integers(1, 4), st.integers(1, 3), st.booleans(), st.integers(0, 3))
def test_a_sampler_gives_the_same_steps_for_any_ranks_and_passes_and_is_sought(name, size, passes, held, done):
    data = dt.data.Data(tud.DataLoader(torch.arange(53) if held else list(range(53)), **OPTIONS[name]()))
    alone = read(data, epoch=2)
    assert list(map(rows, alone)) != list(map(rows, read(data, epoch=1)))
    assert [step.last for step in alone] == [False] * (data.train.num_batch - 1) + [True]
    position = sum(step.samples for step in alone[:done])
    ranks = [read(data, rank, size, accumulate=passes, epoch=2, position=position) for rank in range(size)]
    for step, *shares in zip(alone[done:], *ranks, strict=True):
        assert sorted(row for share in shares for row in rows(share)) == sorted(rows(step))


@pytest.mark.parametrize("name", ["weighted", "batch sampler", "worker_init_fn"])
def test_the_batches_are_those_that_the_loader_gives_as_a_stream(name):
    loader = tud.DataLoader(list(range(53)), **OPTIONS[name]())
    ours, streamed = (read(dt.data.Data(source), epoch=1) for source in (loader, dt.data.Batches(loader)))
    assert list(map(rows, ours)) == list(map(rows, streamed))


def sampled(name):
    class Sampled(Noisy):
        def build_data(self):
            return dt.data.Data(tud.DataLoader(tud.TensorDataset(*points(53)), **OPTIONS[name]()))

    return Sampled


@pytest.mark.parametrize("name", ["own generator", "batch sampler"])
def test_a_run_with_a_sampler_resumes_exactly(name, capsys):
    dt.train(hooked(sampled(name), stop_at(10)), model_dir="run")
    assert_same(dt.train(sampled(name), model_dir="run"), dt.train(sampled(name)))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["weighted", "batch sampler"])
def test_accumulate_does_not_change_the_weights(name):
    def fit(**settings):
        torch.manual_seed(0)
        loader = tud.DataLoader(tud.TensorDataset(*points(53, 0, torch.float64)), **OPTIONS[name]())
        return dt.fit(torch.nn.Linear(6, 3).double(), loader, max_ep=2, lr_curve=[["cos", 0, "rest"]], **settings)

    assert_same(fit(accumulate=2), fit(), 1e-12)


@pytest.mark.parametrize("name", ["own generator", "batch sampler"])
def test_a_limit_keeps_a_fixed_part_of_what_a_sampler_gives(name):
    data = dt.data.Data(tud.DataLoader(list(range(53)), **OPTIONS[name]()))
    whole = {row for step in read(data) for row in rows(step)}
    data.limit("50%", None)
    first, second = (sorted(row for step in read(data, epoch=epoch) for row in rows(step)) for epoch in range(2))
    assert first == second
    assert set(first) < whole
    assert len(first) == data.train.num_total == pytest.approx(len(whole) / 2, rel=0.3)


def test_an_endless_sampler_is_a_stream_and_one_with_a_memory_is_named():
    class Endless(tud.Sampler):
        def __iter__(self):
            while True:
                yield 1

    class Counting(tud.SequentialSampler):
        laps = 0

        def __iter__(self):
            self.laps += 1
            return ((row + self.laps) % 9 for row in range(9))

    assert next(iter(dt.data.Data(tud.DataLoader(range(9), 2, sampler=Endless())).train)).tolist() == [1, 1]
    (caveat,) = dt.data.Data(tud.DataLoader(range(9), 2, sampler=Counting(range(9)))).train.check_repeatability()
    assert "the training sampler differs each time" in caveat
