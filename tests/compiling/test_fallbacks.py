"""What cannot be one graph is compiled as far as it can be, gives eager mode's result, and says why once."""

import os
import random
import re
import subprocess
import sys
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.compiling import forget_compiled_code
from support.estimators import Plain, Tokens
from support.hooks import hooked, stop_at
from support.run_folders import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtrain as dt
from dtrain.compiling import limits
from dtrain.compiling.shapes import MAX_COUNTED, MAX_SHAPES, CommonShapes


@pytest.fixture(autouse=True)
def whole_batches():
    with dt.ctx(samples=50):
        yield


def said(capsys):
    return [line for line in "".join(capsys.readouterr()).splitlines() if "compiled" in line and "fp32" not in line]


class Sam(Plain):
    def optimize(self, batch):
        self.compute_gradients(batch)
        steps = [0.05 * param.grad for param in self.model.parameters()]
        for param, step in zip(self.model.parameters(), steps, strict=True):
            param.data.add_(step)
        self.compute_gradients(batch)
        for param, step in zip(self.model.parameters(), steps, strict=True):
            param.data.sub_(step)
        self.apply_gradients()


class Named(Plain):
    def build_optimizer(self):
        return {name: torch.optim.SGD(self.model[index].parameters(), 0.05) for name, index in (("a", 0), ("b", 2))}

    def step(self, batch, name):
        return F.cross_entropy(self.model(batch[0]), batch[1]) * (1 if name == "a" else 2)


class Outside(Plain):
    def build_optimizer(self):
        return torch.optim.SGD(self.model[2].parameters(), 0.05)


class Halved(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad /= 2
        super().step()


class Subclassed(Plain):
    def build_optimizer(self):
        return Halved(self.model.parameters(), 0.05)


@pytest.mark.parametrize(
    ("estimator", "settings", "reason"),
    [
        (Tokens, {"accumulate": 2}, "a step has several passes"),
        (Plain, {"optim": "rmsprop"}, "this RMSprop is not"),
        (Subclassed, {}, "this Halved is not"),
        (Sam, {}, "its own optimize"),
        (Named, {}, "have names"),
        (Outside, {}, "[12, 6] gets a gradient and is in no optimizer"),
    ],
)
def test_the_passes_are_compiled_without_the_update(counts, capsys, estimator, settings, reason):
    compiled = dt.train(estimator, compile=True, **settings)
    (line,) = said(capsys)
    assert "without the update" in line and reason in line
    assert set(counts.calls) == {"passes"} and len(counts.calls) >= 13
    assert_same(compiled, dt.train(estimator, **settings), 1e-11)


class Branching(Plain):
    def step(self, batch):
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        return 2 * loss if self.progress.epoch and loss > 0.9 else loss


class Appending(Plain):
    def build_model(self):
        self.losses = []
        return super().build_model()

    def step(self, batch):
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.losses.append(loss.detach())
        return loss / len(self.losses)


class Recomputing(Plain):
    def forward(self, inputs):
        return checkpoint(self.model, inputs, use_reentrant=False)


class Adversarial(Plain):
    def step(self, batch):
        x, y = batch
        if self.model.training:
            x = x.clone().requires_grad_()
            x = x + 0.1 * torch.autograd.grad(F.cross_entropy(self.model(x), y), x)[0].sign()
        return F.cross_entropy(self.model(x), y)


class Shuffling(Plain):
    def forward(self, inputs):
        columns = list(range(6))
        random.shuffle(columns)
        return self.model(inputs[:, columns])


class DrawingInNumpy(Plain):
    def forward(self, inputs):
        return self.model(inputs * torch.as_tensor(np.random.rand(6), device=self.device))


class Smoothing(Plain):
    def build_model(self):
        self.recent = deque([1, 2], maxlen=2)
        return super().build_model()

    def forward(self, inputs):
        self.recent.append(self.progress.step)
        return self.model(inputs) / sum(self.recent)


class Rotating(Plain):
    def build_model(self):
        self.scales = OrderedDict(a=1, b=2, c=3)
        return super().build_model()

    def forward(self, inputs):
        first = next(iter(self.scales))
        self.scales.move_to_end(first)
        return self.model(inputs) / self.scales[first]


class SettingItsRate(Plain):
    def build_curve(self):
        return dt.optim.OWN_RATES

    def forward(self, inputs):
        self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + self.progress.step)
        return self.model(inputs)


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (Shuffling, "random|at test_fallbacks.py:"),
        (DrawingInNumpy, "at test_fallbacks.py:"),
        (Smoothing, "deque"),
        (Rotating, "OrderedDict"),
        (SettingItsRate, "uses the optimizer"),
        (Branching, "at test_fallbacks.py:"),
        (Appending, "keeps changing"),
        (Recomputing, "recomputes activations"),
        (Adversarial, "at test_fallbacks.py:"),
    ],
)
def test_the_model_is_compiled_alone(counts, capsys, estimator, reason):
    compiled = dt.train(estimator, compile=True)
    (line,) = said(capsys)
    assert "Only the model" in line and re.search(reason, line)
    assert_same(compiled, dt.train(estimator), 1e-11)


@pytest.mark.parametrize("estimator", [Branching, Appending])
@pytest.mark.parametrize("stop", [3, 11])
def test_a_resumed_run_compiles_the_same_steps(counts, estimator, stop):
    with dt.ctx(compile=True):
        dt.train(estimator)
        unbroken = len(counts.calls)
        dt.train(hooked(estimator, stop_at(stop)), model_dir="run")
        forget_compiled_code()
        dt.train(estimator, model_dir="run")
    assert 0 < unbroken < 10
    assert len(counts.calls) == 2 * unbroken


def test_a_mended_step_is_tried_again(counts):
    class Mended(Branching):
        step = Plain.step

    dt.train(hooked(Branching, stop_at(8)), model_dir="run", compile=True)
    counts.calls.clear()
    dt.train(Mended, model_dir="run", compile=True)
    assert counts.calls == ["whole"] * 7


def test_operations_that_keep_changing_are_not_compiled_without_end(counts, capsys, monkeypatch):
    class Rolling(Plain):
        def forward(self, inputs):
            return self.model(inputs.roll(self.progress.step // 2, 1))

    monkeypatch.setattr(limits, "MAX_PROGRAMS", 3)
    compiled = dt.train(Rolling, compile=True)
    assert said(capsys) == ["Nothing is compiled, since its operations or their shapes have taken over 3 forms."]
    assert len(counts.calls) == 5
    assert_same(compiled, dt.train(Rolling), 1e-11)


def test_a_gradient_through_a_kept_tensor_is_refused(counts):
    class Keeping(Plain):
        def first(self, batch):
            self.kept = self.model[2].weight * 2
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def optimize(self, batch):
            self.compute_gradients(batch, self.first)
            self.compute_gradients(batch, lambda _: self.kept.square().sum())
            self.apply_gradients()

    with pytest.raises(dt.ConfigError, match="an earlier call of step has kept"):
        dt.train(Keeping, compile=True, validate_ep=0)


def test_sparse_gradients_stay_sparse(counts, capsys):
    def fit(on):
        torch.manual_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(9, 3, sparse=True)).double()
        data = torch.arange(80).view(40, 2) % 9, torch.arange(40) % 3
        return dt.fit(model, data, batch_size=10, max_ep=2, momentum=0, compile=on)

    assert_same(fit(True), fit(False), 1e-12)
    assert "Only the model" in said(capsys)[0]


@pytest.mark.quick
def test_only_a_few_common_shapes_are_chosen_and_few_are_remembered():
    lengths = torch.randint(1, 500, (3000,), generator=torch.Generator().manual_seed(0))
    lengths[2000::2] = 7
    unbroken, resumed = CommonShapes(), CommonShapes()
    for length in lengths.tolist():
        state = resumed.state_dict()
        resumed = CommonShapes()
        resumed.load_state_dict(state)
        batch = {"tokens": torch.empty(2, length)}
        assert unbroken.admit(batch) == resumed.admit(batch)
    assert unbroken.chosen == [((2, 7),)]
    assert len(unbroken.state_dict()["counts"]) <= MAX_COUNTED

    rotating = CommonShapes()
    for number in range(100):
        rotating.admit(torch.empty(number % 6))
    assert len(rotating.chosen) == MAX_SHAPES


@pytest.mark.slow
def test_a_machine_with_no_compiler_trains_eagerly(tmp_path):
    program = "import dtrain as dt, support.estimators as e; dt.train(e.Plain, compile=True, model_dir='run')"
    environment = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout + done.stderr).count("Nothing is compiled, since this machine has no compiler") == 1
    assert_same("run", dt.train(Plain, samples=53), 1e-12)
