"""Small estimators, and the points that they learn."""

import math
import random

import numpy as np
import torch
from torch import nn

import dtrain as dt
from support.devices import DEVICE


def points(count, seed=0, dtype=torch.float32):
    """Three classes that a small model can learn."""
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return x, (x[:, 0] > 0).long() + (x[:, 1] > 0.5).long()


def jitter(batch, draws):
    return batch[0] + 0.1 * draws.normal(batch[0].shape[1]), batch[1]


class Plain(dt.ClassEstimator):
    """float64, with no randomness in the model: the result may not depend on how a batch is divided."""

    class Settings(dt.Settings):
        samples: int = 53
        valid_samples: int = 21
        batch_size: int = 10
        max_ep: int = 3
        lr_initial: float = 0.05
        device: str = DEVICE

    def build_data(self):
        train, valid = points(self.ctx.samples, 0, torch.float64), points(self.ctx.valid_samples, 1, torch.float64)
        return dt.data.Data(train, valid, augment=jitter)

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)).double()


class Noisy(Plain):
    """Shuffling, augmentation, dropout and BatchNorm: all that an exact resume has to get right."""

    def build_data(self):
        return dt.data.Data(points(self.ctx.samples), points(self.ctx.valid_samples, 1), augment=jitter)

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3), nn.Linear(12, 3))


class Wide(Plain):
    """Its middle layer is large enough for oneDNN."""

    class Settings(Plain.Settings):
        samples: int = 150
        batch_size: int = 67
        matmul: str = "onednn"

    def build_data(self):
        return dt.data.Data(points(self.ctx.samples), points(self.ctx.valid_samples, 1))

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 600), nn.Tanh(), nn.Linear(600, 500), nn.Tanh(), nn.Linear(500, 3))


class Tokens(Plain):
    """Each sample has another number of tokens, and some have none."""

    def step(self, batch):
        x, y = batch
        counted = x[:, :4] > 0.3
        each = (self.model(x).sum(1, keepdim=True) * x[:, :4] - y[:, None]) ** 2
        return dt.Step((each * counted).sum() / counted.sum().clamp(min=1), counted.sum())


class Weighted(Plain):
    def build_criterion(self):
        return nn.CrossEntropyLoss(torch.tensor([1, 5, 0.2], dtype=torch.float64), ignore_index=1)


class Poisoned(Plain):
    def step(self, batch):
        step = super().step(batch)
        return step.loss * math.nan if self.progress.step == 8 else step


def shake(x):
    return x + 0.1 * torch.randn(6, device=x.device) * np.random.rand() * random.random()


class Loaded(Noisy):
    """A Dataset with a per-sample transform, and a step that draws from every global stream."""

    def build_data(self):
        return dt.data.Data(list(zip(*points(self.ctx.samples), strict=True)), points(21, 1), transform=shake)

    def forward(self, inputs):
        return self.model(shake(inputs))

    def build_hooks(self):
        return [dt.Plateau(patience=1, factor=0.5, threshold=0.3)]
