import pytest
from support.estimators import Noisy, Plain
from support.hooks import hooked, stop_at
from support.repository import app
from support.run_folders import assert_same
from torch._dynamo.utils import counters

import dtrain as dt

pytestmark = pytest.mark.gpu


def test_cuda_graphs_give_the_metrics_of_eager_mode():
    before = counters["stats"]["unique_graphs"]
    with dt.ctx(model_name="mlp", max_ep=2, lr_curve=[["cos", 0, "rest"]], lr_initial=0.02):
        graphed = dt.train(app("mnist").MnistEstimator, compile=True)
        eager = dt.train(app("mnist").MnistEstimator)
    assert counters["stats"]["unique_graphs"] > before
    assert not counters["inductor"]["cudagraph_skips"]
    assert graphed.history[-1]["train"] == pytest.approx(eager.history[-1]["train"], abs=2e-3)
    assert graphed.valid == pytest.approx(eager.valid, abs=2e-3)


def test_under_cuda_graphs_a_second_call_of_the_model_leaves_the_first_output_alone():
    class Mirrored(Plain):
        def forward(self, inputs):
            return self.model(inputs) - self.model(-inputs)

    with dt.ctx(samples=50, valid_samples=50, valid_size=10):
        graphed, eager = (dt.Trainer(Mirrored, compile=on) for on in (True, False))
        assert_same(graphed.train(), eager.train(), 1e-6)
        assert graphed.validate() == pytest.approx(eager.validate())
        assert graphed.predict("valid").allclose(eager.predict("valid"), atol=1e-5)


def test_replayed_passes_add_up_as_eager_ones_do():
    with dt.ctx(samples=50, accumulate=2):
        assert_same(dt.train(Plain, compile=True), dt.train(Plain), 1e-6)


def test_a_replayed_step_resumes_to_its_own_bits():
    with dt.ctx(samples=50, compile=True, optim="adamw", average="ema", deterministic=True):
        dt.train(hooked(Noisy, stop_at(7)), model_dir="run")
        assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))
    assert not counters["inductor"]["cudagraph_skips"]
