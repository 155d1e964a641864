"""A profile names what is slow, and leaves the weights alone."""

import csv
import json
import time
from pathlib import Path

import pytest
import torch
from support.commands import exit_status
from support.estimators import Noisy, points
from support.hooks import At, hooked
from support.run_folders import assert_same, events
from support.waiting import DELAY
from torch import nn

import dtrain as dt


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
