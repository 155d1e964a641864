"""A block that runs again in the backward pass draws what it drew the first time, and its changes count once."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.estimators import Plain
from support.run_folders import assert_same
from torch import nn

import dtrain as dt

GLOBAL = np.random.default_rng()


def made_late(block, _):
    if not hasattr(block, "late"):
        block.late = random.Random(0)
    return block.late.random()


def counted(block, _):
    block.calls += 1
    return 1 / block.calls


DRAWS = {
    "python": lambda *_: random.random(),
    "numpy": lambda *_: np.random.randn(),
    "torch": lambda *_: torch.rand(()),
    "own": lambda block, _: torch.rand((), generator=block.generator),
    "in a helper": lambda block, _: block.helper.generator.random(),
    "given": lambda _, generator: generator.random(),
    "global": lambda *_: GLOBAL.random(),
    "made late": made_late,
    "counted": counted,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_weights_are_those_without_checkpointing(draw):
    class Block(nn.Linear):
        def __init__(self):
            super().__init__(6, 6, dtype=torch.float64)
            self.generator, self.helper = torch.Generator(), SimpleNamespace(generator=np.random.default_rng(0))
            self.calls = 0

        def forward(self, *, x, generator):
            return x + torch.tanh(super().forward(x) * draw(self, generator))

    class Deep(Plain):
        def build_model(self):
            GLOBAL.bit_generator.state, self.generator = np.random.PCG64(0).state, random.Random(0)
            return nn.ModuleList([Block(), Block()])

        def forward(self, x):
            for block in self.model:
                x = block(x=x, generator=self.generator)
            return x

    assert_same(dt.train(Deep, checkpoint_activations=True, max_ep=1), dt.train(Deep, max_ep=1))


def test_blocks_with_and_without_buffers_can_be_compiled(monkeypatch):
    class Mixed(Plain):
        def build_model(self):
            norms = nn.BatchNorm1d(6), nn.Identity()
            return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), norm, nn.Tanh()) for norm in norms)).double()

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend="aot_eager"))
    with dt.ctx(max_steps=3):
        assert_same(dt.train(Mixed, checkpoint_activations=True, compile=True), dt.train(Mixed), 1e-12)
