"""Pickling that leaves the tensors' memory out."""

import pytest
import torch
from torch import nn

from dtrain.cluster import pickling

pytestmark = pytest.mark.quick


def sent(value, devices=None):
    pickled, storages = pickling.dumps(value)
    return pickling.loads(pickled, [storage.clone() for storage in storages], devices or {})


def test_the_memory_is_neither_in_the_pickle_nor_copied():
    layer = nn.Linear(300, 300, bias=False)
    pickled, (storage,) = pickling.dumps(layer)
    assert len(pickled) < 2000
    assert storage.data_ptr() == layer.weight.data_ptr() == pickling.loads(pickled, [storage], {}).weight.data_ptr()


def test_views_and_ties_stay():
    base = torch.arange(12.0).view(3, 4)
    whole, again, column = sent([base, base, base[1:, 2]])
    assert whole is again and whole.equal(base)
    column.zero_()
    assert whole[:, 2].tolist() == [2, 0, 0]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.empty(0, 3),
        torch.tensor(True),
        torch.ones(2, 3, 4, 5, dtype=torch.bfloat16).to(memory_format=torch.channels_last),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(2, requires_grad=True),
        torch.eye(2).to_sparse(),
    ],
)
def test_every_kind_of_tensor_arrives_as_it_was(tensor):
    copy = sent(tensor)
    torch.testing.assert_close(copy, tensor, rtol=0, atol=0, check_stride=not tensor.is_sparse)
    assert copy.requires_grad == tensor.requires_grad


def test_a_tensor_can_go_to_another_device():
    assert sent(torch.ones(2), {torch.device("cpu"): torch.device("meta")}).is_meta
