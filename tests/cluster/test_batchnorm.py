"""Shared BatchNorm computes what torch's does, and keeps no more for the backward pass."""

import pytest
import torch
from torch import nn

from dtrain.cluster.batchnorm import SyncBatchNormMode
from dtrain.cluster.local import Cluster

pytestmark = pytest.mark.quick


def with_and_without_sharing(measure, layer):
    with SyncBatchNormMode(Cluster()).patching([layer]) as statistics:
        plain = measure()
        statistics.enabled = True
        return measure(), plain


@pytest.mark.parametrize("affine", [True, False])
def test_its_first_and_second_gradients_are_torchs(affine):
    layer = nn.BatchNorm2d(3, affine=affine).double()
    x = (torch.randn(5, 3, 2, 2, dtype=torch.float64) + 4).requires_grad_()

    def gradients():
        leaves = [x, *layer.parameters()]
        first = torch.autograd.grad(layer(x).sin().sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), leaves)

    torch.testing.assert_close(*with_and_without_sharing(gradients, layer))


def test_it_keeps_only_its_input_in_16_bits():
    layer = nn.BatchNorm2d(3)
    x = torch.randn(8, 3, 16, 16, dtype=torch.bfloat16, requires_grad=True)

    def kept_bytes():
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
            layer(x)
        return sum(tensor.nbytes for tensor in kept.values())

    shared, plain = with_and_without_sharing(kept_bytes, layer)
    assert shared == pytest.approx(plain, rel=0.05)
