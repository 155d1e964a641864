"""The default optimizer, and others as people use them, from their real packages."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support.estimators import Noisy, Plain, points
from support.hooks import At, hooked
from support.own_optimizers import assert_resumes, plain_loop, with_optimizer
from support.run_folders import assert_same
from torch import nn
from torch.optim import lr_scheduler

import dtrain as dt
from dtrain import optim
from dtrain.model.optimizers import load_optimizer_state, prepare_fused_step

pytestmark = pytest.mark.quick


def test_adagrad_is_fused_on_the_cpu_alone():
    def fused(name, device):
        built = optim.build(nn.Linear(2, 2, device=device), dt.Trainer(Plain, optim=name).ctx)
        return bool(built.param_groups[0]["fused"])

    assert [fused("Adagrad", "cpu"), fused("Adagrad", "meta"), fused("Adam", "meta")] == [True, False, True]


def stepped(kind, fused, prepare, **options):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(2, 3, 2, 2)) for _ in range(2)]
    optimizer = kind(params, lr=0.1, fused=fused, **options)
    for step in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        prepare(step, params, optimizer)
        prepare_fused_step(optimizer)
        optimizer.step()
    return dict(enumerate(params))


def strided_gradient(step, params, optimizer):
    params[0].grad = params[0].grad.to(memory_format=torch.channels_last)


def strided_state(step, params, optimizer):
    state = optimizer.state_dict()
    state["state"] = {
        index: {k: v.to(memory_format=torch.channels_last) if v.ndim == 4 else v for k, v in entries.items()}
        for index, entries in state["state"].items()
    }
    fused = optimizer.param_groups[0]["fused"]
    state["param_groups"][0] |= {"lr": 5.0, "fused": None}
    load_optimizer_state(optimizer, state)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["fused"]) == (0.1, fused)


def late_gradient(step, params, optimizer):
    params[1].grad = params[1].grad if step else None


@pytest.mark.parametrize("trouble", [strided_gradient, strided_state, late_gradient])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.Adam, {}),
    ],
)
def test_a_fused_optimizer_equals_the_plain_one(kind, options, trouble):
    assert_same(stepped(kind, True, trouble, **options), stepped(kind, False, trouble, **options), 1e-6)


def test_momentum_starts_at_zero_when_the_scaler_skips_the_first_step():
    class Overflowing(Noisy):
        def step(self, batch):
            return super().step(batch).loss * (1e9 if self.progress.step == 0 else 1)

    buffers = []
    look = At(1, lambda t: buffers.extend(state["momentum_buffer"].clone() for state in t.optimizer.state.values()))
    torch.use_deterministic_algorithms(True)  # which fills uninitialised memory with NaN
    try:
        dt.train(hooked(Overflowing, look), precision="fp16")
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(buffers) == 6
    assert not any(buffer.any() for buffer in buffers)


def test_the_default_optimizer_is_fused_and_copes_with_sparse_gradients():
    dense = dt.fit(nn.Embedding(5, 3), (torch.arange(5), torch.arange(5) % 3), max_ep=1)
    assert torch.load(dense.run_dir / "optimizer_latest.pt")["optimizer_params"]["fused"]
    assert dt.fit(nn.Embedding(5, 3, sparse=True), (torch.arange(5), torch.arange(5) % 3)).state == "finished"


@pytest.mark.medium
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    model = nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6), nn.Linear(6, 3))
    muon, adamw = dt.optim.build(model, dt.Trainer(Plain, optim="Muon").ctx)
    assert set(dt.optim.parameters(muon)) == {model[1].weight, model[3].weight}
    assert (type(adamw), len(dt.optim.parameters(adamw))) == (torch.optim.AdamW, 7)
    assert_resumes(Noisy, optim="Muon", lr_initial=0.02, clip_norm=1, precision="fp16")


def test_a_list_of_optimizers_shares_one_backward_pass():
    def make(model):
        rest = [model[0].bias, *model[2].parameters()]
        return [torch.optim.Muon([model[0].weight], 0.02), torch.optim.AdamW(rest, 0.003)], None

    assert_same(dt.train(with_optimizer(make)), plain_loop(make)[0].state_dict())


@pytest.mark.medium
@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree"])
def test_a_schedule_free_optimizer_is_scored_and_saved_at_its_evaluation_weights(name):
    import schedulefree

    def make(model):
        return [getattr(schedulefree, name)(model.parameters(), 0.05, warmup_steps=3)], None

    def started(model):
        (optimizer,), _ = make(model)
        optimizer.train()
        return [optimizer], optimizer

    model, optimizer = plain_loop(started)
    optimizer.eval()
    run, (x, y) = dt.train(with_optimizer(make)), points(21, 1, torch.float64)
    assert_same(run, model.state_dict())
    assert_same(run, run.model.state_dict())
    assert run.valid["loss"] == pytest.approx(F.cross_entropy(model(x), y).item())
    assert_resumes(with_optimizer(make, Noisy))


@pytest.mark.medium
def test_prodigy():
    from prodigyopt import Prodigy

    def make(model):
        optimizer = Prodigy(model.parameters(), d0=1e-3)
        return [optimizer], lr_scheduler.CosineAnnealingLR(optimizer, 18)

    assert_same(dt.train(with_optimizer(make)), plain_loop(make, lambda scheduler: scheduler.step())[0].state_dict())
    assert_resumes(with_optimizer(make))


def test_an_optimizers_earlier_state_goes_to_the_device_with_the_model():
    from dtrain.engine.build import _build_optimizers

    optimizer = torch.optim.SGD((model := nn.Linear(6, 3)).parameters(), 0.1, 0.9)
    dt.fit(model, points(20), optimizer=optimizer, max_ep=1)
    torch.__future__.set_swap_module_params_on_conversion(True)  # as a move to a GPU keeps the parameters
    try:
        model.to("meta")
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    _build_optimizers(
        type("Own", (dt.Estimator,), {"build_optimizer": lambda _: optimizer})(), dt.Trainer(Plain).config, None
    )
    assert {state["momentum_buffer"].device.type for state in optimizer.state.values()} == {"meta"}


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("scope", ["own", "global"])
def test_an_optimizers_hooks_are_called_at_each_step(scope, when):
    model, calls = nn.Linear(6, 3), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    own = getattr(optimizer, f"register_step_{when}_hook")
    every = getattr(sys.modules["torch.optim.optimizer"], f"register_optimizer_step_{when}_hook")
    with (own if scope == "own" else every)(lambda *_: calls.append(1)):
        dt.fit(model, points(40), optimizer=optimizer, max_steps=3)
    assert len(calls) == 3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_optimizer_that_evaluates_the_loss_for_itself_takes_mixed_precision(precision):
    class Linear(Noisy):
        def build_model(self):
            return nn.Linear(6, 3)

    settings = {"optim": "LBFGS", "batch_size": 53, "max_steps": 2, "precision": precision}
    assert (
        dt.train(Linear, **settings).valid["loss"] < 0.8 * dt.train(Linear, lr_initial=1e-9, **settings).valid["loss"]
    )
