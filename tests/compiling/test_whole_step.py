"""A step that is one graph gives what eager mode gives, and can be steered, stopped and taken back."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.compiling import Counted, forget_compiled_code
from support.estimators import Plain, Tokens, Weighted, points
from support.hooks import At, by_hand, hooked, stop_at
from support.run_folders import assert_same, events
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dtrain as dt
from dtrain.compiling.compiler import StepCompiler

STEPS = 15


@pytest.fixture(autouse=True)
def whole_batches():
    with dt.ctx(samples=50):
        yield


def assert_as_eager(make_estimator, **settings):
    """`make_estimator` is a class, or makes one with new hooks."""
    runs = []
    for on in (True, False):
        estimator = make_estimator if isinstance(make_estimator, type) else make_estimator()
        runs.append(dt.train(estimator, compile=on, **settings))
    compiled, eager = runs
    assert_same(compiled, eager, 1e-11)
    for ours, theirs in zip(compiled.history, eager.history, strict=True):
        assert ours["train"] == pytest.approx(theirs["train"], abs=1e-9)
        assert ours["valid"] == pytest.approx(theirs["valid"], abs=1e-9)
    return compiled, eager


class Normed(Plain):
    def build_model(self):
        return nn.Sequential(nn.Linear(6, 12, bias=False), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 3)).double()


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, marks=pytest.mark.quick),
        {"momentum": 0, "weight_decay": 0.1},
        {"nesterov": True, "clip_norm": 0.2, "lr_groups": {"0": 0.1}},
        {"optim": "adam", "weight_decay": 0.1, "beta1": 0},
        {"optim": "adamw", "weight_decay": 0.1, "decay_norms": False, "average": "ema", "clip_norm": 0.2},
        {"average": "swa", "average_start": "5 steps"},
    ],
    ids=str,
)
def test_it_equals_eager_mode(counts, settings):
    assert_as_eager(Normed, lr_curve=[["cos", 0, "rest"]], **settings)
    assert counts.calls == ["whole"] * (STEPS - 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda params: torch.optim.SGD(params, 0.05, 0.8, dampening=0.3, maximize=True),
        lambda params: torch.optim.Adam(params, 0.01, amsgrad=True, maximize=True),
        lambda params: [torch.optim.SGD(params[:1], 0.05, 0.9), torch.optim.AdamW(params[1:], 0.05, foreach=False)],
    ],
)
def test_users_own_optimizers_equal_eager_mode(counts, build):
    class Own(Plain):
        def build_optimizer(self):
            return build(list(self.model.parameters()))

    assert_as_eager(Own)
    assert counts.calls == ["whole"] * (STEPS - 1)


@pytest.mark.parametrize("estimator", [Tokens, Weighted])
def test_counts_are_those_of_eager_mode(counts, estimator):
    assert_as_eager(estimator)
    assert set(counts.calls) == {"whole"}


def test_hooks_see_the_gradients_and_the_norm_is_reported(counts):
    seen = []

    def make():
        return hooked(Plain, At(7, lambda trainer: seen.append([p.grad.clone() for p in trainer.model.parameters()])))

    runs = assert_as_eager(make, clip_norm=0.1, validate_steps=1)
    torch.testing.assert_close(*seen, rtol=0, atol=1e-12)
    norms = [[message["grad_norm"] for message in events(run, "tb")] for run in runs]
    assert len(norms[0]) == STEPS
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


class Warming(Plain):
    """It reads all kinds of Python state."""

    class Settings(Plain.Settings):
        penalty: float = dt.setting(0.1, live=True)

    def build_model(self):
        self.decay = 1.0
        self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))
        return nn.Sequential(Counted(6, 12), nn.Tanh(), nn.Linear(12, 3)).double()

    def step(self, batch):
        output = self.model(batch[0]) / self.temperature
        loss = F.cross_entropy(output, batch[1])
        if self.model.training:
            self.decay *= 0.9
            loss = loss + min(1, self.progress.step / 8) * self.decay * self.ctx.penalty * output.square().mean()
        if self.progress.epoch == 2:
            loss = loss + output.abs().mean()
        return dt.Step(loss, metrics={"temperature": self.temperature, "decay": self.decay})


def test_python_state_holds_as_in_eager_mode(counts):
    assert_as_eager(Warming)
    assert counts.calls == ["whole"] * (STEPS - 1)
    assert counts.programs == 2  # for the last epoch's branch


def test_steering_compiles_nothing_again(counts):
    changes = "lr 0.01", "set momentum 0.5", "set weight_decay 0.1", "set clip_norm 0.1", "set penalty 0.7"
    assert_as_eager(lambda: hooked(Warming, by_hand(4, *changes)), max_ep=2)
    assert counts.calls == ["whole"] * 9
    assert counts.programs == 1


def test_a_weight_that_is_computed_anew_for_each_epoch_compiles_nothing_again(counts):
    class Ramped(Plain):
        def step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1]) * math.exp(-self.progress.epoch)

    assert_as_eager(Ramped)
    assert (counts.programs, len(counts.calls)) == (1, STEPS - 1)


def test_trials_share_their_traces_and_programs(counts):
    dt.train(Plain, compile=True)
    for lr, momentum in ((0.01, 0.5), (0.2, 0.8)):
        assert_as_eager(Plain, lr_initial=lr, momentum=momentum, weight_decay=lr)
    assert (counts.traces, counts.programs) == (1, 1)


def test_more_trials_than_dynamos_limit_are_all_compiled(counts):
    limit = torch.compiler.config.recompile_limit
    for width in range(2, limit + 4):
        model = nn.Sequential(nn.Linear(6, width), nn.Linear(width, 3))
        dt.fit(model, points(20), batch_size=10, max_ep=1, compile=True)
    assert counts.calls == ["whole"] * (limit + 2)
    assert torch.compiler.config.recompile_limit == limit


def test_a_short_last_batch_is_left_to_eager_mode(counts):
    assert_as_eager(Plain, samples=93)
    assert (counts.programs, len(counts.calls)) == (1, 3 * 9 - 1)


def test_hooks_that_change_the_model_are_obeyed(counts):
    def make():
        handles = []

        def swap_weight(trainer):
            weight = trainer.model[2].weight
            weight.data = weight.data / 2

        return hooked(
            Plain,
            At(2, lambda trainer: handles.append(trainer.model[0].register_forward_hook(double_output))),
            At(4, lambda trainer: handles.pop().remove()),
            At(5, lambda trainer: trainer.model[0].requires_grad_(False)),
            At(7, lambda trainer: trainer.model[0].requires_grad_(True)),
            At(8, swap_weight),
            At(9, lambda trainer: trainer.estimator.optimizer.state.clear()),
            At(11, lambda trainer: handles.append(trainer.model[0].weight.register_hook(torch.sign))),
            At(13, lambda trainer: handles.pop().remove()),
        )

    assert_as_eager(make)
    assert counts.calls == ["whole"] * 9 + ["passes"] * 2 + ["whole"] * 2


def test_a_hook_on_all_layers_is_obeyed(counts):
    def make():
        handles = []
        add = At(4, lambda _: handles.append(nn.modules.module.register_module_forward_hook(double_output)))
        return hooked(Plain, add, At(6, lambda _: handles.pop().remove()))

    assert_as_eager(make, max_ep=2)
    assert counts.calls == ["whole"] * 9


def test_programs_that_differ_only_inside_a_cond_are_not_shared(counts):
    class Conditional(Plain):
        def forward(self, inputs):
            factor = 3 if self.progress.epoch else 2
            return torch.cond(inputs.sum() < 99, lambda x: x * factor, torch.sin, (self.model(inputs),))

    assert_as_eager(Conditional, max_ep=2)
    assert counts.programs == 2


def test_a_number_keeps_its_digits_where_a_float32_model_computes_in_float64(counts):
    def loss(output, target):
        return -(1 - (output.double().square() + 1).clamp(max=1 - 1e-12)).log().mean()

    run = dt.fit(nn.Linear(6, 3), points(30), loss=loss, batch_size=10, max_ep=1, compile=True)
    assert run.history[0]["train"]["loss"] == pytest.approx(-math.log(1e-12), rel=1e-4)
    assert counts.calls == ["whole"] * 2


def double_output(layer, inputs, output):
    return 2 * output


def test_a_step_may_be_skipped_and_a_parameter_may_join_late(counts):
    class Late(Plain):
        def build_model(self):
            self.late = nn.Linear(3, 3).double()
            return super().build_model()

        def step(self, batch):
            output = self.model(batch[0])
            if self.progress.step == 3:
                return None
            return F.cross_entropy(self.late(output) if self.progress.epoch else output, batch[1])

    assert_as_eager(Late, optim="adam", average="ema")
    assert counts.calls.count("whole") >= STEPS - 3


def test_the_averaged_model_teaches_as_in_eager_mode(counts):
    class Taught(Plain):
        def step(self, batch):
            output = self.model(batch[0])
            return F.cross_entropy(output, batch[1]) + F.mse_loss(output, self.averaged_model(batch[0]))

    assert_as_eager(Taught, average="ema")


def test_a_label_out_of_range_is_named_before_anything_is_saved(counts):
    x, y = points(50)
    y[37] = 3
    with pytest.raises(dt.ConfigError, match="Target 3 is out of bounds"):
        dt.fit(nn.Linear(6, 3), DataLoader(TensorDataset(x, y), 10), compile=True, model_dir="run")
    assert counts.calls


def test_a_long_validation_is_compiled(counts):
    assert_as_eager(Normed, valid_samples=101, valid_size=2, average="ema")
    assert counts.calls.count("valid") == 3 * 49


def test_state_and_buffers_reach_a_cuda_graph_as_parameters(counts, monkeypatch):
    """Inductor replays a graph only if all that it writes to is at a fixed address."""
    options = StepCompiler.options
    monkeypatch.setattr(StepCompiler, "options", lambda self: options(self)._replace(cuda_graphs=True))
    compile_, others = torch.compile, []

    def noting_other_inputs(function, options=None, **arguments):
        def noting(*inputs):
            others.append([list(tensor.shape) for tensor in inputs if not isinstance(tensor, nn.Parameter)][1:])
            return function(*inputs)

        return noting if options else compile_(function, **arguments)

    monkeypatch.setattr(torch, "compile", noting_other_inputs)
    assert_as_eager(lambda: hooked(Normed, by_hand(12, "rollback 5")), optim="adam", average="ema")
    assert len(others) > STEPS
    assert all(shapes == [[10, 6], [10]] for shapes in others)


# With Inductor's own kernels.


class Embedded(Warming):
    """float32, with dropout, BatchNorm, and a table whose gradient several threads add up."""

    def build_data(self):
        x, y = points(1100)
        return dt.data.Data(((x.abs() * 3).long().repeat(1, 40), y), batch_size=100)

    def build_model(self):
        super().build_model()
        self.temperature = nn.Parameter(torch.ones(()))
        layers = nn.Embedding(20, 16), nn.Flatten(), nn.Linear(3840, 700), nn.BatchNorm1d(700), nn.Dropout(0.2)
        return nn.Sequential(*layers, nn.Linear(700, 3))


@pytest.mark.slow
def test_it_resumes_rolls_back_and_forks_to_its_own_bits(inductor):
    with dt.ctx(compile=True, optim="adamw", lr_initial=1e-3, average="ema", max_ep=2, threads=2, matmul="onednn"):
        unbroken = dt.train(Embedded, model_dir="unbroken")
        assert inductor.calls == ["whole"] * 21
        dt.train(hooked(Embedded, stop_at(6)), model_dir="resumed")
        forget_compiled_code()
        assert_same(dt.train(Embedded, model_dir="resumed"), unbroken)
        assert_same(dt.train(hooked(Embedded, by_hand(15, "rollback 11"))), unbroken)
        assert_same(dt.train(Embedded, fork_from="unbroken", fork_at="14 steps"), unbroken)


@pytest.mark.slow
def test_a_run_moves_to_and_from_eager_mode(inductor):
    with dt.ctx(optim="adam", clip_norm=0.5, average="ema"):
        for stop, on in ((4, True), (8, False)):
            dt.train(hooked(Normed, stop_at(stop)), model_dir="run", compile=on)
        assert_same(dt.train(Normed, model_dir="run", compile=True), dt.train(Normed), 1e-11)
    assert inductor.calls == ["whole"] * (3 + 6)
