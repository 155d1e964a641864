import logging
import math
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import (
    At,
    Noisy,
    Plain,
    Rates,
    Tokens,
    Weighted,
    assert_same,
    checkpoints,
    events,
    exit_status,
    hooked,
    points,
    status,
    weights,
)
from waiting import wait_for

import dtrain as dt


def plain_loop(estimator, optimizer, epochs=3, clip=None, autocast=None, **settings):
    """The weights from a loop written by hand, on the batches that dtrain makes."""
    with dt.ctx(**dt.Trainer(estimator, **settings).ctx):
        app = estimator()
        data = app.build_data()
    torch.manual_seed(0)
    model = app.build_model()
    optimizer = optimizer(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=autocast == torch.float16)
    for epoch in range(epochs):
        for batch in data.train.read(epoch):
            x, y = batch.passes[0][0]
            optimizer.zero_grad()
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
    return model.state_dict()


def sgd(params, fused=None):
    return torch.optim.SGD(params, 0.05, 0.9, fused=fused)


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({}, lambda p: sgd(p, fused=True)),
        ({"optim": "adamw", "beta2": 0.9}, lambda p: torch.optim.AdamW(p, 0.05, (0.9, 0.9), fused=True)),
        (
            {"optim": "RMSPROP", "alpha": 0.8, "opt_eps": 0.01},
            lambda p: torch.optim.RMSprop(p, 0.05, 0.8, 0.01, momentum=0.9),
        ),
    ],
)
def test_the_trainer_gives_the_bits_of_a_plain_loop(settings, optimizer):
    assert_same(dt.train(Noisy, **settings), plain_loop(Noisy, optimizer))


@pytest.mark.parametrize("accumulate", [1, 2, 3, 10, 16])
def test_accumulation_and_clipping_give_the_gradient_of_the_joined_batch(accumulate):
    assert_same(dt.train(Plain, accumulate=accumulate, clip_norm=0.3), plain_loop(Plain, sgd, clip=0.3), 1e-12)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_equals_a_plain_loop_with_autocast(precision, dtype):
    expected = plain_loop(Noisy, sgd, clip=0.5, autocast=dtype)
    assert_same(dt.train(Noisy, precision=precision, clip_norm=0.5), expected, 1e-5)
    assert not torch.allclose(expected["0.weight"], plain_loop(Noisy, sgd, clip=0.5)["0.weight"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", sorted(set(dt.optim._CLASSES) - {"sparseadam"}))
def test_every_optimizer_of_torch_lowers_the_loss(name):
    history = dt.train(Plain, optim=name, lr_initial=0.01).history
    assert history[-1]["train"]["loss"] < history[0]["train"]["loss"]


@pytest.mark.parametrize("estimator", [Tokens, Weighted])
def test_passes_with_unequal_counts_are_divided_by_the_total(estimator):
    whole, split = dt.train(estimator, lr_initial=0.01), dt.train(estimator, lr_initial=0.01, accumulate=10)
    assert_same(split, whole, 1e-12)
    assert split.history[-1]["train"] == pytest.approx(whole.history[-1]["train"])
    assert split.valid == pytest.approx(whole.valid)


@pytest.mark.parametrize(("samples", "accumulate"), [(21, 1), (23, 2), (22, 5)])
def test_batchnorm_never_gets_a_single_sample(samples, accumulate):
    assert dt.train(Noisy, samples=samples, accumulate=accumulate).state == "finished"


@pytest.mark.filterwarnings("ignore")  # both are deprecated
@pytest.mark.parametrize("form", ["scripted", "quantized"])
def test_a_scripted_or_quantization_aware_model_trains_and_validates(form):
    from torch.ao import quantization

    class Prepared(Noisy):
        def build_model(self):
            model = super().build_model()
            if form == "scripted":
                return torch.jit.script(model)
            model.qconfig = quantization.get_default_qat_qconfig("x86")
            return quantization.prepare_qat(model)

    assert_same(dt.train(Prepared), dt.train(Prepared, validate_ep=0))


def test_validation_leaves_no_trace_in_a_metric_or_in_buffers_that_it_resizes():
    import torchmetrics

    class Observed(Plain):
        def build_model(self):
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.observer = nn.Module()
            self.observer.register_buffer("seen", torch.zeros(0))
            return super().build_model()

        def valid_step(self, batch):
            self.accuracy.update(self.model(batch[0]), batch[1])
            self.observer.seen.resize_(3).fill_(1)
            return super().valid_step(batch)

    trainer = dt.Trainer(Observed)
    assert_same(trainer.train(), dt.train(Plain))
    assert (trainer.estimator.observer.seen.shape, trainer.estimator.observer.training) == ((0,), True)


def test_validation_counts_each_sample_once_and_leaves_training_alone():
    often, rarely = dt.train(Noisy, validate_steps=1, valid_size=4), dt.train(Noisy, validate_ep=0)
    assert_same(often, rarely)
    x, y = points(21, 1)
    output = often.model.eval()(x)
    expected = {"loss": F.cross_entropy(output, y).item(), "top1": (output.argmax(1) == y).sum().item() / 21}
    assert often.valid == pytest.approx(expected)
    assert (len(events(often, "tm")), len(events(rarely, "tm"))) == (18, 1)


def test_each_part_of_a_classifier_can_be_overridden():
    class Binary(Plain):
        def forward(self, inputs):
            return self.model(inputs)[:, 0].sigmoid()

        def criterion(self, output, target):
            return F.binary_cross_entropy(output, (target == 1).double())

        def pred(self, output):
            return torch.ones_like(output).long()

    class Own(Binary):
        def metric(self, output, target):
            return super().metric(output, target) | {"ones": (target == 1).double().mean()}

    ones = (points(21, 1, torch.float64)[1] == 1).double().mean().item()
    assert dt.train(Binary).valid["top1"] == pytest.approx(ones)
    assert [dt.train(Own).valid[name] for name in ("top1", "ones")] == pytest.approx([ones, ones])


def test_top5_is_given_over_five_classes():
    model = nn.Linear(6, 9)
    result = dt.fit(model, points(40), (valid := points(33, 1)), max_ep=1)
    assert result.valid["top5"] == (model(valid[0]).topk(5).indices == valid[1][:, None]).sum().item() / 33
    assert "top5" not in dt.train(Plain).valid


def test_hooks_run_in_the_stated_order():
    class Log(dt.Hook):
        pass

    calls = []
    for event in ("begin", "pre_epoch", "pre_step", "post_step", "post_epoch", "end"):
        setattr(Log, event, lambda self, t, event=event: calls.append(f"{event}:{t.phase[0]}{t.step}"))
    dt.train(hooked(Plain, Log()), samples=20, valid_samples=5, max_ep=1)
    assert " ".join(calls) == (
        "begin:t0 pre_epoch:t0 pre_step:t0 post_step:t1 pre_step:t1 post_step:t2 post_epoch:t2"
        " pre_epoch:v2 pre_step:v2 post_step:v2 post_epoch:v2 end:t2"
    )


def test_the_optimizer_follows_the_curves_and_the_floor():
    rates, betas = Rates(), Rates("betas")
    curves = {"lr_curve": [["linear", 0, "rest"]], "momentum_curve": [["linear", 0.5, "2 steps"]]}
    dt.train(hooked(Plain, rates, betas), optim="Adam", max_steps=5, lr_minimal=0.015, **curves)
    assert list(rates.seen.values()) == pytest.approx([0.05, 0.04, 0.03, 0.02, 0.015])
    assert [beta for beta, _ in betas.seen.values()] == pytest.approx([0.9, 0.7, 0.5, 0.5, 0.5])


class OwnOptimizer(Plain):
    class Settings(dt.Settings):
        samples: int = 53
        valid_samples: int = 21

    def build_optimizer(self):
        groups = [{"params": self.model[0].parameters(), "lr": 0.003}, {"params": self.model[2].parameters()}]
        return torch.optim.SGD(groups, lr=0.03, momentum=0.5)


@pytest.mark.parametrize(("given", "expected"), [({}, [0.0015, 0.015]), ({"lr_initial": 0.2}, [0.01, 0.1])])
def test_a_users_optimizer_keeps_its_ratios_and_its_rate_unless_one_is_given(given, expected):
    trainer = dt.Trainer(OwnOptimizer, max_ep=2, lr_curve=[["*", 0.5, 1, 1]], **given)
    first = trainer.train()
    assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx(expected)
    assert trainer.optimizer.param_groups[0]["momentum"] == 0.5
    assert_same(dt.train(OwnOptimizer, first.run_dir / "config.ini"), first)


def test_build_curve_gives_the_rate_and_any_other_write_raises():
    rates = Rates()
    dt.train(hooked(type("Own", (Plain,), {"build_curve": lambda _: lambda s: 0.1 / (s + 1)}), rates), max_steps=3)
    assert list(rates.seen.values()) == pytest.approx([0.1, 0.05, 0.1 / 3])
    with pytest.raises(dt.ConfigError, match=r"Something set an optimizer's lr to 0\.5"):
        dt.train(hooked(Plain, At(2, lambda trainer: trainer.optimizer.param_groups[0].update(lr=0.5))))


class Scripted(Plain):
    """Validation scores follow a script, by epoch."""

    class Settings(Plain.Settings):
        script: list[str] = []  # noqa: RUF012

    def valid_step(self, batch):
        score = torch.tensor(float(self.ctx.script[self.progress.epoch - 1]))
        return dt.Step(score, metrics={"score": score})


def test_the_best_is_never_nan_is_lower_for_a_loss_and_survives_a_restart():
    script = ["nan", "3", "2", "nan", "4", "5", "6", "7"]
    dt.train(Scripted, script=script, max_ep=4, model_dir="run", keep=1)
    result = dt.train(Scripted, max_ep=8, model_dir="run")
    assert result.best["loss"] == status("run")["best"]["loss"] == 2
    assert checkpoints("run") == [18, 24, 48]
    assert_same(weights("run", "best"), dt.train(Plain, max_ep=3))
    assert dt.train(Scripted, script=script, max_ep=8, best_metric="score", best_mode="max").best["score"] == 7


def test_patience_finishes_a_run_that_has_stopped_improving():
    result = dt.train(Scripted, script=["3", "2", "2", "1", "4", "4", "0"], max_ep=7, patience=2)
    assert (result.state, result.reason, result.step) == ("finished", "patience", 36)


def test_a_time_limit_leaves_the_run_resumable_with_status_75():
    assert exit_status(Plain, "--model_dir", "run", "--max_ep", 10**6, "--time_limit", 0.05) == 75
    assert (status("run")["state"], checkpoints("run")[-1]) == ("stopped", status("run")["step"])


class Poisoned(Plain):
    def step(self, batch):
        step = super().step(batch)
        return step.loss * math.nan if self.progress.step == 8 else step


def test_a_nan_keeps_its_step_and_never_replaces_a_good_checkpoint(capsys):
    with pytest.raises(dt.Diverged, match=r"became nan at step 9\. Parameters affected: 0\.weight") as caught:
        dt.train(Poisoned, model_dir="run")
    assert (caught.value.step, status("run")["state"], checkpoints("run")) == (9, "failed", [6])
    assert exit_status(Poisoned) == 1
    assert "Traceback" not in capsys.readouterr().err


def test_weights_that_go_bad_on_the_last_step_before_a_save_are_not_saved():
    with pytest.raises(dt.Diverged, match=r"not finite at step 12: 2\.bias"):
        dt.train(hooked(Plain, At(12, lambda t: t.model[2].bias.data.fill_(math.inf))), model_dir="run")
    assert checkpoints("run") == [6]


def test_every_step_has_its_loss_in_the_journal():
    class Counting(Plain):
        def step(self, batch):
            return super().step(batch).loss * 0 + self.progress.step

    messages = events(dt.train(Counting), "tb")
    assert [loss for m in messages for loss in m.get("losses", [m["loss"]])] == list(range(18))


@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration])
@pytest.mark.parametrize("place", ["step", "dataset", "loader worker"])
def test_an_exception_in_user_code_fails_the_run_and_end_hooks_run(error, place):
    def fail(*args):
        raise error

    class Failing(Noisy):
        step = fail if place == "step" else Noisy.step

        def build_data(self):
            return dt.data.Data(points(30), transform=None if place == "step" else fail)

    class End(dt.Hook):
        def end(self, trainer):
            Path("ended").touch()

    with pytest.raises((error, RuntimeError)):
        dt.train(hooked(Failing, End()), model_dir="run", num_workers=int(place == "loader worker"))
    assert (status("run")["state"], Path("ended").exists()) == ("failed", True)
    assert "in fail" in Path("run/log.txt").read_text()


def test_trainers_leave_the_process_as_they_found_it():
    import multiprocessing

    import psutil

    def snapshot():
        handlers = [
            signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
        ]
        logger = logging.getLogger("dtrain")
        streams = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        switches = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        files = [file.path for file in psutil.Process().open_files()]  # the position in pytest's own log may move
        running = set(threading.enumerate()), multiprocessing.active_children(), files
        return handlers, list(logger.handlers), logger.propagate, dt.get_ctx(), streams, switches, running

    wait_for(lambda: not any("Feeder" in thread.name for thread in threading.enumerate()))  # of earlier loaders
    before = snapshot()
    dt.train(Plain, threads=2, deterministic=True)
    with pytest.raises(dt.Diverged):
        dt.train(Poisoned)
    assert snapshot() == before


def test_a_trainer_works_off_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(dt.train(Plain)))
    thread.start()
    thread.join()
    assert_same(results[0], dt.train(Plain))


def test_every_module_and_parameter_of_the_estimator_is_trained_and_lazy_layers_get_their_shapes():
    class Extra(Noisy):
        def build_model(self):
            self.heads = [nn.Linear(4, 3)]
            self.temperature = nn.Parameter(torch.ones(()))
            return nn.LazyLinear(4)

        def forward(self, inputs):
            return self.heads[0](self.model(inputs)) * self.temperature

    unbroken, resumed = dt.Trainer(Extra), dt.Trainer(Extra, model_dir="run", schedule=[["8 steps", "stop"]])
    for trainer in (unbroken, resumed, resumed):
        trainer.train()
    assert unbroken.estimator.temperature.item() != 1
    assert_same(unbroken.estimator.named_parameters(), resumed.estimator.named_parameters())


def test_validate_scores_the_chosen_checkpoint_and_changes_nothing(capsys):
    result = dt.train(Noisy, model_dir="run", best_metric="top1", best_mode="min")
    files = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    trainer = dt.Trainer(Noisy, model_dir="run")
    assert trainer.validate() == result.best != result.valid
    assert trainer.validate("latest") == trainer.validate(18) == trainer.validate("run/model_latest.pt") == result.valid
    assert exit_status(Noisy, "--valid_only", "--model_dir", "run") == 0
    assert f"valid loss {result.best['loss']:.4f}" in capsys.readouterr().out.splitlines()[-1]
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == files
