from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.estimators import jitter, points
from support.split_reading import read, rows
from torch.utils.data import DataLoader, TensorDataset, random_split

import dtrain as dt

pytestmark = pytest.mark.quick


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_each_step_has_the_same_samples_however_it_is_divided(total, batch, size, accumulate, as_dataset):
    data = dt.data.Data(list(range(total)) if as_dataset else torch.arange(total))
    alone = read(data, batch=batch)
    ranks = [read(data, rank, size, batch, accumulate) for rank in range(size)]
    assert sorted(row for step in alone for row in rows(step)) == list(range(total))
    assert [step.last for step in alone] == [False] * (data.train.num_batch - 1) + [True]
    for step, *shares in zip(alone, *ranks, strict=True):
        assert sorted(row for share in shares for row in rows(share)) == sorted(rows(step))
        assert {share.samples for share in shares} == {len(rows(step))}
        if batch >= 2 * size * accumulate and total > 1:
            assert all(count > 1 for share in shares for _, count in share.passes)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 5))
def test_validation_has_each_sample_once_and_in_order(total, batch, size):
    data = dt.data.Data(valid=torch.arange(total))
    ranks = [read(data, rank, size, batch, split="valid") for rank in range(size)]
    assert [row for shares in zip(*ranks, strict=True) for share in shares for row in rows(share)] == list(range(total))


@given(st.integers(2, 400), st.integers(1, 7), st.data())
def test_resume_is_a_seek(total, batch, draw):
    data = dt.data.Data(torch.arange(total))
    whole = read(data, batch=batch, epoch=2)
    done = draw.draw(st.integers(0, len(whole) - 1))
    assert list(map(rows, read(data, batch=batch, epoch=2, position=done * batch))) == list(map(rows, whole[done:]))


def test_a_last_batch_of_one_joins_the_one_before():
    assert [step.samples for step in read(dt.data.Data(torch.arange(21)))] == [10, 11]
    assert [step.samples for step in read(dt.data.Data(torch.arange(22)))] == [10, 10, 2]


def noisy(x):
    import random

    return x + torch.rand(()) + np.random.rand() + random.random()


@pytest.mark.parametrize("options", [{"augment": jitter}, {"transform": noisy}], ids=["augment", "transform"])
def test_augmentation_belongs_to_the_sample_and_the_epoch(options):
    data = dt.data.Data((torch.zeros(23, 6), torch.arange(23)), **options)

    def by_sample(*readings):
        passes = [inputs for reading in readings for step in reading for inputs, _ in step.passes]
        x, y = (torch.cat(column) for column in zip(*passes, strict=True))
        return x[y.argsort()]

    state, alone = torch.get_rng_state(), by_sample(read(data))
    assert len(alone[:, 0].unique()) == 23
    torch.testing.assert_close(by_sample(*(read(data, r, 3, batch=7) for r in range(3))), alone, rtol=0, atol=1e-7)
    assert by_sample(read(data, workers=2)).equal(alone)
    assert (by_sample(read(data, epoch=1)) != alone).all()
    assert torch.get_rng_state().equal(state)


def test_draws_have_the_distributions_that_they_name():
    draws = dt.data.Draws(torch.arange(20_000))
    uniform, normal, integers = draws.uniform(2), draws.normal(), draws.integers(5)
    assert (uniform.mean().item(), uniform.var().item()) == pytest.approx((0.5, 1 / 12), abs=0.005)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert integers.bincount().tolist() == pytest.approx([4000] * 5, abs=200)
    assert torch.corrcoef(torch.stack([*uniform.T, normal])).fill_diagonal_(0).abs().max() < 0.03


def test_an_augment_that_could_not_be_resumed_is_refused():
    with pytest.raises(dt.ConfigError, match="drew from torch's own generator"):
        list(dt.data.Data(torch.zeros(4), augment=lambda batch, draws: batch + torch.rand(4)).train)


def test_splits_know_their_sizes_and_take_them_from_the_context():
    x, y = points(25)
    with dt.ctx(batch_size=10, valid_size=4):
        data = dt.data.Data((x.double().numpy(), y.numpy()), random_split(TensorDataset(x, y), [9, 16])[0], {"x": x})
    sizes = [(split.batch_size, split.num_total, split.num_batch) for split in (data.train, data.valid, data.test)]
    assert sizes == [(10, 25, 3), (4, 9, 3), (4, 25, 7)]
    assert next(iter(data.train))[0].dtype == torch.float32
    assert next(iter(data.test))["x"].equal(x[:4])


def test_a_batch_may_be_any_nest_and_keeps_what_is_not_a_tensor():
    Pair = namedtuple("Pair", "x name")
    data = dt.data.Data(valid=[{"pair": Pair(torch.ones(2), "a"), "more": [1]}] * 3)
    batch = next(iter(data.valid))
    assert batch["pair"].x.shape == (3, 2)
    assert list(batch["pair"].name) == ["a"] * 3


def test_a_plain_loader_is_read_in_dtrains_order_with_its_own_collate_and_drop_last():
    loader = DataLoader(list(range(23)), 5, shuffle=True, drop_last=True, collate_fn=lambda s: torch.tensor(s) * 2)
    data = dt.data.Data(loader)
    seen = torch.cat(list(data.train))
    assert (data.settings, data.train.num_batch, data.train.check_repeatability()) == ({"batch_size": 5}, 4, [])
    assert len(seen.unique()) == 20
    assert (seen % 2 == 0).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [((torch.zeros(3), torch.zeros(4)), "differ in length"), ("a.csv", "is a str"), (iter([1]), "only once"),
     (np.array(["a"]), "cannot be a tensor")],
)  # fmt: skip
def test_what_cannot_be_a_split_is_refused(source, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.data.Data(source)


@pytest.mark.parametrize("source", [torch.arange(200), list(range(200))], ids=["tensors", "Dataset"])
def test_a_limit_keeps_one_part_for_all_epochs_and_ranks(source):
    data = dt.data.Data(source, source, source)
    data.limit(30, "10%")
    first, second = ([row for step in read(data, epoch=epoch) for row in rows(step)] for epoch in range(2))
    assert first != second
    assert sorted(first) == sorted(second) != list(range(30))
    assert {row for rank in range(3) for step in read(data, rank, 3) for row in rows(step)} == set(first)
    assert [(split.num_total, split.num_batch) for split in data.splits()] == [(30, 3), (20, 2), (200, 20)]
    assert set(torch.cat(list(data.valid)).tolist()) < set(first)


def test_the_limits_are_settings_and_do_not_outlast_a_fit():
    data, model = dt.data.Data(points(100), points(50)), torch.nn.Linear(6, 3)
    assert dt.fit(model, data, limit_train="20%", limit_valid=7, batch_size=10, max_ep=1).step == 2
    assert data.valid.num_total == 7
    assert dt.fit(model, data, limit_train=1000, batch_size=10, max_ep=1).step == 10


def test_mixing_keeps_to_the_part_in_use():
    data = dt.data.Data(torch.arange(200), augment=lambda batch, draws: torch.stack([batch, draws.others()], 1))
    data.limit(30, None)
    own, others = torch.cat(list(data.train)).T.tolist()
    assert set(others) <= set(own)


def test_the_passes_of_a_step_can_change_between_reads():
    data = dt.data.Data(list(range(40)), batch_size=12)
    whole = list(data.train.read())
    data.set_accumulate(3)
    cut = list(data.train.read(0, 12))
    assert list(map(rows, cut)) == list(map(rows, whole[1:]))
    assert [count for _, count in cut[0].passes] == [4, 4, 4]
