"""The table of a model's layers."""

import pytest
import torch
from support.estimators import Noisy
from support.repository import app
from torch import nn

import dtrain as dt


def test_summary_has_shapes_parameters_and_flops():
    summary = dt.Trainer(app("mnist").MnistEstimator, batch_size=8, freeze="0").summary()
    whole, first = summary.layers[:2]
    products = 24 * 24 * 20 * 25 + 8 * 8 * 50 * 20 * 25 + 800 * 500 + 500 * 10
    assert (whole.parameters, whole.trainable, whole.flops) == (431_080, 431_080 - 520, 2 * 8 * products)
    assert (first.kind, first.shapes, first.trainable) == ("Conv2d", [[8, 20, 24, 24]], 0)
    assert "4,586,000 FLOPs a sample" in str(summary)


def test_summary_counts_attention():
    settings = {"batch_size": 2, "context": 16, "width": 32, "depth": 1}
    layers = {
        layer.name: layer
        for layer in dt.Trainer(app("language_model").LanguageModelEstimator, **settings).summary().layers
    }
    assert layers["blocks.0.self_attn"].flops == 2 * 2 * (4 * 16 * 32 * 32 + 2 * 16 * 16 * 32)
    assert layers["blocks"].flops == layers["blocks.0"].flops > 0


@pytest.mark.quick
def test_summary_counts_recurrent_layers():
    class Recurrent(Noisy):
        def build_model(self):
            return nn.LSTM(2, 3, batch_first=True)

        def forward(self, x):
            return self.model(x.view(-1, 3, 2))[0][:, -1]

    assert dt.Trainer(Recurrent).summary().layers[0].flops == 2 * 10 * 3 * (2 + 3) * 4 * 3
    assert torch.backends.mkldnn.enabled
