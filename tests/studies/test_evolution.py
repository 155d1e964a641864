"""Population-based training: what it selects, what it keeps, and that it can be repeated to the bit."""

import math
import signal
from pathlib import Path

import pytest
import torch
from support.commands import exit_status
from support.estimators import Noisy, Plain, points
from support.hooks import At, by_hand, hooked
from support.run_folders import assert_same, checkpoints, events, weights

import dtrain as dt
from dtrain.studies.resources import Resources
from dtrain.summaries.lineage import Lineage
from dtrain.summaries.study_index import read_index

RATES = {"lr_initial": {"log": [1e-4, 1]}}


def evolve(app=Plain, space=RATES, **settings):
    defaults = {"trials": 4, "evolve_rounds": 3, "best_metric": "loss", "jobs": 2}
    return dt.sweep(app, space, evolve=True, **defaults | settings)


def lineage_of(study):
    return Lineage.read(study.folder / read_index(study.folder).lineage)


def figures(study):
    return [row | {"run_dir": row["run_dir"].name} for row in study.table]


def latest_descendant(study):
    return max((row for row in study.table if row["state"] == "finished"), key=lambda row: len(row["schedule"]))


def assert_best_ini_repeats(app, study):
    again = dt.train(app, study.folder / "best.ini")
    assert_same(again, study.best["run_dir"])
    assert_same(weights(again, "best"), weights(study.best["run_dir"], "best"))
    return again


class Mixed(Noisy):
    class Settings(Noisy.Settings):
        shift: float = dt.setting(0.0, "Added to the inputs in training.", live=True)

    def build_data(self):
        x, y = points(40, 2)
        return dt.data.Data(dt.data.Mix({"clean": points(53), "wrong": (x, (y + 1) % 3)}), points(21, 1))

    def forward(self, inputs):
        return self.model(inputs + self.ctx.shift * self.model.training)

    def build_hooks(self):
        return [dt.Plateau(patience=1, factor=0.5, threshold=0.3)]


def test_best_ini_gives_the_winners_bits_in_one_run_and_so_does_each_members_schedule():
    space = RATES | {
        "momentum": [0, 0.5, 0.9],
        "shift": {"linear": [0, 1]},
        "mix": {"clean": 1, "wrong": {"log": [0.01, 10]}},
        "batch_size": [8, 10],
    }
    shared = {"lr_curve": [["warmup", "10%"], ["cos", 0, "rest"]], "average": "ema", "average_decay": 0.5}
    study = evolve(Mixed, space, evolve_rounds=5, schedule=[["70%", "scale", 0.9]], model_dir="study", **shared)
    assert len(study.best["schedule"]) > 1
    again = assert_best_ini_repeats(Mixed, study)
    assert again.best == study.best["best"] and "fork_from = null" in Path("study/best.ini").read_text()

    row = latest_descendant(study)
    assert {entry[2] for entry in row["schedule"] if entry[1] == "set"} >= {"shift", "mix"}
    lineage = lineage_of(study)
    founder = lineage.ancestry(lineage.find(row["run_dir"].name)[0])[0]
    config = study.folder / founder.runs[0].folder / "config.ini"
    assert_same(dt.train(Mixed, config, schedule=row["schedule"]), row["run_dir"])


@pytest.fixture(scope="module")
def evolved(tmp_path_factory):
    return evolve(Noisy, model_dir=tmp_path_factory.mktemp("evolved"))


def test_the_worse_half_goes_on_from_the_best_with_another_rate(evolved):
    lineage = lineage_of(evolved)
    assert [len(lineage.rounds), len(lineage.members), len(lineage.population)] == [2, 8, 4]
    for number, ended in enumerate(lineage.rounds, 1):
        ranked = sorted(ended.scores, key=ended.scores.get)
        children = [member for member in lineage.members if member.born == number]
        assert ended.replaced == ranked[2:] and [child.parent for child in children] == [ranked[0]] * 2
        parent = lineage.members[ranked[0]]
        for child in children:
            (run,) = child.runs
            start = events(evolved.folder / run.folder, "start")[0]
            assert start["s"] == run.step == 6 * number and Path(start["parent"]["run"]).name == parent.runs[0].folder
            rate = child.values["lr_initial"]
            assert rate != parent.values["lr_initial"] and 1e-4 <= rate <= 1
            assert events(evolved.folder / run.folder, "tb")[-1]["lr"] == pytest.approx(rate)
        for member, score in ended.scores.items():  # as it stood, and not at its best
            validations = events(evolved.folder / lineage.members[member].runs[0].folder, "tm")
            assert score == next(valid["loss"] for valid in validations if valid["s"] == 6 * number)


def test_only_the_population_keeps_checkpoints(evolved):
    assert [row["state"] for row in evolved.table] == ["finished"] * 4 + ["pruned"] * 4
    for row in evolved.table:
        is_kept = row["state"] == "finished"
        assert bool(checkpoints(row["run_dir"])) == bool(list(row["run_dir"].glob("*.pt"))) == is_kept


def test_it_depends_neither_on_the_jobs_nor_on_the_checkpoints_and_is_not_run_twice(evolved):
    study = evolve(Noisy, jobs=1, model_dir="study", keep=1, save_minutes=1e-9)
    assert figures(study) == figures(evolved)
    assert_same(study.best["run_dir"], evolved.best["run_dir"])
    Path("study").rename("moved")
    assert figures(evolve(Noisy, model_dir="moved")) == figures(evolved)
    assert len(list(Path("moved").glob("*/trial.json"))) == 8


@pytest.mark.quick
def test_its_threads_do_not_follow_the_jobs(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    ctx = dt.Trainer(Plain, device="cpu").ctx
    assert {Resources(ctx, jobs, 8, same_bits=True).threads for jobs in (None, 1, 2, 8)} == {4}


def test_a_member_has_a_trial_for_each_seed_and_may_begin_as_a_fork():
    parent = dt.train(Plain, max_steps=4, best_metric="loss").run_dir
    study = evolve(space=RATES | {"random_seed": [0, 1]}, trials=2, fork_from=parent, max_steps=13)
    lineage = lineage_of(study)
    assert [[run.step for run in member.runs] for member in lineage.members[2:]] == [[7, 7], [10, 10]]
    for member in lineage.members[2:]:
        for seed, run in enumerate(member.runs):
            start = events(study.folder / run.folder, "start")[0]
            assert start["settings"]["random_seed"] == seed
            assert Path(start["parent"]["run"]).name == lineage.members[member.parent].runs[seed].folder
    assert study.best["count"] == 2
    assert_best_ini_repeats(Plain, study)


class Fragile(Plain):
    def step(self, batch):
        return super().step(batch).loss * (math.nan if self.ctx.lr_initial > 5e-3 or Path("broken").exists() else 1)


def test_every_failed_member_is_replaced_and_a_failed_population_is_tried_again():
    Path("broken").touch()
    with pytest.raises(dt.Error, match="Every trial has failed"):
        evolve(Fragile, {"lr_initial": {"log": [1e-3, 1]}}, evolve_rounds=2, model_dir="study")
    Path("broken").unlink()
    study = evolve(Fragile, {"lr_initial": {"log": [1e-3, 1]}}, evolve_rounds=2, model_dir="study")
    assert [row["state"] for row in study.table] == ["finished"] * 4 + ["failed"] * 3


def test_a_member_that_finishes_early_keeps_its_checkpoints_and_is_no_parent():
    def stop_the_ends(trainer):
        if not 1e-3 < trainer.ctx.lr_initial < 0.1:
            trainer.command("stop")

    study = evolve(hooked(Plain, At(5, stop_the_ends)), validate_steps=5, evolve_rounds=2, model_dir="study")
    stopped = [row["run_dir"] for row in study.table if row["reason"] == "early stopping"]
    lineage = lineage_of(study)
    assert len(stopped) == 2 and all(map(checkpoints, stopped)) and len(lineage.members) == 6
    assert not {lineage.find(folder.name)[0] for folder in stopped} & {member.parent for member in lineage.members}


def test_a_member_that_was_changed_by_hand_has_no_descendants_and_does_not_win():
    def help_the_slowest(trainer):
        if trainer.ctx.lr_initial < 2e-5:
            by_hand(1, "lr 0.1").function(trainer)

    study = evolve(hooked(Plain, At(1, help_the_slowest)), {"lr_initial": {"log": [1e-5, 1e-3]}}, evolve_rounds=2)
    (steered,) = [row for row in study.table if row["state"] == "steered"]
    assert steered["score"] < study.best["score"]
    assert lineage_of(study).find(steered["run_dir"].name)[0] not in [each.parent for each in lineage_of(study).members]


def test_a_population_in_mid_course_is_not_trained_on_with_other_data():
    class App(Plain):
        def build_data(self):
            return dt.data.Data(points(53, int(Path("other").exists()), torch.float64), points(21, 1, torch.float64))

        def step(self, batch):
            if self.progress.step == 7 and not Path("interrupted").exists():
                Path("interrupted").touch()
                signal.raise_signal(signal.SIGTERM)
            return super().step(batch)

    with pytest.raises(KeyboardInterrupt):
        evolve(App, model_dir="study", jobs=1)
    Path("other").touch()
    with pytest.raises(dt.ConfigError, match="holds other samples"):
        evolve(App, model_dir="study")
    Path("other").unlink()
    assert figures(evolve(App, model_dir="study")) == figures(evolve(App))


def test_the_command_line_prints_the_schedule_and_a_grid_in_its_folder_has_trials_of_its_own(capsys):
    Path("a.ini").write_text("[args]\nmodel_dir = study\n[sweep]\nlr_initial = [0.001, 0.01]")
    assert exit_status(Plain, "sweep", "-c", "a.ini", "--evolve", "--trials=2", "--evolve_rounds=2") == 0
    assert "from step  lr_initial" in capsys.readouterr().out
    assert [row["step"] for row in dt.sweep(Plain, config="a.ini").table] == [18, 18]
    assert len(list(Path("study").glob("*/trial.json"))) == 5


def test_an_app_keeps_its_own_setting_evolve():
    class App(Plain):
        class Settings(Plain.Settings):
            evolve: int = 0

    study = dt.sweep(App, {"momentum": [0.5]}, evolve=3, max_steps=1)
    assert not study.evolved and events(study.best["run_dir"], "start")[0]["settings"]["evolve"] == 3


@pytest.mark.quick
@pytest.mark.parametrize(
    ("space", "settings", "words"),
    [
        ({"optim": ["SGD", "Adam"], "max_ep": [1, 2]}, {}, "none of those is swept"),
        ({"lr_initial": {"linear": [0, 1]}}, {}, "cannot be 0"),
        (RATES, {"prune": True}, "only one of the two"),
        (RATES, {"trials": 1}, "two members or more"),
        (RATES, {"evolve_rounds": 0}, "evolve_rounds = 0"),
        (RATES, {"replay": "a"}, "as a schedule"),
        ({"mix": {"log": [1, 2]}}, {}, "give each entry a range"),
        ({"mix": {"a": {"log": [0, 2]}}}, {}, "starts above 0"),
        ({"mix": {"a": ["many"]}}, {}, "mix = "),
    ],
)
def test_mistakes_are_named_before_anything_is_written(space, settings, words):
    with pytest.raises(dt.ConfigError, match=words):
        evolve(Plain, space, **settings)
    assert not list(Path().iterdir())
