"""Which steps may be divided, as the rehearsal at the start tells."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import Plain, assert_same, hooked, points

import dtrain as dt
from dtrain.engine import coupling


class NoisyPairs(Plain):
    def step(self, batch):
        left, right = (F.normalize(self.model(batch[0] + torch.randn_like(batch[0]))) for _ in range(2))
        return F.cross_entropy(left @ right.T, torch.arange(len(left)))


class NamedPairs(NoisyPairs):
    def build_data(self):
        return dt.data.Data([(row, f"id{number}") for number, row in enumerate(points(40, 0, torch.float64)[0])])


class Uncounted(Plain):
    """At first all its samples have the same loss, as a new language model's tokens have."""

    def step(self, batch):
        scores = F.dropout(self.model(batch[0]), 0.1, self.model.training)
        return F.cross_entropy(scores - scores.detach(), batch[1], ignore_index=0)


class Queue(Plain):
    def build_model(self):
        model = super().build_model()
        self.key = copy.deepcopy(model).requires_grad_(False)
        model.register_buffer("queue", torch.randn(20, 3, dtype=torch.float64))
        return model

    def step(self, batch):
        loss = (self.model(batch[0]) @ self.model.queue.T).logsumexp(1).mean()
        if self.model.training:
            for param, key in zip(self.model.parameters(), self.key.parameters(), strict=True):
                key.data.mul_(0.9).add_(param.data, alpha=0.2)
            self.model.queue = torch.cat([self.key(batch[0]), self.model.queue])[:20]
        return loss


class Forcing(Plain):
    ratio = 1.0

    def step(self, batch):
        self.ratio *= 0.9 if self.model.training else 1
        return super().step(batch).loss * (self.ratio + random.random())


class Drawing(Plain):
    """Random in every way, with each sample on its own."""

    def build_model(self):
        return nn.Sequential(nn.Dropout(), nn.BatchNorm1d(6), nn.AlphaDropout(), *super().build_model()).double()

    def step(self, batch):
        inputs = torch.distributions.Normal(batch[0], 1).sample() * torch.randint(1, 9, (len(batch[0]), 1))
        return F.cross_entropy(F.gumbel_softmax(self.model(inputs * torch.rand_like(inputs))), batch[1])


class DrawingInNumpy(Drawing):
    def step(self, batch):
        return super().step((batch[0] + torch.from_numpy(np.random.randn(*batch[0].shape)), batch[1]))


class Diffusing(Plain):
    """Its generators are its own, and one lies in an object."""

    def build_model(self):
        self.levels, self.noise = np.random.default_rng(0), SimpleNamespace(generator=torch.Generator())
        return super().build_model()

    def step(self, batch):
        level = torch.from_numpy(self.levels.uniform(0, 9, (len(batch[0]), 1)))
        noise = torch.randn(batch[0].shape, generator=self.noise.generator)
        return (self.model(batch[0] + level * noise) - level).square().mean()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("app", "cause"),
    [
        (NoisyPairs, "and of their parts"),
        (NamedPairs, "and of their parts"),
        (Uncounted, "with a gradient that is"),
        (Queue, "through self.model.queue"),
        (Forcing, "through self.ratio"),
    ],
)
def test_accumulate_is_refused(app, cause, seed):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(app, accumulate=2, batch_size=16, random_seed=seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("app", [Drawing, DrawingInNumpy, Diffusing])
def test_a_random_step_is_not_refused(app, seed):
    assert dt.train(app, accumulate=2, max_ep=1, random_seed=seed).state == "finished"


def test_own_generators_pass_the_check_and_draw_the_same_in_each_validation():
    assert dt.Trainer(Diffusing).check()
    trainer = dt.Trainer(Diffusing, lr_initial=0)
    history = trainer.train().history
    assert {row["valid"]["loss"] for row in history} == {trainer.validate()["loss"]}
    assert len({row["train"]["loss"] for row in history}) == 3
    assert_same(dt.train(Diffusing), dt.train(Diffusing, validate_ep=0))


@pytest.mark.parametrize(("app", "refused"), [(Queue, True), (Forcing, False)])
def test_ranks_are_refused_a_state_that_is_made_from_their_samples_and_a_rehearsal_leaves_no_trace(app, refused):
    class Rehearsing(dt.Hook):
        def pre_step(self, trainer):
            if trainer.phase == "train" and trainer.step == 3:
                refusals.append(coupling.examine(trainer.estimator).refusal(ranks=2, passes=1))

    refusals = []
    assert_same(dt.train(hooked(app, Rehearsing())), dt.train(app))
    assert ["each rank would keep another" in refusal for refusal in refusals] == [refused]


def test_the_rounding_of_frozen_16_bit_weights_is_not_taken_for_coupling():
    class Rounding(torch.autograd.Function):
        """As a GPU's kernels for 16 bits, which differ with the size of the batch."""

        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * (1 + len(grad) / 500))

    class Adapted(Plain):
        def build_model(self):
            self.base = torch.nn.Linear(2, 2).bfloat16().requires_grad_(False)
            return super().build_model()

        def forward(self, inputs):
            return Rounding.apply(self.model(inputs))

    assert dt.train(Adapted, accumulate=2, max_ep=1).state == "finished"
