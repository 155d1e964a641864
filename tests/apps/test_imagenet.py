import runpy

import pytest
import timm
import torch
import torchvision
from support.digit_images import write_folders
from support.hooks import hooked, stop_at
from support.repository import ROOT
from support.run_folders import assert_same, weights

import dtrain as dt

APP = runpy.run_path(str(ROOT / "apps/imagenet.py"))
Estimator = APP["ImageNetEstimator"]


@pytest.fixture(autouse=True)
def images(tmp_path):
    return write_folders(tmp_path / "images", {0: 10, 1: 10, 4: 10})


def train(config=None, estimator=Estimator, **settings):
    small = {"data_dir": "images", "image_size": 32, "batch_size": 9, "num_workers": 0, "precision": "fp32"}
    return dt.train(estimator, config and ROOT / "configs" / config, **small | settings)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """timm/test_resnet has these weights to download, and a normalisation other than ImageNet's."""
    state = timm.create_model("test_resnet").state_dict()
    torch.save(state := {key: value + 1 if "bias" in key else value for key, value in state.items()}, "published.pt")
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: torch.load("published.pt"))
    return state


@pytest.mark.slow
def test_learns(tmp_path):
    write_folders(tmp_path / "split/train", {0: 60, 1: 60, 4: 60})
    write_folders(tmp_path / "split/val", {0: 20, 1: 20, 4: 20}, skip=60)
    settings = {"data_dir": "split", "min_crop": 0.7, "batch_size": 18, "max_ep": 6, "validate_ep": 0}
    result = train(
        "finetune.ini", model_name="timm/test_resnet", pretrained=False, freeze=[], lr_initial=3e-3, **settings
    )
    assert result.valid["top1"] > 0.8


def test_resumes_exactly_even_with_other_loader_workers():
    settings = {"model_name": "shufflenet_v2_x0_5", "max_ep": 2}
    stopped = train("imagenet.ini", hooked(Estimator, stop_at(2)), model_dir="run", num_workers=2, **settings)
    assert stopped.state == "stopped"
    assert_same(train("imagenet.ini", model_dir="run", **settings), train("imagenet.ini", **settings))


def test_a_timm_model_gets_a_new_head_and_its_own_normalisation_and_is_fetched_once(tmp_path, published, capsys):
    settings = {"model_name": "timm/test_resnet", "model_dir": "run", "max_ep": 1}
    train("finetune.ini", hooked(Estimator, stop_at(1)), **settings)
    assert "another shape: fc.weight, fc.bias." in " ".join("".join(capsys.readouterr()).split())
    (tmp_path / "published.pt").unlink()
    trained = weights(train("finetune.ini", **settings))
    assert trained["fc.bias"].shape == (3,)
    for key in ("conv1.0.weight", "bn1.bias", "bn1.running_mean"):
        assert torch.equal(trained[key], published[key])
    assert not torch.equal(trained["layer2.0.bn1.running_mean"], published["layer2.0.bn1.running_mean"])
    about = torch.load("run/model_latest.pt")["model_params"]["data"]
    assert (about["mean"], about["resize"], about["shape"]) == ([127.5] * 3, 33, [3, 32, 32])


def test_a_torchvision_model_gets_a_new_head(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    name = "shufflenet_v2_x0_5"
    state = {key: value + 1 for key, value in torchvision.models.get_model(name).state_dict().items()}
    (cache := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(state, cache / torchvision.models.get_model_weights(name).DEFAULT.url.rpartition("/")[2])
    trained = weights(train(model_name=name, pretrained=True, freeze=["stage4"], max_steps=1))
    assert torch.equal(trained["stage4.0.branch1.0.weight"], state["stage4.0.branch1.0.weight"])
    assert trained["fc.bias"].shape == (3,)


def test_weights_that_cannot_be_fetched_are_a_clear_error(tmp_path, published):
    (tmp_path / "published.pt").unlink()
    with pytest.raises(dt.ConfigError, match=r"timm/test_resnet could not be fetched.*init_from"):
        train(model_name="timm/test_resnet", pretrained=True)


@pytest.mark.parametrize(("source", "name"), [("Timm", "timm/test_vit"), ("Torchvision", "vit_b_32")])
def test_a_transformer_takes_another_image_size(source, name):
    with torch.device("meta"):
        assert APP[source](name).build(64, 3)(torch.empty(2, 3, 64, 64)).shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("resnet5O", "mean resnet50"), ("timm/resnet18.a1_in1", "mean timm/resnet18.a1_in1k"), ("beit", "timm/beit")],
)
def test_an_unknown_model_gets_a_suggestion(name, hint):
    with pytest.raises(dt.ConfigError, match=hint):
        train(model_name=name)
