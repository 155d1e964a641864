"""The CUDA path."""

import pytest
import torch
from toys import Noisy, Plain, app, assert_same, hooked, points, stop_at

import dtrain as dt

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_cuda():
    with dt.ctx(device="cuda"):
        yield


def test_it_gives_the_weights_of_the_cpu_with_the_data_on_the_device():
    trainer = dt.Trainer(Plain, accumulate=2, clip_norm=0.5)
    assert_same(trainer.train(), dt.train(Plain, device="cpu", clip_norm=0.5), 1e-6)
    assert trainer.estimator.data.train.tensors[0].is_cuda
    assert trainer.optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resume_is_bit_identical(precision):
    with dt.ctx(precision=precision, deterministic=True):
        dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
        assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_waits_for_the_device(precision):
    class Strict(dt.Hook):
        def pre_step(self, trainer):
            torch.cuda.set_sync_debug_mode("error" if trainer.step > 2 else "default")

        def post_step(self, trainer):
            torch.cuda.set_sync_debug_mode("default")

        end = post_step

    estimator = hooked(app("mnist").MnistEstimator, Strict())
    result = dt.train(estimator, precision=precision, clip_norm=5, lr_initial=0.02, max_ep=2, metrics=["f1"])
    assert result.best["top1"] > 0.93


def test_cuda_graphs_give_the_metrics_of_eager_mode():
    with dt.ctx(model_name="mlp", max_ep=2, lr_curve=[["cos", 0, "rest"]], lr_initial=0.02):
        graphed = dt.train(app("mnist").MnistEstimator, compile=True, compile_mode="reduce-overhead")
        eager = dt.train(app("mnist").MnistEstimator)
    assert graphed.history[-1]["train"] == pytest.approx(eager.history[-1]["train"], abs=2e-3)
    assert graphed.valid == pytest.approx(eager.valid, abs=2e-3)


def test_loader_workers_feed_the_device():
    class Loaded(Plain):
        def build_data(self):
            return dt.data.Data(list(zip(*points(53, dtype=torch.float64), strict=True)))

    assert_same(dt.train(Loaded, num_workers=2), dt.train(Loaded, device="cpu"), 1e-9)
