import runpy

import pytest
import torch
from support.digit_images import write_cifar
from support.hooks import hooked, stop_at
from support.repository import ROOT, app
from support.run_folders import assert_same
from torch import nn

import dtrain as dt

APP = runpy.run_path(str(ROOT / "apps/cifar10.py"))
Estimator = APP["Cifar10Estimator"]


def train(config, estimator=Estimator, **settings):
    return dt.train(estimator, ROOT / "configs" / config, data_dir=".", precision="fp32", **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("cifar10.ini", {"widths": [8, 16, 32], "blocks": 1, "max_ep": 6, "lr_curve": [["cos", 0, "rest"]]}),
        ("cifar10_cpu.ini", {"widths": [16, 32, 32], "max_ep": 2}),
        ("cifar10_fast.ini", {"widths": [16, 32, 32], "max_ep": 2}),
    ],
)
def test_each_recipe_learns_in_miniature(tmp_path, config, settings):
    write_cifar(tmp_path, 200)
    assert train(config, batch_size=50, **settings).valid["top1"] > 0.5  # guessing gives 0.1


@pytest.mark.parametrize("config", ["cifar10.ini", "cifar10_cpu.ini"])
def test_resumes_exactly_with_every_augmentation(tmp_path, config):
    write_cifar(tmp_path, 10)
    settings = {"widths": [4, 8], "blocks": 1, "crop": 2, "cutout": 8, "mixup": 0.4, "batch_size": 16, "max_ep": 2}
    assert train(config, hooked(Estimator, stop_at(3)), model_dir="run", **settings).state == "stopped"
    assert_same(train(config, model_dir="run", **settings), train(config, **settings))


def test_resnet_20_has_the_published_size():
    assert sum(param.numel() for param in APP["ResNet"]([16, 32, 64], 3, 10).parameters()) == 269_722


def test_with_mirror_the_model_itself_scores_both_sides_alike():
    images, model = torch.randn(2, 3, 32, 32), APP["QuickNet"]([8], True, 10)
    assert not torch.equal(model(images), model(images.flip(3)))
    assert torch.equal(model.eval()(images), model(images.flip(3)))


def test_the_quick_nets_pool_equals_the_adaptive_one():
    images = torch.randn(2, 3, 5, 4)
    assert torch.equal(app("cifar10").GlobalMaxPool()(images), nn.AdaptiveMaxPool2d(1)(images))
