"""Compiling changes neither the model's keys nor its type, and is done once."""

import io

import pytest
import torch
from support.estimators import Noisy, Plain, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, events, weights
from torch import nn
from torch._dynamo.utils import counters

import dtrain as dt


def test_a_sequential_model_is_compiled_and_comes_back_as_it_was(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, mode: compile_(function, backend="eager"))
    before, trainer = counters["stats"]["calls_captured"], dt.Trainer(Plain, compile=True, max_ep=1)
    assert_same(trainer.train(), dt.train(Plain, max_ep=1))
    assert counters["stats"]["calls_captured"] >= before + len(trainer.model)
    assert trainer.model._compiled_call_impl is None


@pytest.mark.slow
def test_a_changing_rate_compiles_nothing_again_and_keys_stay_plain():
    from torch._dynamo.utils import counters

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 3)

        def forward(self, x):
            return self.layer(x)

    graphs = {}

    class Count(dt.Hook):
        def post_step(self, trainer):
            graphs[trainer.step] = counters["stats"]["unique_graphs"]

    before, settings = counters["stats"]["unique_graphs"], {"batch_size": 10, "lr_curve": [["cos", 0, "rest"]]}
    data, models = (torch.randn(40, 6), torch.arange(40) % 3), [Net(), Net()]
    models[1].load_state_dict(models[0].state_dict())
    compiled = dt.fit(models[0], data, hooks=[Count()], compile=True, **settings)
    assert set(graphs.values()) == {before + 1}
    assert len({message["lr"] for message in events(compiled, "tb")}) > 5
    assert_same(compiled, dt.fit(models[1], data, **settings), 1e-6)


def test_saved_keys_have_no_wrapper_at_any_depth():
    class Wrapped(Noisy):
        def build_model(self):
            inner = nn.DataParallel(nn.Sequential(torch.compile(nn.Linear(6, 3), backend="eager")), device_ids=[])
            return torch.compile(nn.Sequential(inner), backend="eager")

    dt.train(hooked(Wrapped, stop_at(4)), model_dir="run")
    assert list(weights("run")) == ["0.0.weight", "0.0.bias"]
    assert_same(dt.train(Wrapped, model_dir="run"), dt.train(Wrapped))


def test_compiling_does_not_stay_on_the_model():
    model = nn.Linear(6, 3)
    before = set(vars(model))
    with torch.compiler.set_stance("force_eager"):
        dt.fit(model, points(20), compile=True, max_ep=1)
    assert set(vars(model)) == before
    torch.save(model, io.BytesIO())
