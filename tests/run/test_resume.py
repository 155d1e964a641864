"""A resumed run ends as the unbroken one, and a start that means another run is refused."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from support.estimators import Loaded, Noisy, Plain, points
from support.hooks import At, Rates, by_hand, hooked, stop_at
from support.run_folders import assert_same, events, weights
from torch import nn

import dtrain as dt


def test_a_runs_own_config_raises_no_warning_and_a_new_batch_size_is_pointed_to_accumulate(capsys):
    dt.train(Noisy, dt.train(Noisy, model_dir="run").run_dir / "config.ini")
    assert not capsys.readouterr().err
    with pytest.raises(dt.ConfigError, match="accumulate saves memory"):
        dt.train(Noisy, model_dir="run", batch_size=5)


SETTINGS = {"optim": "AdamW", "lr_curve": [["warmup", 0.5], ["cos", 0, "rest"]], "validate_steps": 4}


@pytest.mark.parametrize(
    ("estimator", "settings"),
    [(Noisy, {}), (Loaded, SETTINGS), (Noisy, {"precision": "fp16", "accumulate": 2, "average": "ema"})],
    ids=["tensors", "dataset", "fp16 and ema"],
)
def test_a_run_stopped_at_every_step_ends_as_the_unbroken_one(estimator, settings):
    unbroken = dt.train(estimator, **settings)
    for step in range(1, 18):
        assert dt.train(hooked(estimator, stop_at(step)), model_dir="run", **settings).step == step
    resumed = dt.train(estimator, model_dir="run")
    assert_same(resumed, unbroken)
    assert [(m["s"], m["loss"]) for m in events(resumed, "tm")] == [(m["s"], m["loss"]) for m in events(unbroken, "tm")]
    assert [row["train"] for row in resumed.history] == [pytest.approx(row["train"]) for row in unbroken.history]
    assert resumed.best == unbroken.best


def test_loader_workers_leave_the_programs_own_handler_of_sigchld():
    before = signal.signal(signal.SIGCHLD, own := lambda *_: None)
    try:
        dt.train(Loaded, num_workers=1)
    finally:
        assert signal.signal(signal.SIGCHLD, before) is own


def test_loader_workers_change_nothing():
    dt.train(hooked(Loaded, stop_at(8)), model_dir="run", num_workers=2)
    assert_same(dt.train(Loaded, model_dir="run", num_workers=1), dt.train(Loaded))


@pytest.mark.quick
def test_a_run_cut_at_max_steps_and_extended_ends_as_the_unbroken_one():
    dt.train(Loaded, model_dir="run", max_steps=8)
    assert_same(dt.train(Loaded, model_dir="run", max_steps=18), dt.train(Loaded))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "rates"),
    [({"lr_initial": 0.02}, [0.02] * 4), ({"lr_curve": [["*", 0.5, "10 steps", 1]]}, [0.05, 0.05, 0.025, 0.025])],
)
def test_a_new_rate_holds_on_resume_and_the_optimizers_state_is_kept(change, rates):
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    seen = Rates()
    resumed = dt.train(hooked(Noisy, seen), model_dir="run", max_ep=2, **change)
    assert list(seen.seen.values()) == rates
    scheduled = [[f"{step} steps", "lr", rate] for step, rate in seen.seen.items()]
    assert_same(resumed, dt.train(Noisy, max_ep=2, schedule=scheduled))


@pytest.mark.parametrize("change", [{"batch_size": 5}, {"optim": "Adam"}, {"random_seed": 1}, {"samples": 60}])
def test_a_change_that_a_run_cannot_take_is_refused_with_the_reason(change):
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    with pytest.raises(dt.ConfigError, match=r"the run in run ha.* start a new run"):
        dt.train(Noisy, model_dir="run", **change)
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))


@pytest.mark.quick
def test_data_whose_labels_have_changed_their_meaning_is_refused():
    def labelled(*classes):
        return type("Named", (Noisy,), {"build_data": lambda _: dt.data.Data(points(9), about={"classes": classes})})

    dt.train(labelled("a", "b", "c"), model_dir="run")
    with pytest.raises(dt.ConfigError, match="The data has other classes than the run was trained with"):
        dt.train(labelled("a", "c", "d"), model_dir="run", max_ep=4)


@pytest.mark.quick
def test_another_model_is_refused():
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    with pytest.raises(dt.ConfigError, match="does not fit the run's checkpoint"):
        dt.train(Plain, model_dir="run")


@pytest.mark.quick
def test_a_finished_run_says_so_and_changes_nothing_unless_it_is_extended(capsys):
    def contents():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file() and path.name != ".lock"}

    first, before = dt.train(Noisy, model_dir="run"), contents()
    again = dt.train(Noisy, model_dir="run")
    assert "This run is finished" in capsys.readouterr().out
    assert (again.state, again.best, again.history) == ("finished", first.best, first.history)
    assert_same(again.model.state_dict(), first.model.state_dict())
    with pytest.raises(dt.ConfigError, match="the run is finished"):
        dt.train(Noisy, model_dir="run", lr_initial=0.5)
    assert contents() == before
    assert_same(dt.train(Noisy, model_dir="run", max_ep=5), dt.train(Noisy, max_ep=5))


def test_an_edit_to_a_users_optimizer_holds_on_resume():
    def with_rate(lr, *hooks):
        own = {"Settings": dt.Settings, "build_optimizer": lambda self: torch.optim.Adam(self.model.parameters(), lr)}
        return hooked(type("Own", (Noisy,), own | {"build_data": lambda _: dt.data.Data(points(53))}), *hooks)

    dt.train(with_rate(3e-3, stop_at(2)), model_dir="run")
    dt.train(with_rate(1e-4, rates := Rates()), model_dir="run")
    assert set(rates.seen.values()) == {1e-4}
    assert events("run", "start")[-1]["changed"] == {"lr_initial": [3e-3, 1e-4]}


def test_the_settings_of_a_start_that_failed_before_any_checkpoint_hold_and_can_all_be_changed():
    with pytest.raises(dt.Diverged):
        dt.train(Noisy, model_dir="run", lr_initial=1e30, momentum=0.5, batch_size=7)
    assert_same(dt.train(Noisy, model_dir="run", lr_initial=0.05, batch_size=10), dt.train(Noisy, momentum=0.5))


def test_each_restart_is_checked_by_its_own_settings():
    def extend(epochs, momentum):
        return dt.train(Plain, model_dir="run", max_ep=epochs, momentum_curve=[["linear", momentum, "rest"]])

    extend(1, 0.5), extend(2, 0.6)
    with pytest.raises(dt.ConfigError, match="momentum_curve would reach"):
        extend(3, 1.5)
    assert extend(4, 0.7).step == 24


@pytest.mark.quick
def test_an_edit_of_the_runs_config_is_obeyed_or_refused():
    def edit(old, new):
        Path("run/config.ini").write_text(Path("run/config.ini").read_text().replace(old, new))

    dt.train(Plain, model_dir="run", lr_initial=0.04)
    edit("max_ep = 3", "max_ep = 4")
    edit("lr_initial = 0.04", "lr_initial = 1e-2  # lower")
    with pytest.raises(dt.ConfigError, match="lr_initial has been edited, and keyword: lr_initial gives another"):
        dt.train(Plain, model_dir="run", lr_initial=0.04)
    assert (dt.train(hooked(Plain, rates := Rates()), model_dir="run").step, rates.seen[18]) == (24, 0.01)
    edit("batch_size = 10", "batch_size = 5")
    with pytest.raises(dt.ConfigError, match=r"config\.ini:\d+: \[args\] batch_size = 5: the run in run has 10"):
        dt.train(Plain, model_dir="run")


def fit(activation=nn.ReLU, train=0, valid=1, **settings):
    model = nn.Sequential(nn.Linear(6, 4), activation(), nn.Linear(4, 3))
    return dt.fit(model, points(40, train), points(20, valid), model_dir="run", **{"max_ep": 2} | settings)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"activation": nn.Tanh}, "Tanh in place of ReLU"),
        ({"train": 5, "max_ep": 4}, "training set holds other samples"),
        ({"valid": 5, "max_ep": 4}, "validation set holds other samples"),
        ({"activation": lambda: nn.ReLU(True)}, "other options in its layers"),
        ({"label_smoothing": 0.1}, "the run is finished, with 0.0"),
    ],
)
def test_another_model_other_data_or_a_changed_finished_run_is_refused_with_the_ways_on(change, cause):
    first = fit()
    with pytest.raises(dt.ConfigError, match=f"{cause}.*another model_dir.*fork_from = run"):
        fit(**change)
    assert fit(keep=5, num_workers=1).best == first.best


def test_a_schedule_entry_at_the_step_of_resume_applies_and_one_in_the_past_is_refused():
    dt.train(Plain, model_dir="run", max_ep=2, schedule=[[2, "scale", 0.5]])
    with pytest.raises(dt.ConfigError, match=r"`scale 0\.1` falls at step 6, and the run is at 12"):
        dt.train(Plain, model_dir="run", max_ep=4, schedule=[[1, "scale", 0.1]])
    settings = {"max_ep": 4, "schedule": [[2, "scale", 0.1], [2, "scale", 0.5]]}
    run = dt.train(hooked(Plain, by_hand(15, "rollback 12")), model_dir="run", **settings)
    assert_same(run, dt.train(Plain, "run/config.ini"))


def test_a_run_restored_from_its_checkpoints_alone_keeps_its_old_and_new_changes():
    def crash(_):
        raise SystemExit

    dt.train(Noisy, model_dir="first", max_ep=1)
    dt.train(hooked(Noisy, by_hand(8, "lr 0.01")), model_dir="first", max_ep=2)
    shutil.copytree("first/checkpoints", "run/checkpoints")
    with pytest.raises(SystemExit):
        dt.train(hooked(Noisy, by_hand(14, "scale 0.5"), At(16, crash)), model_dir="run", max_ep=3)
    expected = dt.train(Noisy, schedule=[["8 steps", "lr", 0.01], ["14 steps", "scale", 0.5]])
    assert_same(dt.train(Noisy, model_dir="run"), expected)


class FromFiles(Plain):
    def build_data(self):
        return dt.data.Data(torch.load(self.ctx.data_dir / "points.pt"))


@pytest.mark.parametrize("moved", ["nothing", "the project", "the run"])
def test_a_relative_path_keeps_its_meaning_from_another_working_folder(moved, monkeypatch):
    top = Path.cwd()
    for folder, seed in [("project", 0), ("elsewhere", 1)]:
        (top / folder / "data").mkdir(parents=True)
        torch.save(points(53, seed, torch.float64), top / folder / "data/points.pt")
    monkeypatch.chdir("project")
    expected = weights(dt.train(FromFiles, data_dir="data"))
    dt.train(hooked(FromFiles, stop_at(8)), data_dir="data", model_dir="runs/a")
    monkeypatch.chdir(top / "elsewhere")
    run = {
        "nothing": lambda: top / "project/runs/a",
        "the project": lambda: (top / "project").rename(top / "renamed") / "runs/a",
        "the run": lambda: (top / "project/runs/a").rename(top / "archived"),
    }[moved]()
    dt.train(hooked(FromFiles, stop_at(10)), model_dir=run)
    assert_same(dt.train(FromFiles, model_dir=run), expected)
