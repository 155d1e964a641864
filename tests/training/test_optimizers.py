"""Optimizers and schedulers as people use them, from their real packages."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from toys import Noisy, Plain, Rates, assert_same, by_hand, hooked, points, stop_at

import dtrain as dt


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


def test_prodigy():
    from prodigyopt import Prodigy

    def make(model):
        optimizer = Prodigy(model.parameters(), d0=1e-3)
        return [optimizer], lr_scheduler.CosineAnnealingLR(optimizer, 18)

    assert_same(dt.train(with_optimizer(make)), plain_loop(make, lambda scheduler: scheduler.step())[0].state_dict())
    assert_resumes(with_optimizer(make))


def from_transformers(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 4, 18)


def in_sequence(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


@pytest.mark.parametrize(
    "schedule",
    [from_transformers, in_sequence, lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.05], total_steps=19)],
)
def test_a_scheduler_becomes_the_curve(schedule):
    def make(model):
        optimizer = torch.optim.AdamW(
            [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.01}], 0.02
        )
        return [optimizer], schedule(optimizer)

    expected = plain_loop(make, lambda scheduler: scheduler.step())[0].state_dict()
    assert_same(dt.train(with_optimizer(make)), expected, 1e-14)
    assert_resumes(with_optimizer(make))


def test_a_scheduler_by_epochs_in_a_fit_that_is_steered(capsys):
    def make(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return [optimizer], dt.optim.per_epoch(lr_scheduler.StepLR(optimizer, 1, 0.5))

    assert_same(dt.train(with_optimizer(make)), plain_loop(make, after_epoch=lambda s: s.step())[0].state_dict())
    assert "StepLR, once an epoch" in capsys.readouterr().out
    scheduler = make(model := nn.Linear(6, 3))[1]
    history = dt.fit(model, points(20), scheduler=scheduler, max_ep=3, schedule=[[2, "scale", 2]]).history
    assert [row["lr"] for row in history] == [0.1, 0.05, 0.05]


@pytest.mark.parametrize("in_epochs", [True, False])
def test_a_scheduler_of_timm_gives_the_rates_of_its_own_loop_with_layer_decay(in_epochs):
    from timm.scheduler import CosineLRScheduler

    def make(model):
        groups = [{"params": model[0].parameters(), "lr_scale": 0.5}, {"params": model[2].parameters()}]
        optimizer, length = torch.optim.AdamW(groups, 0.02), 3 if in_epochs else 18
        options = {"warmup_t": length // 3, "warmup_lr_init": 0, "t_in_epochs": in_epochs}
        return [optimizer], CosineLRScheduler(optimizer, length, **options)

    class App(with_optimizer(make)):
        def build_curve(self):
            return self.scheduler

    steps, epochs = itertools.count(1), itertools.count(1)
    model, _ = plain_loop(make, lambda s: s.step_update(next(steps)), lambda s: s.step(next(epochs)))
    assert_same(dt.train(App), model.state_dict(), 1e-14)
    assert_resumes(App)


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        (lr_scheduler.ReduceLROnPlateau, "Use the hook dt.Plateau"),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda step: 0.9**step]), "different shapes"),
    ],
)
def test_a_scheduler_that_cannot_be_a_curve_is_refused(schedule, cause):
    def make(model):
        optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model[::2]], 0.1)
        return [optimizer], schedule(optimizer)

    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(with_optimizer(make))


def test_a_scheduler_that_fit_is_not_given_is_asked_for():
    optimizer = torch.optim.SGD((model := nn.Linear(6, 3)).parameters(), 0.1)
    lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(dt.ConfigError, match=r"give it to dt\.fit"):
        dt.fit(model, points(20), optimizer=optimizer)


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


class Sets(dt.Hook):
    """Sets an option of the optimizer before one step."""

    def __init__(self, step, **options):
        self.step, self.options = step, options

    def pre_step(self, trainer):
        if (trainer.phase, trainer.step) == ("train", self.step):
            trainer.optimizer.param_groups[0].update(self.options)


def first_group(estimator, **settings):
    (trainer := dt.Trainer(estimator, **settings)).train()
    return trainer.optimizer.param_groups[0]


@pytest.mark.parametrize("step", [0, 4, 6])  # the run's first, any, and the first after a resume
@pytest.mark.parametrize(
    "options",
    [{"eps": 0.1}, {"betas": (0.5, 0.999)}, {"betas": (0.9, 0.5)}, {"weight_decay": 0.3}, {"maximize": True}],
    ids=str,
)
def test_an_option_that_a_hook_sets_stays_and_is_resumed(options, step):
    estimator = hooked(Plain, Sets(step, **options))
    assert first_group(estimator, optim="Adam").items() >= options.items()
    assert_resumes(estimator, optim="Adam")


def test_a_second_beta_that_a_hook_sets_is_resumed_beside_a_curve_for_the_first():
    estimator = hooked(Plain, Sets(4, betas=(0.9, 0.5)))
    assert_resumes(estimator, optim="Adam", momentum_curve=[["linear", 0.5, "rest"]])


@pytest.mark.parametrize(("key", "value"), [("eps", 0.1), ("betas", (0.5, 0.6)), ("weight_decay", 0.3)])
def test_an_option_that_a_hook_sets_is_rolled_back(key, value):
    class Seen(Rates):
        def state_dict(self):
            return {}

    with dt.ctx(optim="Adam"):
        rolled = dt.train(hooked(Plain, Sets(8, **{key: value}), seen := Seen(key), by_hand(10, "rollback 6")))
        assert_same(rolled, dt.train(hooked(Plain, Sets(8, **{key: value}))))
    assert seen.seen[7] == seen.seen[0] != seen.seen[8] == value


def test_an_option_that_is_given_anew_holds_over_what_a_hook_has_set():
    def built_with(**options):
        return with_optimizer(lambda model: ([torch.optim.Adam(model.parameters(), **options)], None))

    dt.train(hooked(built_with(), Sets(2, eps=0.1, betas=(0.5, 0.6)), stop_at(4)), model_dir="run")
    group = first_group(hooked(built_with(eps=0.01), stop_at(6)), model_dir="run")
    assert (group["eps"], group["betas"]) == (0.01, (0.5, 0.6))
    group = first_group(built_with(eps=0.01, betas=(0.9, 0.7)), model_dir="run")
    assert (group["eps"], group["betas"]) == (0.01, (0.5, 0.7))


def test_an_optimizer_that_evaluates_the_loss_for_itself_refuses_a_loss_scale():
    with pytest.raises(dt.ConfigError, match=r"fp16: an optimizer like LBFGS .* Use bf16"):
        dt.train(Noisy, optim="LBFGS", precision="fp16")
    assert dt.train(Noisy, optim="LBFGS", precision="bf16", max_steps=1).state == "finished"
