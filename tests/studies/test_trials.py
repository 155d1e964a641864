"""What sets a trial apart from another, and what must not pass from one to the next."""

import multiprocessing
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from support.estimators import Plain, points
from support.hooks import by_hand, hooked, stop_at
from support.run_folders import assert_same, checkpoints, events

import dtrain as dt
from dtrain.studies import workers

RATES = {"lr_initial": [0.01, 0.1]}


def sweep(app, space=RATES, **settings):
    return dt.sweep(app, space, **{"model_dir": "study", "jobs": 1, "max_ep": 1, "best_metric": "loss"} | settings)


def folders(study):
    return {row["run_dir"] for row in study.table}


def scores(study):
    return {tuple(row[key] for key in study.swept): row["score"] for row in study.table}


def scaled(default=1.0, factor=1.0):
    class Scaled(Plain):
        class Settings(Plain.Settings):
            scale: float = default

        def forward(self, inputs):
            return self.model(inputs * self.ctx.scale * factor)

    return Scaled


def test_making_the_winner_the_default_changes_no_trial(capsys):
    first, again = (sweep(scaled(default), {"scale": [0.01, 1.0]}) for default in (0.01, 1.0))
    assert (first.table, first.best["scale"]) == (again.table, 1.0) and not capsys.readouterr().err
    assert "scale = 1.0" in Path("study/best.ini").read_text()


def test_another_default_of_a_shared_setting_gives_other_trials():
    first, other = sweep(scaled(0.5)), sweep(scaled(2.0))
    assert not folders(first) & folders(other)
    assert folders(sweep(scaled(2.0), scale=0.5)) == folders(first)


def test_an_app_may_gain_a_setting():
    def app(**settings):
        return type("App", (Plain,), {"Settings": type("Settings", (Plain.Settings,), settings | {"__module__": "a"})})

    assert folders(sweep(app())) == folders(sweep(app(more=1, __annotations__={"more": int})))


def test_a_setting_that_follows_a_swept_one_does_not_depend_on_the_order_of_the_space():
    Path("a.ini").write_text("[args]\nscale = ${lr_initial}")
    first, again = (sweep(scaled(), {"lr_initial": rates}, config="a.ini") for rates in ([0.1, 0.2], [0.2, 0.1]))
    assert first.table == again.table


@pytest.mark.parametrize("trials", [None, 2])
def test_changed_code_is_said_and_its_trials_are_ranked_apart_unless_they_are_kept(trials, capsys):
    space = {"lr_initial": {"log": [0.01, 0.1]}} if trials else RATES
    first = sweep(scaled(factor=1), space, trials=trials)
    mended = sweep(scaled(factor=2), space, trials=trials)
    assert capsys.readouterr().err.count("code has changed since the study's last start (factor in Scaled.") == 1
    assert not folders(first) & folders(mended) and scores(first) != scores(mended)
    for keep in (True, True, False):
        assert sweep(scaled(factor=2.0), space, trials=trials, keep_trials=keep).table == mended.table
    assert not capsys.readouterr().err


def test_a_changed_loss_gives_other_trials_which_keep_trials_can_still_take_back():
    def app(smoothing):
        class Smoothed(Plain):
            def build_criterion(self):
                return torch.nn.CrossEntropyLoss(label_smoothing=smoothing)

        return Smoothed

    first = sweep(app(0.0))
    assert not folders(first) & folders(sweep(app(0.1)))
    assert folders(sweep(app(0.1), keep_trials=True)) == folders(first)


def test_other_first_weights_give_other_trials_and_missing_ones_are_said(capsys):
    def save(seed):
        torch.manual_seed(seed)
        torch.save(Plain().build_model().state_dict(), "first.pt")
        return folders(sweep(Plain, init_from="first.pt"))

    first, same, other = save(1), save(1), save(2)
    assert first == same and not first & other and not capsys.readouterr().err
    Path("first.pt").unlink()
    assert folders(sweep(Plain, init_from="first.pt")) == other
    assert capsys.readouterr().err.count("had this start cannot be told") == 1


def test_a_fork_is_known_by_its_parents_state_and_by_the_settings_that_it_does_not_inherit():
    def forks(**settings):
        return folders(sweep(Plain, {"lr_initial": [0.1]}, fork_from="parent", max_ep=3, **settings))

    dt.train(hooked(Plain, stop_at(6)), model_dir="parent", momentum=0.5)
    latest, fixed = forks(), forks(fork_at=1)
    assert forks() == latest != forks(momentum=0.9)
    dt.train(Plain, model_dir="parent", max_ep=2, keep=1)
    assert forks() != latest and forks(fork_at=1) == fixed
    Path("parent").rename("earlier")
    dt.train(scaled(2.0), model_dir="parent", momentum=0.5, max_ep=1)
    assert forks(fork_at=1) != fixed


def test_a_fork_is_the_same_trial_after_its_parent_has_dropped_the_checkpoint():
    def forks():
        return folders(sweep(Plain, {"lr_initial": [0.1]}, fork_from="parent", fork_at="6 steps", max_ep=3))

    dt.train(hooked(Plain, stop_at(6)), model_dir="parent", max_ep=4, keep=1, validate_steps=1)  # a message a step
    first = forks()
    dt.train(Plain, model_dir="parent")
    assert 6 not in checkpoints("parent") and forks() == first


def test_forks_are_not_steered_by_their_own_settings_or_their_parents_changes():
    dt.train(hooked(Plain, by_hand(2, "scale 0.5")), model_dir="parent", max_ep=1)
    study = sweep(Plain, fork_from="parent", max_ep=2)
    assert [row["state"] for row in study.table] == ["finished"] * 2 and study.best["lr_initial"] == 0.1


def test_a_start_that_changes_during_the_study_fails_the_later_trials():
    class Overwriting(Plain):
        def build_hooks(self):
            torch.save(self.build_model().state_dict(), "first.pt")
            return []

    torch.save(Plain().build_model().state_dict(), "first.pt")
    first, second = sweep(Overwriting, init_from="first.pt").table
    assert first["state"] == "finished" and "has changed since the study began" in second["reason"]


@pytest.mark.parametrize("given", [{}, {"accumulate": 1}], ids=["default", "given"])
def test_a_study_of_format_2_goes_on_without_the_trial_that_a_new_default_would_mistake(capsys, given):
    settings = {"max_ep": 1, "best_metric": "loss", "threads": 1, "accumulate": 1}  # which was format 2's default
    for name, scale, hooks in (("7b8945ba69", 0.01, []), ("4ae4f4eaf3", 0.5, [stop_at(2)])):  # the default was 0.01
        dt.train(hooked(scaled(0.01), *hooks), model_dir=f"study/scale={scale}-{name}", scale=scale, **settings)
    study = sweep(scaled(1.0), {"scale": [0.5, 1.0]}, **given)
    starts = {row["scale"]: len(events(row["run_dir"], "start")) for row in study.table}
    assert starts == {0.5: 2, 1.0: 1} and Path("study/scale=0.01-7b8945ba69") not in folders(study)
    assert sweep(scaled(1.0), {"scale": [0.5, 1.0]}, **given).table == study.table
    assert capsys.readouterr().err.count("An earlier dtrain made some trials") == 1


def test_a_point_whose_score_is_nan_for_one_seed_does_not_win(capsys):
    class Unlucky(Plain):
        def valid_step(self, batch):
            lost = (self.ctx.lr_initial, self.ctx.random_seed) == (0.1, 1)
            return {"error": float("nan") if lost else 1 - self.ctx.lr_initial}

    study = sweep(Unlucky, RATES | {"random_seed": [0, 1]}, best_metric="error", best_mode="min")
    assert [(row["lr_initial"], row["count"]) for row in study.summary] == [(0.01, 2), (0.1, 1)]
    assert study.summary[1]["score"] is None and "random_seed=1 has no finite error" in capsys.readouterr().err
    assert sweep(Unlucky, {"random_seed": [0, 1]}, lr_initial=0.1, best_metric="error", best_mode="min").best is None
    assert not Path("study/best.ini").exists()


@pytest.mark.parametrize("own_init", [False, True])
@pytest.mark.parametrize("place", ["built", "cached", "closure", "list"])
def test_labels_that_a_trial_edits_do_not_reach_the_next(place, own_init):
    def app():
        load = cache(points) if place == "cached" else points
        held = points(20, 0, torch.float64)
        rows = [[x, int(y)] for x, y in zip(*held, strict=True)]

        class Editing(Plain):
            def build_data(self):
                self.train = {"closure": held, "list": rows}.get(place) or load(20, 0, torch.float64)
                return dt.data.Data(self.train)

            def build_model(self):
                if place == "list":
                    self.train[0][1] = (self.train[0][1] + 1) % 3
                else:
                    labels = self.train[1].numpy() if own_init else self.train[1].data
                    labels[0] = (labels[0] + 1) % 3
                return super().build_model()

        return type("Own", (Editing,), {"__init__": lambda self: Plain.__init__(self)}) if own_init else Editing

    for row in sweep(app()).table:
        assert_same(row["run_dir"], dt.train(app(), row["run_dir"] / "config.ini"))


def test_the_debug_log_says_why_data_is_built_anew():
    class Holding(Plain):
        def build_data(self):
            self.rows = (row for row in range(3))
            return super().build_data()

    for row in sweep(Holding, debug={"level": "DEBUG"}).table:
        assert "cannot pickle 'generator'" in (row["run_dir"] / "log.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("trials", "loaders"), [("fork", None), ("spawn", None), ("spawn", "spawn")])
def test_trials_with_loader_workers_train(trials, loaders, monkeypatch):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            Path(f"read-{os.getpid()}").touch()
            return tuple(column[index] for column in points(20, 0, torch.float64))

    class Loaded(Plain):
        def build_data(self):
            return dt.data.Data(Rows(), transform=lambda x: 2 * x)

    monkeypatch.setattr(workers, "start_method", lambda: trials)
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(loaders, force=True)
    try:
        study = sweep(Loaded, {"momentum": [0.5] if loaders else [0, 0.5]}, num_workers=1, max_ep=2)
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert {row["state"] for row in study.table} == {"finished"} and len(list(Path().glob("read-*"))) > 1
    for row in study.table:
        assert_same(row["run_dir"], dt.train(Loaded, row["run_dir"] / "config.ini", num_workers=0))
