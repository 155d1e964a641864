"""A user's own loader is respected."""

import pytest
import torch
from support.linear_fit import X, Y, fit
from support.run_folders import assert_same
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import dtrain as dt

pytestmark = pytest.mark.quick


def test_a_loaders_own_iteration_and_ready_batches_are_respected():
    class Halving(DataLoader):
        def __iter__(self):
            return ((x / 2, y) for x, y in super().__iter__())

    plain = DataLoader(TensorDataset(X / 2, Y), 10)
    assert_same(fit(3, Halving(TensorDataset(X, Y), 10)), expected := fit(3, plain))
    assert_same(fit(3, dt.data.Batches(list(plain))), expected)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [8, 10])
def test_a_loader_over_a_stream_gives_its_own_batches(count, drop_last):
    class Counting(IterableDataset):
        def __iter__(self):
            return ((row, row / 2) for row in range(count))

    loader = DataLoader(Counting(), 4, drop_last=drop_last)
    torch.testing.assert_close(list(iter(dt.data.Data(loader).train)), list(iter(loader)))
