"""Training with a user's own optimizers and schedulers, in a plain loop and in dtrain."""

import torch
import torch.nn.functional as F

import dtrain as dt
from support.estimators import Plain
from support.hooks import by_hand, hooked, stop_at
from support.run_folders import assert_same


def plain_loop(make, after_step=lambda _: None, after_epoch=lambda _: None):
    """`make` gives the optimizers for a model, and anything to step after them. Returns the model and that."""
    with dt.ctx(**dt.Trainer(Plain).ctx):
        data = Plain().build_data()
    torch.manual_seed(0)
    optimizers, extra = make(model := Plain.build_model(None))
    for epoch in range(3):
        for batch in data.train.read(epoch):
            model.zero_grad()
            F.cross_entropy(model(batch.passes[0][0][0]), batch.passes[0][0][1]).backward()
            for optimizer in optimizers:
                optimizer.step()
            after_step(extra)
        after_epoch(extra)
    return model, extra


def with_optimizer(make, base=Plain):
    class Own(base):
        class Settings(dt.Settings):
            samples: int = 53
            valid_samples: int = 21
            batch_size: int = 10
            max_ep: int = 3

        def build_optimizer(self):
            optimizers, self.scheduler = make(self.model)
            return optimizers if len(optimizers) > 1 else optimizers[0]

    return Own


def assert_resumes(estimator, **settings):
    for step in (6, 8):
        dt.train(hooked(estimator, stop_at(step)), model_dir="run", **settings)
    assert_same(
        dt.train(hooked(estimator, by_hand(10, "validate", "save")), model_dir="run"), dt.train(estimator, **settings)
    )
