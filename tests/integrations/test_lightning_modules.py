"""Six modules of different kinds train as under Lightning, resume exactly, and can be steered and swept."""

import subprocess

import pytest
from support import lightning_runs
from support.commands import launcher
from support.hooks import by_hand
from support.lightning_runs import assert_equals_lightning, logged, make
from support.repository import ROOT
from support.run_folders import answers, assert_same, weights
from support.scenarios import lightning_ranks as on_ranks

import dtrain as dt
from benchmarks.lightning_works import WORKS

each_work = pytest.mark.parametrize("work", WORKS)


def fit(work, **settings):
    return dt.fit(*make(work, shuffle=True), max_ep=2, **settings)


@each_work
def test_it_ends_with_lightnings_weights_and_scores(work):
    result, _ = assert_equals_lightning(lambda: WORKS[work](lightning_runs.SAMPLES, False))
    assert result.state == "finished"


@each_work
def test_resumed_in_mid_epoch_and_rolled_back_it_has_the_same_bits(work):
    unbroken = fit(work, schedule=[["2 steps", "scale", 0.5]])
    stops = [["2 steps", "scale", 0.5], ["3 steps", "stop"], [1, "stop"], ["6 steps", "stop"]]
    assert [fit(work, model_dir="a", schedule=stops).state for _ in range(3)] == ["stopped"] * 3
    resumed = fit(work, model_dir="a", schedule=stops, hooks=[by_hand(7, "lr 0.5"), by_hand(8, "rollback")])
    assert [command for command, _, _ in answers(resumed)][-2:] == ["lr 0.5", "rollback"]
    assert_same(resumed, unbroken)
    assert logged(resumed.model) == logged(unbroken.model)
    for ours, theirs in zip(resumed.history, unbroken.history, strict=True):
        assert (ours["lr"], ours["valid"]) == (theirs["lr"], theirs["valid"])
        assert ours["train"] == pytest.approx(theirs["train"], rel=1e-12)


@pytest.mark.slow
@each_work
def test_a_sweep_of_the_rate_trains_as_single_runs_do(work):
    estimator = dt.from_lightning(*make(work, shuffle=True))
    study = dt.sweep(estimator, {"lr_initial": [1e-4, 1e-3]}, max_ep=1, jobs=1, model_dir="study")
    trials = {row["lr_initial"]: weights(row["run_dir"]) for row in study.table}
    assert_same(trials[1e-3], dt.train(estimator, max_ep=1, lr_initial=1e-3))
    assert not all(trials[1e-4][name].equal(weight) for name, weight in trials[1e-3].items())


@pytest.mark.slow
def test_two_ranks_equal_one(tmp_path):
    command = [*launcher("torchrun", 2), ROOT / "tests/support/scenarios/lightning_ranks.py"]
    alone = {name: on_ranks.train(name, f"{name}-alone") for name in on_ranks.CASES}
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    assert "not tested" not in done.stdout
    for name in on_ranks.CASES:
        assert_same(alone[name], tmp_path / name, 2e-5)
        for ours, theirs in zip(on_ranks.train(name, name).history, alone[name].history, strict=True):
            assert ours["lr"] == theirs["lr"]
            assert ours["train"] == pytest.approx(theirs["train"], rel=1e-4)
            assert ours["valid"] == pytest.approx(theirs["valid"], rel=1e-4)
