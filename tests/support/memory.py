"""Estimators whose activations take most of their memory, and one that pretends to run out of it on any device."""

import random

import torch
from torch import nn

import dtrain as dt
from support.estimators import Plain, points
from support.run_folders import events

WIDTH = 64


class Sequences(Plain):
    """A sample has 32 rows, each of which goes through the layers."""

    class Settings(Plain.Settings):
        samples: int = 128
        valid_samples: int = 64
        batch_size: int = 32
        max_ep: int = 2
        momentum: float = 0.9

    def build_model(self):
        return nn.Sequential(nn.Linear(6, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3)).double()

    def rows(self):
        return 32

    def forward(self, inputs):
        stretch = torch.linspace(0.5, 1.5, self.rows(), device=inputs.device, dtype=inputs.dtype)
        return self.model(inputs[:, None] * stretch[:, None]).mean(1)


class OneLongBatch(Sequences):
    """Step 7 alone needs eight times the memory."""

    def rows(self):
        return 256 if self.progress.step == 6 and self.model.training else 32


class Cramped(Plain):
    """Raises as a device would if a pass has more samples than `room`, from step `full_at` on."""

    class Settings(Plain.Settings):
        samples: int = 64
        batch_size: int = 16
        valid_samples: int = 32
        max_ep: int = 2
        room: int = 5
        valid_room: int = 99
        full_at: int = 6
        full_ranks: list[int] = [0, 1]  # noqa: RUF012
        in_backward: bool = False

    def is_full(self, inputs):
        ctx = self.ctx
        room = ctx.room if self.model.training else ctx.valid_room
        return len(inputs) > room and self.progress.step >= ctx.full_at and dt.rank() in ctx.full_ranks

    def forward(self, inputs):
        ctx = self.ctx
        is_full = self.is_full(inputs)
        hidden = self.model[0](inputs)
        if is_full and ctx.in_backward:  # by then the last layers have their gradients
            hidden.register_hook(run_out)
        output = self.model[1:](hidden)
        return run_out() if is_full and not ctx.in_backward else output


class Stateful(Cramped):
    """BatchNorm, dropout, a counter and Python's generator, each of which a failed attempt moves."""

    calls = 0

    def build_data(self):
        return dt.data.Data(points(self.ctx.samples), points(self.ctx.valid_samples, 1))

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Dropout(0.3), nn.Linear(12, 3))

    def forward(self, inputs):
        self.calls += self.model.training
        return super().forward(inputs * (1 + random.random() / (1 + self.calls)))


def run_out(*_):
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")


def divisions(run):
    """The recorded divisions, each as its action, its step and its passes."""
    return [(ack["a"], ack["s"], ack["val"]) for ack in events(run, "ack") if ack["a"].startswith("divide")]


def rollbacks(run):
    return [(ack["left"], ack["s"]) for ack in events(run, "ack") if ack["a"] == "rollback"]
