"""A fork starts from another run's whole state, at any step, and with any settings changed."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from support.commands import ctl, exit_status
from support.estimators import Noisy, Plain, points
from support.hooks import At, Rates, by_hand, hooked
from support.run_folders import assert_same, checkpoints, events, weights
from torch import nn

import dtrain as dt
from dtrain.storage.checkpoints import read_tree


class App(Noisy):
    class Settings(Noisy.Settings):
        max_ep: int = 6
        optim: str = "AdamW"
        average: str = "ema"
        keep: int = 2
        classes: int = 3
        lr_curve: list = [["warmup", 1], ["cos", 0, "rest"]]  # noqa: RUF012

    def build_model(self):
        model = super().build_model()
        model[4] = nn.Linear(12, self.ctx.classes)
        return model

    def build_hooks(self):
        return [dt.Plateau(patience=1, threshold=0.3, factor=0.9)]


def contents(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("at", ["latest", "best", 5, "80%", "9 steps", "17 steps", 2.5])
def test_a_fork_with_no_change_ends_as_its_parent_and_outlives_it(at):
    parent = dt.train(hooked(App, by_hand(3, "scale 0.5"), by_hand(8, "set weight_decay 0.3")), model_dir="parent")
    last, best, before = weights(parent), weights(parent, "best"), contents("parent")
    fork = dt.train(App, fork_from="parent", fork_at=at, model_dir="fork")
    assert contents("parent") == before
    shutil.rmtree("parent")
    assert_same(fork, last)
    assert_same(weights(fork, "best"), best)
    assert [(row["step"], row["valid"]) for row in fork.history] == [
        (row["step"], row["valid"]) for row in parent.history
    ]
    assert Path(events(fork, "start")[-1]["parent"]["run"]).name == "parent"
    assert dt.train(App, model_dir="fork", max_ep=7).step == 42


def test_a_step_is_reached_through_the_parents_restarts_and_rollbacks():
    dt.train(App, model_dir="parent", max_ep=2, keep=1)
    steering = by_hand(15, "lr 9"), by_hand(17, "rollback")
    dt.train(hooked(App, *steering), model_dir="parent", max_ep=4, label_smoothing=0.2, lr_initial=0.02)
    parent = dt.train(App, model_dir="parent", max_ep=6)
    for step in checkpoints(parent)[:-1]:
        shutil.rmtree(f"parent/checkpoints/step-{step:08d}")
    assert_same(dt.train(App, fork_from="parent", fork_at="20 steps"), parent)


@pytest.mark.parametrize("at", [2, 5])
def test_cooling_down_from_an_epoch_is_one_command_and_equals_a_run_planned_so(at, capsys):
    dt.train(App, model_dir="parent", lr_curve=[], keep=1)
    curve = f"[[hold, {at}], [linear, 0, rest]]"
    words = "--fork_from", "parent", "--fork_at", at, "--lr_curve", curve, "--max_ep", at + 1
    assert exit_status(App, *words, "--model_dir=fork") == 0
    assert f"parent at step {6 * at}" in capsys.readouterr().out
    scales = [
        [f"{ack['s']} steps", "scale", ack["val"]]
        for ack in events("parent", "ack")
        if ack["s"] <= 6 * at and ack["a"] == "scale"
    ]
    planned = [[f"{6 * at} steps", "reset"]] if scales else []
    fresh = dt.train(App, lr_curve=[["hold", at], ["linear", 0, "rest"]], max_ep=at + 1, schedule=planned)
    assert_same("fork", fresh)


@pytest.mark.parametrize("batch_size", [5, 20])
def test_with_another_batch_size_the_curve_goes_on_from_the_same_place_in_the_data(batch_size):
    dt.train(Plain, model_dir="parent", samples=60, max_ep=4, lr_curve=[["linear", 0, "rest"]], keep=9)
    app, steps = hooked(Plain, rates := Rates()), 160 // batch_size
    settings = {"fork_from": "parent", "fork_at": "8 steps", "batch_size": batch_size, "schedule": [[3, "stop"]]}
    assert dt.train(app, model_dir="fork", **settings).history[-1]["epoch"] == 3
    fork = dt.train(app, model_dir="fork")
    assert (fork.step, fork.history[-1]["epoch"]) == (8 + steps, 4)
    assert [rates.seen[8 + n] for n in range(steps)] == pytest.approx(
        [0.05 * (160 - n * batch_size) / 240 for n in range(steps)]
    )
    assert_same(dt.train(Plain, fork_from="fork", fork_at=2, schedule=[]), fork)


@pytest.mark.parametrize(
    "change",
    [{"optim": "SGD"}, {"samples": 80}, {"valid_samples": 40}, {"freeze": "0"}, {"average": "none"},
     {"classes": 5}, {"random_seed": 1}, {"lr_groups": {"4": 2}}],
    ids=str,
)  # fmt: skip
def test_what_a_resume_refuses_a_fork_takes_and_then_resumes_exactly(change):
    parent = dt.train(App, model_dir="parent", average_start=99)
    seen = []
    look = At(31, lambda trainer: seen.append(trainer.model[0].weight.detach().to("cpu", copy=True)))
    fork = dt.train(hooked(App, look), fork_from="parent", fork_at=5, max_ep=8, **change)
    torch.testing.assert_close(seen[0], weights(parent)["0.weight"], rtol=0, atol=0.1)
    assert not change.get("freeze") or seen[0].equal(weights(fork)["0.weight"])
    dt.train(App, fork_from="parent", fork_at=5, max_ep=8, model_dir="cut", schedule=[["33 steps", "stop"]], **change)
    assert_same(dt.train(App, model_dir="cut"), fork)
    assert dt.Trainer(App, model_dir=fork.run_dir).validate() == fork.best


def test_a_live_parent_is_forked_and_goes_on_unaffected():
    forks = []
    run = dt.train(
        hooked(App, At(20, lambda _: forks.append(dt.train(App, fork_from="parent", fork_at=2)))), model_dir="parent"
    )
    assert_same(run, forks[0])
    assert_same(run, dt.train(App))


def test_a_fork_that_is_stopped_on_its_way_keeps_its_own_settings():
    dt.train(App, model_dir="parent")
    settings = {"fork_from": "parent", "fork_at": "5 steps", "optim": "SGD"}
    with pytest.raises(KeyboardInterrupt):
        dt.train(hooked(App, At(2, lambda _: signal.raise_signal(signal.SIGTERM))), model_dir="fork", **settings)
    assert_same(dt.train(App, model_dir="fork"), dt.train(App, **settings))


@pytest.mark.quick
def test_a_branch_is_forked():
    left = weights(dt.train(hooked(App, by_hand(8, "scale 0.1")), model_dir="parent"))
    ctl("parent", "rollback")
    dt.train(App, model_dir="parent", schedule=[[2, "stop"]])
    assert_same(dt.train(App, fork_from="parent", fork_at=4), left)


def test_a_fit_is_forked_onto_other_data_at_a_checkpoint_only():
    def fit(seed, first=0, **settings):
        torch.manual_seed(first)
        model = nn.Linear(6, 3)
        return dt.fit(model, points(40, seed), optimizer=torch.optim.Adam(model.parameters(), 0.01), **settings)

    parent = fit(0, model_dir="parent", batch_size=10, max_ep=3, lr_curve=[["cos", 0, "rest"]])
    assert_same(fit(0, fork_from="parent", fork_at="6 steps"), parent)
    assert fit(1, fork_from="parent", max_ep=4).step == 16
    with pytest.raises(dt.ConfigError, match=r"other samples.*Fork at one of its checkpoints"):
        fit(1, fork_from="parent", fork_at="6 steps", model_dir="fork")
    assert fit(1, fork_from="parent", fork_at=2, model_dir="fork").step == 12
    with pytest.raises(dt.ConfigError, match="begins with other weights"):
        fit(0, first=1, fork_from="parent", fork_at="2 steps")


def test_a_fork_with_another_validation_set_has_a_best_of_its_own_and_an_earlier_step_is_the_parents():
    parent = dt.train(Plain, model_dir="parent")
    dt.train(Plain, fork_from="parent", valid_samples=40, max_ep=5, model_dir="fork")
    assert read_tree(Path("fork")).scored_after == 18
    assert_same(dt.train(Plain, fork_from="fork", fork_at=1), parent)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fork_from": "absent"}, "not a run folder"),
        ({"fork_at": 2}, "Give fork_from too"),
        ({"fork_from": "parent", "fork_at": 12}, "step 72, and parent has come to step 18. A bare number is in epochs"),
        ({"fork_from": "parent", "fork_at": "soon"}, "not a length"),
        ({"fork_from": "parent", "model_dir": "parent"}, "it has begun already"),
    ],
)
def test_a_fork_that_cannot_be_made_is_refused(settings, cause):
    dt.train(Plain, model_dir="parent")
    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(Plain, **settings)
    assert not Path("runs").exists()


def test_an_app_that_had_one_of_the_names_keeps_it():
    class Own(Plain):
        class Settings(Plain.Settings):
            fork_at: int = dt.setting(3, "The layer at which the model forks.")
            on_spike: bool = False

    run = dt.Trainer(Own, fork_at=2, on_spike=True, cache={"folder": "x"}, model_dir="run")
    assert_same(run.train(), dt.train(Plain))
    ctx = dt.Trainer(Own, model_dir="run").ctx
    assert (ctx.fork_at, ctx.on_spike, ctx.cache.folder) == (2, True, "x")
