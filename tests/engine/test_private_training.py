"""Opacus's noise and batches cannot be guessed, and a run that has them is still exact."""

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from support.estimators import Plain, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, weights
from torch.utils.data import DataLoader, TensorDataset

import dtrain as dt


class Private(Plain):
    class Settings(Plain.Settings):
        noise: float = 1.0
        rate: float = 0.25

    def build_data(self):
        records = TensorDataset(*points(80, 0, torch.float64))
        poisson = UniformWithReplacementSampler(num_samples=80, sample_rate=self.ctx.rate)
        return dt.data.Data(DataLoader(records, batch_sampler=poisson))

    def build_optimizer(self):
        GradSampleModule(self.model)
        sgd = torch.optim.SGD(self.model.parameters(), 0.1)
        return DPOptimizer(sgd, noise_multiplier=self.ctx.noise, max_grad_norm=1, expected_batch_size=20)


def differ(**settings):
    first, second = (weights(dt.train(Private, max_steps=2, **settings))["0.weight"] for _ in range(2))
    return not first.allclose(second)


def test_by_default_neither_the_noise_nor_the_batches_repeat():
    assert differ(rate=1.0)
    assert differ(noise=0.0)


def test_a_seed_that_is_given_holds():
    assert not differ(random_seed=0)


def test_the_seed_that_a_runs_config_lists_is_not_given():
    config = dt.train(Private, max_steps=1).run_dir / "config.ini"
    assert differ(config=config)


def test_check_finds_a_private_run_exact():
    assert dt.Trainer(Private).check().findings[1][:2] == ("resume", True)


def test_a_resume_and_a_fork_go_on_with_the_secret_seed():
    dt.train(hooked(Private, stop_at(3)), model_dir="run")
    forked = dt.train(Private, fork_from="run", fork_at="2 steps")
    assert_same(dt.train(Private, model_dir="run"), forked)
