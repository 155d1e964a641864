"""Averages of the weights: EMA and SWA."""

import pytest
import torch
from support.devices import DEVICE
from support.estimators import Noisy, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, weights
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


class Trail(dt.Hook):
    def __init__(self):
        self.states = []

    def post_step(self, trainer):
        if trainer.phase == "train":
            self.states.append({key: value.clone() for key, value in trainer.model.state_dict().items()})


def test_ema_averages_weights_and_statistics_and_is_what_is_scored_and_saved():
    result = dt.train(hooked(Noisy, trail := Trail()), average="ema", average_decay=0.3)
    assert_same(trail.states[-1], dt.train(Noisy))
    for key in ("0.weight", "1.running_var"):
        mean = 0
        for count, state in enumerate(trail.states):
            decay = min(0.3, count / (count + 10))
            mean = decay * mean + (1 - decay) * state[key]
        torch.testing.assert_close(weights(result)[key], mean.cpu())
    assert_same(result.model.state_dict(), result)
    x, y = (tensor.to(DEVICE) for tensor in points(21, 1))
    assert result.valid["loss"] == pytest.approx(nn.functional.cross_entropy(result.model.eval()(x), y).item())


def test_swa_is_the_equal_mean_with_statistics_measured_for_it_and_resumes_exactly():
    class Steady(Noisy):
        def build_data(self):
            return dt.data.Data(points(50), points(21, 1))

    settings = {"average": "swa", "average_start": 1}
    result = dt.train(hooked(Steady, trail := Trail()), **settings)
    torch.testing.assert_close(
        weights(result)["4.weight"], torch.stack([s["4.weight"] for s in trail.states[5:]]).mean(0).cpu()
    )
    torch.testing.assert_close(weights(result)["1.running_mean"], result.model[0].cpu()(points(50)[0]).mean(0))
    for step in (3, 8, 10):
        dt.train(hooked(Steady, stop_at(step)), model_dir="run", **settings)
    assert_same(dt.train(Steady, model_dir="run"), result)
