"""Starting from trained weights, and freezing some of them."""

from pathlib import Path

import pytest
import torch
from support.estimators import Noisy
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, weights
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


class NewHead(Noisy):
    def build_model(self):
        model = super().build_model()
        model[4] = nn.Linear(12, 5)
        return model


@pytest.mark.medium
@pytest.mark.parametrize("source", ["first", "first/model_best.pt", "wrapped.pt", "first.safetensors"])
def test_a_new_head_on_frozen_weights_and_statistics(source, capsys):
    from safetensors.torch import save_file

    first = weights(dt.train(Noisy, model_dir="first"), "best")
    torch.save({"state_dict": {f"module.{key}": value for key, value in first.items()}}, "wrapped.pt")
    save_file(first, "first.safetensors")
    tuned = weights(dt.train(NewHead, init_from=source, freeze=["0", "1"]))
    assert "Not loaded, as the source lacks them or has another shape: 4.weight, 4.bias." in capsys.readouterr().err
    assert "Not loaded" in next(Path("runs").glob("*/log.txt")).read_text()
    assert_same(*({key: value for key, value in state.items() if key[0] != "4"} for state in (tuned, first)))


def test_a_resume_does_not_need_the_first_weights():
    torch.save(Noisy.build_model(None).state_dict(), "start.pt")
    unbroken = dt.train(Noisy, init_from="start.pt")
    dt.train(hooked(Noisy, stop_at(3)), init_from="start.pt", model_dir="run")
    torch.save({"other": torch.ones(1)}, "start.pt")
    assert_same(dt.train(Noisy, init_from="start.pt", model_dir="run"), unbroken)
    with pytest.raises(dt.ConfigError, match=r"none of its tensors \(other\) fits"):
        dt.train(Noisy, init_from="start.pt")


@pytest.mark.parametrize("settings", [{"freeze": "layer"}, {"lr_groups": {"9": 2}}, {"init_from": "absent.pt"}])
def test_a_name_that_matches_nothing_is_refused(settings):
    with pytest.raises(dt.ConfigError, match=next(iter(settings))):
        dt.train(Noisy, **settings)


def test_groups_have_their_own_rates_and_no_decay_on_norms_and_biases():
    settings = {"lr_groups": {"0": 0.1, "0.bias": 3}, "decay_norms": False, "weight_decay": 0.01}
    trainer = dt.Trainer(Noisy, schedule=[[1, "scale", 2], [1, "set", "weight_decay", 0.5]], **settings)
    trainer.train()
    groups = {param: group for group in trainer.optimizer.param_groups for param in group["params"]}
    found = {name: (groups[p]["lr"], groups[p]["weight_decay"]) for name, p in trainer.model.named_parameters()}
    expected = {"0.weight": (0.01, 0.5), "0.bias": (0.3, 0), "4.weight": (0.1, 0.5)}
    assert found == {name: pytest.approx(expected.get(name, (0.1, 0))) for name in found}


def test_layers_that_a_hook_thaws_stay_thawed_after_a_resume():
    class Thaw(dt.Hook):
        def pre_epoch(self, trainer):
            if (trainer.phase, trainer.epoch) == ("train", 1):
                trainer.model.requires_grad_(True)

    with dt.ctx(freeze=["0", "1"]):
        dt.train(hooked(Noisy, Thaw(), stop_at(8)), model_dir="run")
        assert_same(dt.train(hooked(Noisy, Thaw()), model_dir="run"), dt.train(hooked(Noisy, Thaw())))
        assert not weights("run")["0.weight"].equal(weights(dt.train(Noisy))["0.weight"])


def test_a_frozen_teacher_stays_in_eval_mode_and_init_from_says_if_it_has_no_weights_for_it(capsys):
    class Student(Noisy):
        def build_model(self):
            self.teacher = super().build_model().requires_grad_(False)
            return super().build_model()

        def forward(self, inputs):
            assert not any(layer.training for layer in self.teacher.modules())
            return self.model(inputs) - self.teacher(inputs)

    assert dt.train(Student, init_from=dt.train(Noisy).run_dir).state == "finished"
    assert capsys.readouterr().out.count("init_from has no weights for self.teacher.") == 1
