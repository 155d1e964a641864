import pytest
import torch
from support.digit_images import write_cifar
from support.estimators import Noisy, Plain, Tokens, Weighted, points
from support.hooks import At, by_hand, hooked, stop_at
from support.repository import ROOT, app
from support.run_folders import assert_same, checkpoints
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.gpu


def test_it_gives_the_weights_of_the_cpu_with_the_data_on_the_device():
    trainer = dt.Trainer(Plain, accumulate=2, clip_norm=0.5)
    assert_same(trainer.train(), dt.train(Plain, device="cpu", clip_norm=0.5), 1e-6)
    assert trainer.estimator.data.train.tensors[0].is_cuda
    assert trainer.optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "RMSprop", "Adafactor", "LBFGS"])
def test_an_optimizer_gives_the_weights_of_the_cpu(name):
    with dt.ctx(optim=name, lr_initial=0.01, max_ep=1):
        assert_same(dt.train(Plain), dt.train(Plain, device="cpu"), 1e-4)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_resume_is_bit_identical(precision):
    with dt.ctx(precision=precision, deterministic=True, average="ema"):
        dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
        assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))


@pytest.mark.parametrize("config", ["cifar10.ini", "cifar10_fast.ini"])
def test_a_cifar_recipe_learns_and_resumes_to_the_same_bits(tmp_path, config):
    write_cifar(tmp_path, 200)
    estimator, config = app("cifar10").Cifar10Estimator, ROOT / "configs" / config
    settings = {"widths": [16, 32, 32], "blocks": 1, "batch_size": 50, "max_ep": 5, "lr_curve": [["cos", 0, "rest"]]}
    with dt.ctx(data_dir=".", deterministic=True, mixup=0.1, **settings):
        dt.train(hooked(estimator, stop_at(7)), config, model_dir="run")
        assert_same(resumed := dt.train(estimator, config, model_dir="run"), dt.train(estimator, config))
    assert resumed.valid["top1"] > 0.5  # guessing gives 0.1


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad"])
def test_a_run_moves_from_the_cpu_to_the_gpu_and_back(name):
    with dt.ctx(optim=name, average="ema"):
        dt.train(hooked(Plain, stop_at(4)), model_dir="run", device="cpu")
        dt.train(hooked(Plain, stop_at(11)), model_dir="run")
        assert_same(dt.train(Plain, model_dir="run", device="cpu"), dt.train(Plain, device="cpu"), 1e-5)


def test_a_rollback_and_a_fork_give_the_bits_of_the_unbroken_run():
    unbroken = dt.train(Noisy)
    assert_same(dt.train(hooked(Noisy, by_hand(8, "lr 0.9"), by_hand(15, "rollback 6"))), unbroken)
    assert_same(dt.train(Noisy, fork_from=unbroken.run_dir, fork_at="8 steps"), unbroken)


class NeverWaits(dt.Hook):
    """From the third step on, waiting for the device within a step is an error."""

    def pre_step(self, trainer):
        torch.cuda.set_sync_debug_mode("error" if trainer.step > 2 else "default")

    def post_step(self, trainer):
        torch.cuda.set_sync_debug_mode("default")

    end = post_step


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_waits_for_the_device(precision):
    estimator = hooked(app("mnist").MnistEstimator, NeverWaits())
    result = dt.train(estimator, precision=precision, clip_norm=5, lr_initial=0.02, max_ep=2, metrics=["f1"])
    assert result.best["top1"] > 0.93


@pytest.mark.parametrize("estimator", [Tokens, Weighted])
def test_nor_does_one_whose_count_is_on_the_device(estimator):
    assert_same(dt.train(hooked(estimator, NeverWaits()), accumulate=2), dt.train(estimator, device="cpu"), 1e-6)


@pytest.mark.parametrize("label", [3, -1])
@pytest.mark.parametrize("options", [{}, {"ignore_index": 255}, {"weight": torch.ones(3)}])
def test_a_label_out_of_range_gives_the_error_of_the_cpu_and_spoils_no_checkpoint(label, options):
    x, y = points(60)
    y[45] = label
    loader = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 10)
    for device in ("cpu", "cuda"):
        with pytest.raises(dt.ConfigError, match=f"^Target {label} is out of bounds. With 3 outputs, labels go from 0"):
            dt.fit(nn.Linear(6, 3), loader, loss=nn.CrossEntropyLoss(**options), device=device, model_dir=device)
        assert max(checkpoints(device), default=0) <= 4
    assert torch.ones(2, device="cuda").sum() == 2


def test_an_augmentation_may_not_draw_from_the_devices_generator():
    data = dt.data.Data(points(20), augment=lambda batch, draws: (batch[0] + torch.randn_like(batch[0]), batch[1]))
    with pytest.raises(dt.ConfigError, match="drew from torch's own generator"):
        dt.fit(nn.Linear(6, 3), data)


def test_only_tf32_makes_matrix_products_coarser():
    matrix, errors = torch.randn(512, 512, device="cuda"), {}
    for precision in ("tf32", "fp32"):

        def note(trainer, precision=precision):
            errors[precision] = float((matrix @ matrix - matrix.double() @ matrix.double()).abs().max())

        dt.train(hooked(Plain, At(1, note)), precision=precision, max_steps=1)
    assert errors["fp32"] < 1e-3
    assert (errors["tf32"] > 1e-3) == torch.cuda.is_tf32_supported()
