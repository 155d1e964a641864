"""The stand-ins compute what torch's operations do."""

import pytest
import torch
import torch.nn.functional as F
from support.run_folders import assert_same
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import dtrain as dt
from dtrain.compiling import cpu_kernels


def traced(function, *inputs):
    return make_fx(function, cpu_kernels.decompositions(onednn=True, eager_rng=False), tracing_mode="fake")(*inputs)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5])
def test_dropout_drops_its_share_independently_and_follows_the_seed(p):
    x = torch.ones(7, 11, 99, 101).to(memory_format=torch.channels_last)
    dropout = traced(lambda x: F.dropout(x, p), x)
    assert ("dtrain" in dropout.code) == (p >= cpu_kernels.MIN_PROBABILITY)
    torch.manual_seed(0)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(0)
    assert torch.equal(dropout(x), first)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    dropped = (first == 0).double()
    for other in (torch.ones_like(dropped), (second == 0).double(), dropped.roll(1, 1), dropped.roll(1, 3)):
        expected = p * float(other.mean())
        assert float((dropped * other).mean()) == pytest.approx(expected, abs=5 * (expected / x.numel()) ** 0.5)


@pytest.mark.slow
def test_pooling_and_large_products_give_eager_modes_weights(inductor):
    def fit(on):
        torch.manual_seed(0)
        pools = nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1)
        model = nn.Sequential(nn.Conv2d(3, 32, 3), *pools, nn.Flatten(), nn.Linear(512, 400), nn.Linear(400, 3))
        data = torch.randn(128, 3, 18, 18), torch.arange(128) % 3
        return dt.fit(model, data, batch_size=64, max_ep=2, lr_initial=0.01, matmul="onednn", compile=on)

    assert_same(fit(True), fit(False), 1e-5)
    assert inductor.calls == ["whole"] * 3


@pytest.mark.slow
def test_embeddings_and_group_norms_give_eager_modes_weights(inductor):
    class Layouts(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 6, padding_idx=0, scale_grad_by_freq=True)
            self.norms = nn.ModuleList([nn.GroupNorm(2, 6), nn.GroupNorm(3, 6), nn.GroupNorm(2, 6, affine=False)])

        def forward(self, indices):
            x = self.norms[0](self.table(indices).permute(0, 3, 1, 2)).tanh()  # channels last
            x = self.norms[1](x.contiguous()).tanh()
            return self.norms[2](x)[:, :, 0].mean(2)

    def fit(on):
        torch.manual_seed(0)
        data = torch.randint(9, (32, 4, 5)), torch.arange(32) % 6
        return dt.fit(Layouts(), data, batch_size=8, max_ep=1, lr_initial=0.1, compile=on)

    assert_same(fit(True), fit(False), 1e-5)
    assert inductor.calls == ["whole"] * 3
