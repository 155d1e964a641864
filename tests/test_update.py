"""Mistakes in an own update, and apps that have its names already."""

import copy

import pytest
import torch
from support.estimators import Plain
from support.hooks import At, hooked
from support.methods import Sam
from support.run_folders import assert_same

import dtrain as dt

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("optimize", "message"),
    [
        (lambda self, batch: self.apply_gradients(), "no gradients to apply"),
        (lambda self, batch: (Plain.optimize(self, batch), self.apply_gradients()), "no gradients to apply"),
        (lambda self, batch: [*batch], "cannot be read"),
        (lambda self, batch: None, "must call compute_gradients"),
        (lambda self, batch: self.compute_gradients(batch, optimizer="g"), "gave no names"),
        (lambda self, batch: self.compute_gradients(batch, self.compute_gradients), "only inside optimize"),
        (lambda self, batch: self.compute_gradients(batch, torch.ones(())), "function of a pass"),
        (lambda self, batch: self.averaged_model, "average = ema"),
    ],
)
def test_a_mistake_in_optimize_is_named(optimize, message):
    with pytest.raises(dt.ConfigError, match=message):
        dt.train(type("App", (Plain,), {"optimize": optimize}))


def test_an_app_keeps_its_own_helpers_and_attributes_of_these_names(capsys):
    class Old(Plain):
        def build_model(self):
            assert not hasattr(self, "averaged_model")
            self.averaged_model, self.total_steps = "mine", 7
            return super().build_model()

        def optimize(self, x):
            return self.compute_gradients(x) + self.apply_gradients()

        def compute_gradients(self, x):
            return x

        def apply_gradients(self):
            return self.total_steps - 7

        def forward(self, inputs):
            return self.model(self.optimize(inputs))

    assert_same(dt.train(Old), dt.train(Plain))
    assert "does not call" not in "".join(capsys.readouterr())


def test_an_override_that_is_never_called_is_said(capsys):
    class App(Plain):
        def apply_gradients(self):
            raise AssertionError

    dt.train(App)
    assert "does not call App.apply_gradients" in "".join(capsys.readouterr())


def test_a_copy_of_the_estimator_does_not_take_the_engine_along():
    def look(trainer):
        assert copy.deepcopy(trainer.estimator).model is not trainer.model
        trainer.command("stop")

    assert dt.train(hooked(Sam, At(2, look))).step == 2


def test_clip_norm_is_refused_if_optimize_steps_the_optimizer_itself():
    class Direct(Plain):
        def optimize(self, batch):
            self.compute_gradients(batch)
            self.optimizer.step()

    assert_same(dt.train(Direct), dt.train(Plain), 1e-12)
    with pytest.raises(dt.ConfigError, match="clip_norm has no effect"):
        dt.train(Direct, clip_norm=0.1)


def test_a_forgotten_update_is_said(capsys):
    class Forgetful(Plain):
        def optimize(self, batch):
            self.compute_gradients(batch)

    dt.train(Forgetful)
    assert "".join(capsys.readouterr()).count("It has never called apply_gradients") == 1
    assert "Call apply_gradients" in str(dt.Trainer(Forgetful).check())
