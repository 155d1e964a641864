"""Compiling the model changes neither its keys nor its type."""

import io
import random

import numpy as np
import pytest
import torch
from support.compiling import Counted, forget_compiled_code
from support.estimators import Noisy, Plain
from support.hooks import At, hooked, stop_at
from support.run_folders import assert_same, weights
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import exc

import dtrain as dt
from dtrain.compiling import limits
from dtrain.utils import private


class Reading(Plain):
    def step(self, batch):
        step = super().step(batch)
        return step if step.loss > 0 else None


def test_a_sequential_model_is_compiled_and_comes_back_as_it_was(counts, capsys):
    before, trainer = counters["stats"]["calls_captured"], dt.Trainer(Reading, compile=True, max_ep=1)
    assert_same(trainer.train(), dt.train(Reading, max_ep=1), 1e-12)
    assert counters["stats"]["calls_captured"] >= before + len(trainer.model)
    assert "_compiled_call_impl" not in vars(trainer.model)
    assert "cannot be saved" not in "".join(capsys.readouterr())
    torch.save(trainer.model, io.BytesIO())


class Jittering(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.rng = random.Random(0)

    def forward(self, x):
        return super().forward(x) * self.rng.random() * torch.as_tensor(np.random.rand(3), device=x.device)


def test_a_model_draws_what_it_draws_in_eager_mode(counts):
    class Drawing(Reading):
        def build_model(self):
            return Jittering().double()

    assert_same(dt.train(Drawing, compile=True, max_ep=1), dt.train(Drawing, max_ep=1), 1e-12)


def test_a_call_is_not_made_twice_if_the_compiler_fails_after_a_graph_break(counts, capsys, monkeypatch):
    class Breaking(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            print(end="")
            return super().forward(x) / self.calls

    class App(Reading):
        def build_model(self):
            return Breaking(6, 3).double()

    def fail(*_):
        raise exc.InductorError(exc.InvalidCxxCompiler(), None)

    with monkeypatch.context() as patch:  # which has to end before the patch of `counts` does
        patch.setattr(private, "compile_with_inductor", fail)
        assert_same(dt.train(App, compile=True, max_ep=1), dt.train(App, max_ep=1), 1e-12)
    assert "".join(capsys.readouterr()).count("this machine has no compiler") == 1


def test_a_layers_first_hook_is_obeyed(counts):
    def train(on):
        add = At(3, lambda trainer: trainer.model[0].register_forward_hook(lambda _, given, output: 2 * output))
        return dt.train(hooked(Reading, add), compile=on, max_ep=1)

    assert_same(train(True), train(False), 1e-12)


@pytest.mark.parametrize("stop", [3, 6])
def test_a_model_that_keeps_changing_turns_eager_at_the_same_step_after_a_resume(counts, monkeypatch, stop):
    class Counting(Counted):
        compiled_calls = 0

        def forward(self, x):
            self.compiled_calls += torch.compiler.is_compiling()
            return super().forward(x)

    class App(Reading):
        def build_model(self):
            return Counting(6, 3).double()

    monkeypatch.setattr(limits, "MAX_STREAK", 3)
    with dt.ctx(compile=True, samples=100, max_ep=1):
        dt.train(hooked(App, stop_at(stop)), model_dir="run")
        forget_compiled_code()
        assert dt.train(App, model_dir="run").model.compiled_calls == 4


def test_saved_keys_have_no_wrapper_at_any_depth():
    class Wrapped(Noisy):
        def build_model(self):
            inner = nn.DataParallel(nn.Sequential(torch.compile(nn.Linear(6, 3), backend="eager")), device_ids=[])
            return torch.compile(nn.Sequential(inner), backend="eager")

    dt.train(hooked(Wrapped, stop_at(4)), model_dir="run")
    assert list(weights("run")) == ["0.0.weight", "0.0.bias"]
    assert_same(dt.train(Wrapped, model_dir="run"), dt.train(Wrapped))
