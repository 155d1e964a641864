"""What an estimator may override, and which of its modules are trained."""

import pytest
import torch
import torch.nn.functional as F
from support.estimators import Noisy, Plain, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


def test_each_part_of_a_classifier_can_be_overridden():
    class Binary(Plain):
        def forward(self, inputs):
            return self.model(inputs)[:, 0].sigmoid()

        def criterion(self, output, target):
            return F.binary_cross_entropy(output, (target == 1).double())

        def pred(self, output):
            return torch.ones_like(output).long()

    class Own(Binary):
        def metric(self, output, target):
            return super().metric(output, target) | {"ones": (target == 1).double().mean()}

    ones = (points(21, 1, torch.float64)[1] == 1).double().mean().item()
    assert dt.train(Binary).valid["top1"] == pytest.approx(ones)
    assert [dt.train(Own).valid[name] for name in ("top1", "ones")] == pytest.approx([ones, ones])


def test_every_module_and_parameter_of_the_estimator_is_trained_and_lazy_layers_get_their_shapes():
    class Extra(Noisy):
        def build_model(self):
            self.heads = [nn.Linear(4, 3)]
            self.temperature = nn.Parameter(torch.ones(()))
            return nn.LazyLinear(4)

        def forward(self, inputs):
            return self.heads[0](self.model(inputs)) * self.temperature

    unbroken, resumed = dt.Trainer(Extra), dt.Trainer(Extra, model_dir="run", schedule=[["8 steps", "stop"]])
    for trainer in (unbroken, resumed, resumed):
        trainer.train()
    assert unbroken.estimator.temperature.item() != 1
    assert_same(unbroken.estimator.named_parameters(), resumed.estimator.named_parameters())


@pytest.mark.medium
def test_modules_whose_names_would_collide_or_that_lie_deeper_are_all_trained_and_saved():
    class Heads(Noisy):
        def build_model(self):
            self.head, self.head1 = [nn.Linear(3, 3), nn.Linear(3, 3)], nn.Linear(3, 3)
            self.towers = {"left": [nn.Linear(3, 3)]}
            self.first = [layer.weight.detach().clone() for layer in self.chain()]
            return super().build_model()

        def chain(self):
            return nn.Sequential(*self.head, self.head1, *self.towers["left"])

        def forward(self, inputs):
            return self.chain()(self.model(inputs))

    (trainer := dt.Trainer(Heads)).train()
    app = trainer.estimator
    assert not any(layer.weight.equal(first) for layer, first in zip(app.chain(), app.first, strict=True))
    dt.train(hooked(Heads, stop_at(8)), model_dir="run")
    assert_same(dt.train(Heads, model_dir="run"), trainer.run_dir)


def test_lazy_layers_get_their_shapes_with_named_optimizers():
    class Two(Noisy):
        def build_model(self):
            return {"a": nn.LazyLinear(3), "b": nn.LazyLinear(3)}

        def build_optimizer(self):
            return {name: dt.optim.build(part, self.ctx) for name, part in self.model.items()}

        def step(self, batch, name):
            return nn.functional.cross_entropy(self.model[name](batch[0]), batch[1])

    first, *_, last = dt.train(Two).history
    assert all(last["train"][name] < first["train"][name] for name in ("loss", "b_loss"))
