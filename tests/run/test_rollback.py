"""Rolling back a run that is not live, or has no checkpoint yet."""

import json
from pathlib import Path

import pytest
from support.estimators import Plain
from support.hooks import by_hand, hooked, stop_at
from support.run_folders import assert_same, status

import dtrain as dt
from dtrain.link.messages import Command
from dtrain.storage import offline

pytestmark = pytest.mark.quick


def roll_back(step):
    offline.rollback(Path("run"), Command(a="rollback", val=step))


@pytest.mark.parametrize("of_an_earlier_version", [False, True])
def test_the_checkpoints_keep_the_runs_metric(of_an_earlier_version):
    run = dt.train(Plain, model_dir="run")
    tree = Path("run/checkpoints/tree.json")
    assert json.loads(tree.read_text())["metric"] == "top1"
    if of_an_earlier_version:
        tree.write_text(json.dumps(json.loads(tree.read_text()) | {"metric": "loss", "sign": -1}))
    roll_back(6)
    metric, kept = offline.listing(Path("run"))
    assert (metric, [row["score"] for row in kept]) == ("top1", [row["valid"]["top1"] for row in run.history[::2]])


def test_a_run_is_finished_again_at_its_end_unless_it_has_been_extended():
    dt.train(Plain, model_dir="run")
    states = []
    for step in (6, 18, 6):
        roll_back(step)
        states.append((status("run")["state"], status("run")["reason"]))
    assert states == [("stopped", "rollback"), ("finished", "max_ep"), ("stopped", "rollback")]
    dt.train(hooked(Plain, stop_at(14)), model_dir="run", max_ep=5)
    roll_back(18)
    assert status("run")["state"] == "stopped"


def test_undoing_a_rollback_brings_back_the_settings_that_it_took_back():
    for folder in ("run", "unbroken"):
        dt.train(hooked(Plain, stop_at(8)), model_dir=folder)
        dt.train(hooked(Plain, stop_at(14)), model_dir=folder, lr_initial=0.5, label_smoothing=0.25)
    roll_back(8)
    roll_back(14)
    assert_same(dt.train(Plain, model_dir="run"), dt.train(Plain, model_dir="unbroken"))


def test_a_run_without_a_checkpoint_can_be_rolled_back_to_its_start():
    ruined = hooked(Plain, by_hand(3, "rollback"))
    assert_same(dt.train(ruined, model_dir="run"), dt.train(Plain))
    assert "branch left at 3" in [why for row in offline.listing(Path("run"))[1] for why in row["why"]]
