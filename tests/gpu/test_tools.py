import json
from pathlib import Path

import pytest
import torch
from support.digit_images import write_cifar
from support.estimators import Noisy, points
from support.repository import ROOT, app
from support.run_folders import assert_same

import dtrain as dt
from dtrain.tools import tune

pytestmark = pytest.mark.gpu


@pytest.fixture
def mnist():
    return dt.Trainer(app("mnist").MnistEstimator, max_steps=40, lr_initial=0.05)


def test_predict_and_an_exported_program_give_the_validation_accuracy_on_the_cpu(mnist):
    top1 = mnist.train().valid["top1"]
    pixels, labels = dt.data.Mnist().valid.tensors
    for scores in (mnist.predict("valid"), torch.export.load(mnist.export("model.pt2")).module()(pixels.float())):
        assert scores.is_cpu
        assert (scores.argmax(1) == labels).float().mean() == pytest.approx(top1, abs=2e-3)
    assert top1 > 0.5


def test_the_best_model_takes_inputs_on_the_device():
    trainer = dt.Trainer(Noisy)
    x, _ = points(21, 1)
    assert trainer.train().best_model.eval()(x.cuda()).cpu().allclose(trainer.predict(x), atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("config", ["cifar10.ini", "cifar10_fast.ini"])
def test_a_convolutional_network_passes_the_check_and_takes_accumulate(tmp_path, config, precision):
    write_cifar(tmp_path, 100)
    with dt.ctx(data_dir=".", batch_size=64, precision=precision, deterministic=True):
        estimator, config = app("cifar10").Cifar10Estimator, ROOT / "configs" / config
        report = dt.Trainer(estimator, config).check()
        assert report, str(report)
        assert dt.train(estimator, config, accumulate=2, max_steps=5).state == "finished"


def test_a_profile_has_the_devices_kernels(mnist):
    print(mnist.profile(5))
    trace = json.loads(Path("profile/trace-rank0.json").read_text())["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in trace)


def test_find_lr_suggests_a_rate_that_trains(mnist):
    rate = mnist.find_lr().suggestion
    assert dt.train(app("mnist").MnistEstimator, lr_initial=rate, max_ep=1).valid["top1"] > 0.8


def test_tune_times_each_choice_that_needs_no_compiler(mnist, monkeypatch, capsys):
    every = tune.candidates
    monkeypatch.setattr(tune, "candidates", lambda estimator: (c for c in every(estimator) if "compile" not in c))
    assert mnist.tune().file.exists()
    printed = "".join(capsys.readouterr())
    assert "precision = bf16" in printed
    assert "cannot run" not in printed


def test_trials_side_by_side_are_ordinary_runs():
    study = dt.sweep(Noisy, {"lr_initial": [0.001, 0.1]}, jobs=2, device="cuda")
    assert len(study.table) == 2
    for row in study.table:
        assert_same(row["run_dir"], dt.train(Noisy, lr_initial=row["lr_initial"]))
