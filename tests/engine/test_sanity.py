"""An estimator that would be misread is refused, with the cause."""

import pytest
import torch
import torch.nn.functional as F
from support.estimators import Plain
from support.hooks import At
from support.linear_fit import X, Y
from support.run_folders import assert_same
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


class Callback(dt.Hook):
    def on_epoch_end(self, trainer):
        pass


def remove_group(trainer):
    trainer.optimizer.param_groups.pop()


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"validation_step": Plain.step}, "never calls Odd.validation_step. Did you mean valid_step"),
        ({"build_optimiser": Plain.build_optimizer}, "Did you mean build_optimizer"),
        ({"build_hooks": lambda _: [Callback()]}, "never calls Callback.on_epoch_end"),
        ({"step": lambda self, batch, index: None}, r"must take \(self, batch\)"),
        ({"step": lambda self, batch: None}, "returned None for every batch"),
        ({"step": lambda self, batch: torch.ones(())}, "has no gradient"),
        ({"step": lambda s, b: dt.Step(loss := Plain.step(s, b).loss, metrics={"loss": loss})}, "'loss' is taken"),
        ({"step": lambda self, batch: Plain.step(self, batch).loss}, "metrics = f1: it needs a step that returns"),
        ({"build_hooks": lambda _: [At(2, remove_group)]}, "removed in mid-run"),
        ({"build_model": lambda _: None}, "build_model must return Module, not NoneType"),
        ({"Settings": type("Settings", (), {})}, "must be a subclass"),
    ],
)
def test_an_estimator_that_would_be_misread_is_refused(members, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(type("Odd", (Plain,), members), metrics="f1")


def test_settings_that_the_users_own_parts_ignore_are_named(capsys):
    model = nn.Linear(6, 3)
    own = {"optimizer": torch.optim.Adam(model.parameters()), "loss": nn.CrossEntropyLoss()}
    dt.fit(model, (X, Y), **own, optim="Adam")
    assert not capsys.readouterr().err
    dt.fit(model, (X, Y), **own, lr_groups={"bias": 2}, label_smoothing=0.1, lr_curve=[["warmup", 500]])
    warnings = capsys.readouterr().err
    for warning in ("lr_groups does not reach the optimizer", "label_smoothing does not reach the loss", "warm-up"):
        assert warning in warnings


def adversarial(slope_of):
    class Adversarial(Plain):
        def step(self, batch):
            shift = torch.zeros_like(batch[0], requires_grad=True)
            slope = slope_of(self, F.cross_entropy(self.model(batch[0] + shift), batch[1]), shift)
            return F.cross_entropy(self.model(batch[0] + 0.1 * slope.sign()), batch[1])

        def valid_step(self, batch):
            return super().step(batch)

    return Adversarial


@pytest.mark.medium
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(("owner", "to_none"), [("model", True), ("optimizer", True), ("model", False)])
def test_a_backward_pass_that_step_clears_away_is_harmless(owner, to_none, accumulate):
    def by_backward(estimator, loss, shift):
        loss.backward()
        getattr(estimator, owner).zero_grad(to_none)
        return shift.grad

    expected = dt.train(adversarial(lambda _, loss, shift: torch.autograd.grad(loss, shift)[0]), max_ep=1)
    assert_same(dt.train(adversarial(by_backward), accumulate=accumulate, max_ep=1), expected, 1e-12)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_backward_pass_that_step_leaves_in_the_weights_is_refused(accumulate):
    trainer = dt.Trainer(adversarial(lambda _, loss, shift: loss.backward() or shift.grad), accumulate=accumulate)
    for work in (trainer.train, trainer.check):
        with pytest.raises(dt.ConfigError, match="step has called backward"):
            work()
