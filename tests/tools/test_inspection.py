import csv
import json
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import ROOT, At, Noisy, Once, Plain, app, assert_same, events, exit_status, hooked, points, stop_at

import dtrain as dt
from dtrain.tools import tune

DELAY = 0.05  # so much longer than a toy's step that the order of causes does not depend on the machine


class Sleep(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: time.sleep(DELAY) or grad)


class SlowForward(nn.Module):
    def forward(self, x):
        with dt.region("=nap"):
            time.sleep(DELAY)
        return x


class SlowBackward(nn.Module):
    def forward(self, x):
        return Sleep.apply(x)


def with_layer(layer):
    return type("Slow", (Noisy,), {"build_model": lambda _: nn.Sequential(nn.Linear(6, 3), nn.Sequential(layer))})


def test_a_slow_loader_is_named(capsys):
    class Slow(Noisy):
        def build_data(self):
            return dt.data.Data(points(50), transform=lambda x: time.sleep(DELAY / 10) or x)

    assert exit_status(Slow, "profile", "--steps", 4) == 0
    assert "The bottleneck is the data loader" in capsys.readouterr().out
    assert "traceEvents" in json.loads(Path("profile/trace-rank0.json").read_text())
    assert not Path("runs").exists()


@pytest.mark.parametrize("layer", [SlowForward, SlowBackward])
def test_a_slow_layer_is_named(layer):
    assert dt.Trainer(with_layer(layer())).profile(4).bottleneck == f"1.0 ({layer.__name__})"


def test_the_csv_has_phases_regions_layers_and_operators():
    dt.Trainer(with_layer(SlowForward())).profile(2, "out")
    rows = {(row["kind"], row["name"]) for row in csv.DictReader(Path("out/profile.csv").read_text().splitlines())}
    assert rows > {("phase", "exchange"), ("region", "'=nap"), ("layer", "0 (Linear)"), ("operator", "aten::addmm")}


def test_a_live_profile_leaves_the_weights_alone():
    run = dt.train(hooked(Noisy, At(7, lambda trainer: trainer.command("profile"))))
    assert_same(run, dt.train(Noisy))
    assert "The bottleneck is" in events(run, "ack")[0]["report"]
    assert (run.run_dir / "profiles/step-12/profile.csv").exists()


@pytest.mark.parametrize("command", ["profile", "summary", "find_lr"])
def test_looking_leaves_the_run_and_the_users_model_as_they_were(command):
    model = Noisy.build_model(None)
    estimator = type("Given", (Noisy,), {"build_model": lambda _: model})
    dt.train(hooked(estimator, stop_at(3)), model_dir="run")
    files = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    before = {key: value.clone() for key, value in model.state_dict().items()}
    getattr(dt.Trainer(estimator, model_dir="run"), command)()
    assert_same(model.state_dict(), before)
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == files


def test_summary_has_shapes_parameters_and_flops():
    summary = dt.Trainer(app("mnist").MnistEstimator, batch_size=8, freeze="0").summary()
    whole, first = summary.layers[:2]
    products = 24 * 24 * 20 * 25 + 8 * 8 * 50 * 20 * 25 + 800 * 500 + 500 * 10
    assert (whole.parameters, whole.trainable, whole.flops) == (431_080, 431_080 - 520, 2 * 8 * products)
    assert (first.kind, first.shapes, first.trainable) == ("Conv2d", [[8, 20, 24, 24]], 0)
    assert "4,586,000 FLOPs a sample" in str(summary)


def test_summary_counts_attention():
    settings = {"batch_size": 2, "context": 16, "width": 32, "depth": 1}
    layers = {
        layer.name: layer
        for layer in dt.Trainer(app("language_model").LanguageModelEstimator, **settings).summary().layers
    }
    assert layers["blocks.0.self_attn"].flops == 2 * 2 * (4 * 16 * 32 * 32 + 2 * 16 * 16 * 32)
    assert layers["blocks"].flops == layers["blocks.0"].flops > 0


def test_summary_counts_recurrent_layers():
    class Recurrent(Noisy):
        def build_model(self):
            return nn.LSTM(2, 3, batch_first=True)

        def forward(self, x):
            return self.model(x.view(-1, 3, 2))[0][:, -1]

    assert dt.Trainer(Recurrent).summary().layers[0].flops == 2 * 10 * 3 * (2 + 3) * 4 * 3
    assert torch.backends.mkldnn.enabled


def test_the_plot_of_a_range_test_is_not_written_under_a_pictures_name():
    with pytest.raises(dt.ConfigError, match="web page"):
        dt.Trainer(Plain).find_lr("plot.png")


def test_the_monitor_plots_norms_of_the_matching_layers():
    trainer = dt.Trainer(Plain, monitor="*.weight", monitor_steps=6)
    messages = events(trainer.train(), "mon")
    assert [message["s"] for message in messages] == [6, 12, 18]
    weight = trainer.model[2].weight
    assert len(messages[-1]["values"]) == 4
    assert messages[-1]["values"]["weight norm/2.weight"] == pytest.approx(weight.norm().item())
    assert messages[-1]["values"]["gradient norm/2.weight"] == pytest.approx(weight.grad.norm().item())
    with pytest.raises(dt.ConfigError, match="matches 0 parameters"):
        dt.train(Plain, monitor="conv*")


@pytest.mark.parametrize("optim", ["SGD", "Adam"])
def test_mnist_converges_from_the_suggested_rate(optim):
    with dt.ctx(model_name="mlp", optim=optim):
        found = dt.Trainer(app("mnist").MnistEstimator).find_lr()
        result = dt.train(app("mnist").MnistEstimator, lr_initial=found.suggestion, max_ep=4)
    assert result.best["top1"] > 0.9
    assert f"try lr_initial = {found.suggestion:g}" in found.plot.read_text()


def test_the_tabular_app_converges_from_the_suggested_rate():
    estimator, config = app("tabular").TabularEstimator, ROOT / "configs/tabular.ini"
    with dt.ctx(table=ROOT / "configs/penguins.csv"):
        found = dt.Trainer(estimator, config).find_lr()
        assert dt.train(estimator, config, lr_initial=found.suggestion).best["top1"] > 0.9


def test_tensorboard_reads_the_logged_values_without_the_abandoned_ones():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    steering = Once(7, lambda t: t.command("lr", 0.5)), Once(14, lambda t: t.command("rollback", 6))
    run = dt.train(hooked(Plain, *steering, At(2, lambda t: t.show("dots", torch.rand(3, 1, 4, 4)))), tensorboard=True)
    reader = EventAccumulator(str(run.run_dir / "tensorboard")).Reload()
    logged = [(event.step, event.value) for event in reader.Scalars("valid/loss")]
    assert logged == [(row["step"], pytest.approx(row["valid"]["loss"])) for row in run.history]
    assert [event.value for event in reader.Scalars("train/lr")] == [pytest.approx(0.05)] * len(
        reader.Scalars("train/lr")
    )
    assert reader.Tags()["images"] == ["dots"]


def test_tune_keeps_only_clear_gains_and_marks_what_changes_the_numbers():
    def seconds(settings):
        if "compile" in settings:
            raise RuntimeError("no compiler")
        factors = {"threads": 0.5, "precision": 0.8, "num_workers": 0.99, "data_format": 2}
        return torch.tensor([factors[key] for key in settings]).prod().item()

    choices = [
        {"data_format": "channels_last"},
        {"threads": 1},
        {"num_workers": 2},
        {"precision": "bf16"},
        {"compile": True},
    ]
    result = tune.tune(choices, seconds, Path("tuned.ini"))
    result.write()
    ctx = dt.Trainer(Plain, "tuned.ini").ctx
    assert (result.settings, result.gain) == ({"threads": 1, "precision": "bf16"}, pytest.approx(2.5))
    assert (ctx.threads, ctx.precision) == (1, "bf16")
    assert '"bf16"  # changes the numbers' in Path("tuned.ini").read_text()


def test_tune_finds_that_a_waiting_loader_needs_workers(monkeypatch):
    class Slow(Noisy):
        def build_data(self):
            return dt.data.Data(points(500), transform=lambda x: time.sleep(DELAY / 10) or x)

    offered, candidates = [], tune.candidates
    monkeypatch.setattr(tune, "candidates", lambda parts: offered.extend(candidates(parts)) or [{"num_workers": 4}])
    assert dt.Trainer(Slow, matmul="torch").tune().settings == {"num_workers": 4}
    compiled = {"compile": True, "compile_mode": "default"}
    assert offered == [{"matmul": "onednn"}, {"num_workers": 1}, {"precision": "bf16"}, compiled]


def test_a_stream_with_a_generator_of_its_own_passes_the_check():
    class Endless(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rng = torch.Generator()

        def __iter__(self):
            return ((torch.randn(6, generator=self.rng).double(), 0) for _ in range(200))

    report = dt.Trainer(type("App", (Plain,), {"build_data": lambda _: dt.data.Data(Endless())})).check()
    assert report, str(report)
