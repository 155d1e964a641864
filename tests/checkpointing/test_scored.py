"""What validation has scored is what the user gets."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.devices import on_cpu
from support.estimators import Plain, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, weights
from torch import nn
from torch.optim.swa_utils import AveragedModel

import dtrain as dt

X, Y = points(21, 1, torch.float64)


def loss_of(model):
    return pytest.approx(F.cross_entropy(on_cpu(model)(X), Y).item())


class Taught(Plain):
    def build_model(self):
        model = super().build_model()
        self.teacher = AveragedModel(model).requires_grad_(False)
        return model

    def step(self, batch):
        self.teacher.update_parameters(self.model)
        return super().step(batch)

    def valid_step(self, batch):
        return F.cross_entropy(self.teacher(batch[0]), batch[1])


class TaughtBeside(Taught):
    def valid_step(self, batch):
        output = self.teacher(batch[0])
        apart = F.mse_loss(output, self.model(batch[0]))
        return dt.Step(F.cross_entropy(output, batch[1]), metrics={"apart": apart}, output=output, target=batch[1])


class Swap(dt.Hook):
    """Puts an average in the model for each validation."""

    def begin(self, trainer):
        self.mean = copy.deepcopy(trainer.model.state_dict())

    def pre_epoch(self, trainer):
        if trainer.phase == "valid":
            self.own = copy.deepcopy(trainer.model.state_dict())
            trainer.model.load_state_dict(self.mean)

    def post_epoch(self, trainer):
        if trainer.phase == "valid":
            trainer.model.load_state_dict(self.own)
        else:
            self.mean = {key: (self.mean[key] + value) / 2 for key, value in trainer.model.state_dict().items()}


class Keeping(dt.Hook):
    def begin(self, trainer):
        self.average = AveragedModel(trainer.model)

    def post_step(self, trainer):
        if trainer.phase == "train":
            self.average.update_parameters(trainer.model)


class KeptByHook(Plain):
    def build_hooks(self):
        self.keeping = Keeping()
        return [self.keeping]

    def valid_step(self, batch):
        return F.cross_entropy(self.keeping.average(batch[0]), batch[1])


class SwappingInStep(Taught):
    def valid_step(self, batch):
        own = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(self.teacher.module.state_dict())
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.model.load_state_dict(own)
        return loss


APPS = {app.__name__: lambda app=app: app for app in (Taught, TaughtBeside, KeptByHook, SwappingInStep)}
APPS["swapped by a hook"] = lambda: hooked(Plain, Swap())


@pytest.mark.parametrize("app", APPS.values(), ids=APPS)
def test_the_best_model_its_file_and_its_predictions_have_the_best_score(app):
    settings = {"best_metric": "loss"}
    dt.train(hooked(app(), stop_at(8)), model_dir="run", **settings)
    result = dt.train(app(), model_dir="run")
    assert_same(result, dt.train(app(), **settings))
    assert result.best["loss"] == loss_of(result.best_model) != loss_of(result.best_modules["model"])
    assert_same(weights(result, "best"), result.best_model.state_dict())
    assert dt.Trainer(app(), model_dir="run").predict(X).allclose(on_cpu(result.best_model)(X))
    assert dt.Trainer(app(), model_dir="run").validate() == result.best


def test_check_wants_no_gradient_for_an_average():
    class Unfrozen(Taught):
        def build_model(self):
            model = super().build_model()
            self.teacher.requires_grad_(True)
            return model

    assert "ok      gradients" in str(dt.Trainer(Unfrozen).check())


@pytest.mark.quick
def test_a_head_that_is_an_attribute_goes_with_the_model():
    class Headed(Plain):
        def build_model(self):
            self.head = nn.Linear(3, 3).double()
            return super().build_model()

        def forward(self, inputs):
            return self.head(self.model(inputs))

    result = dt.train(Headed, model_dir="run")
    assert result.best["loss"] == loss_of(nn.Sequential(result.best_model, result.best_modules["head"]))
    assert_same(torch.load("run/model_best.pt")["modules"]["head"], result.best_modules["head"].state_dict())
    assert dt.Trainer(Headed, init_from="run/model_best.pt", random_seed=5).validate() == result.best
