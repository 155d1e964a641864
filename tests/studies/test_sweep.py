import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import SecretStr
from support.commands import exit_status
from support.estimators import Noisy, Plain, points
from support.hooks import At, by_hand, hooked
from support.run_folders import assert_same, events, status, weights

import dtrain as dt
from dtrain.studies import workers

RATES = {"lr_initial": [0.0001, 0.001, 0.01, 0.1]}


def figures(study):
    return [{key: value for key, value in row.items() if key != "run_dir"} for row in study.table]


def starts(study):
    return {row["run_dir"].name: len(events(row["run_dir"], "start")) for row in study.table}


@pytest.mark.quick
def test_a_grid_gives_ordinary_runs_and_their_means_over_seeds():
    study = dt.sweep(Noisy, {"lr_initial": [0.0001, 0.1], "random_seed": [0, 1]}, jobs=2, best_metric="loss")
    alone = {
        (row["lr_initial"], row["random_seed"]): dt.train(Noisy, row["run_dir"] / "config.ini") for row in study.table
    }
    assert len(alone) == 4
    for row in study.table:
        assert_same(row["run_dir"], again := alone[row["lr_initial"], row["random_seed"]])
        assert (row["best"], row["score"]) == (again.best, again.best["loss"])
    assert [row["score"] for row in study.table] == sorted(row["score"] for row in study.table)
    losses = torch.tensor([alone[0.1, seed].best["loss"] for seed in (0, 1)], dtype=torch.float64)
    expected = {"lr_initial": 0.1, "score": losses.mean().item(), "spread": losses.std().item(), "count": 2}
    assert {key: study.best[key] for key in expected} == pytest.approx(expected)
    assert_same(dt.train(Noisy, study.folder / "best.ini"), study.best["run_dir"])


def test_the_same_folder_extends_a_study_and_repeats_no_trial():
    first = dt.sweep(Plain, {"lr_initial": [0.01, 0.1]}, model_dir="study")
    wider = dt.sweep(Plain, {"lr_initial": [0.3, 0.01, 0.1], "momentum": [0.5, 0.9]}, model_dir="study")
    assert len(wider.table) == 6 and set(starts(wider).values()) == {1} and starts(first).keys() < starts(wider).keys()
    other = dt.sweep(Plain, {"lr_initial": [0.01, 0.1]}, model_dir="study", max_ep=1)
    assert not starts(other).keys() & starts(wider).keys()


def test_a_pruned_study_has_the_bits_of_the_unpruned_one():
    settings = {"best_metric": "loss", "max_ep": 4, "average": "ema", "jobs": 2}
    app = hooked(Noisy, dt.Plateau(patience=1))
    pruned, whole = dt.sweep(app, RATES, prune=True, model_dir="pruned", **settings), dt.sweep(app, RATES, **settings)
    assert [(row["state"], row["step"]) for row in pruned.table] == [("finished", 24)] * 2 + [("pruned", 3)] * 2
    assert figures(pruned)[:2] == figures(whole)[:2]
    for ours, theirs in zip(pruned.table[:2], whole.table, strict=False):
        assert_same(ours["run_dir"], theirs["run_dir"])
    loser = pruned.table[-1]
    last = events(loser["run_dir"], "state")[-1]
    assert last["state"] == status(loser["run_dir"])["state"] == "pruned"
    assert last["score"] == loser["score"] == events(loser["run_dir"], "tm")[-1]["loss"]
    assert figures(dt.sweep(app, RATES, model_dir="pruned", **settings)) == figures(whole)


def test_halving_goes_on_at_each_rung_and_keeps_a_points_seeds_together():
    space = {"lr_initial": [10 ** (-n / 3) for n in range(3, 12)], "random_seed": [0, 1]}
    study = dt.sweep(Plain, space, prune=True, max_steps=16, best_metric="loss", jobs=2)
    steps = {
        row["lr_initial"]: [r["step"] for r in study.table if r["lr_initial"] == row["lr_initial"]]
        for row in study.table
    }
    assert [steps[rate] for rate in space["lr_initial"]] == [[n, n] for n in (16, 16, 8, 4, 4, 2, 2, 2, 2)]


def test_forks_are_pruned_by_their_own_steps():
    parent = dt.train(Plain, max_steps=8, best_metric="loss").run_dir
    study = dt.sweep(Plain, RATES, prune=True, fork_from=parent, fork_at="7 steps", max_steps=23)
    assert [row["step"] for row in study.table] == [23, 23, 9, 9]


def test_a_search_stays_in_its_ranges_and_can_be_extended():
    space = {"lr_initial": {"log": [1e-4, 0.3]}, "batch_size": {"log": [8, 32]}, "optim": ["SGD", "Adam"]}
    first = dt.sweep(Plain, space, trials=3, model_dir="study", max_ep=1)
    study = dt.sweep(Plain, space, trials=5, model_dir="study", max_ep=1, jobs=2)
    assert len(study.table) == 5 and set(starts(study).values()) == {1} and starts(first).keys() < starts(study).keys()
    assert all(1e-4 <= row["lr_initial"] <= 0.3 and row["batch_size"] in range(8, 33) for row in study.table)
    import optuna

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study/optuna.log"))
    told = optuna.load_study(study_name=None, storage=storage).trials
    assert {t.params["lr_initial"]: -t.value for t in told} == {r["lr_initial"]: r["score"] for r in study.table}


def test_a_search_among_choices_tries_each_point_once_and_prunes():
    study = dt.sweep(Plain, RATES | {"momentum": [0, 0.9]}, trials=6, prune=True, max_steps=8)
    assert len({(row["lr_initial"], row["momentum"]) for row in study.table}) == 6
    assert [row["state"] for row in study.table] == ["finished"] * 2 + ["pruned"] * 4


class Fragile(Plain):
    class Settings(Plain.Settings):
        fault: str = ""

    def build_model(self):
        if self.ctx.fault == "build" and not Path("mended").exists():
            raise RuntimeError("no such layer")
        return super().build_model()

    def step(self, batch):
        if self.ctx.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(batch).loss * (float("nan") if self.ctx.fault == "diverge" else 1)


def test_failures_are_recorded_and_tried_again_at_the_next_start():
    space = {"fault": ["build", "crash", "diverge", ""]}
    study = dt.sweep(Fragile, space, model_dir="study")
    assert study.best["fault"] == "" and study.best["state"] == "finished"
    for row, words in zip(study.table[1:], ("no such layer", "killed by SIGKILL", "became nan"), strict=True):
        assert row["state"] == status(row["run_dir"])["state"] == "failed" and words in row["reason"]
    Path("mended").touch()
    assert [row["state"] for row in dt.sweep(Fragile, space, model_dir="study").table].count("finished") == 2
    with pytest.raises(dt.Error, match=r"Every trial has failed.*became nan"):
        dt.sweep(Fragile, RATES, fault="diverge")


def test_a_trial_that_is_stopped_leaves_the_rest_to_go_on_and_resumes_later():
    def stop_once(trainer):
        if not Path("stopped").exists():
            Path("stopped").touch()
            by_hand(4, "stop").function(trainer)

    app, space = hooked(Plain, At(4, stop_once)), {"lr_initial": [0.01, 0.1]}
    assert [row["state"] for row in dt.sweep(app, space, model_dir="study", jobs=1).table] == ["finished", "stopped"]
    assert figures(dt.sweep(app, space, model_dir="study")) == figures(dt.sweep(Plain, space))


@pytest.mark.parametrize("prune", [False, True])
def test_a_trial_that_stops_itself_has_finished_and_can_win(prune):
    def stop_if_quick(trainer):
        if trainer.ctx.lr_initial == 0.1:
            trainer.command("stop")

    app, settings = hooked(Plain, At(3, stop_if_quick)), {"max_ep": 4, "validate_steps": 3, "best_metric": "loss"}
    space = {"lr_initial": [0.1, 0.0001, 0.00001]}
    for _ in range(2):  # the same command again does not train it on
        study = dt.sweep(app, space, model_dir="study", prune=prune, jobs=1, **settings)
        assert [study.table[0][key] for key in ("lr_initial", "step", "reason")] == [0.1, 3, "early stopping"]
        assert (study.best["lr_initial"], study.table[1]["step"]) == (0.1, 24)


class Counted(Plain):
    class Settings(Plain.Settings):
        noise: float = 0.0

    def build_data(self):
        with Path("builds").open("a") as file:
            file.write("x")
        self.seen = []
        return dt.data.Data(points(self.ctx.samples, 0, torch.float64), points(9, 1, torch.float64), augment=self.shift)

    def shift(self, batch, draws):
        self.seen.append(len(batch[1]))
        return batch[0] + self.ctx.noise + 0.01 * len(self.seen), batch[1]


def test_data_is_built_once_for_the_settings_that_it_reads_and_carries_nothing_over():
    study = dt.sweep(Counted, {"samples": [20, 30], "noise": [0, 1], "lr_initial": [0.01, 0.1]}, jobs=1, max_ep=1)
    assert Path("builds").read_text() == "xx"
    for row in study.table:
        assert_same(row["run_dir"], dt.train(Counted, row["run_dir"] / "config.ini"))


class InPlace(Plain):
    def build_data(self):
        self.scale = np.ones(1)
        return dt.data.Data(points(20, 0, torch.float64), augment=lambda b, _: (b[0] * self.scale[0], b[1]))

    def build_model(self):
        self.scale *= 2
        return super().build_model()


class Curriculum(Plain):
    def build_data(self):
        progress = self.progress
        return dt.data.Data(points(20, 0, torch.float64), augment=lambda b, _: (b[0] + progress.epoch, b[1]))


@pytest.mark.parametrize("app", [InPlace, Curriculum])
def test_reused_data_has_no_array_that_a_trial_wrote_to_and_follows_its_own_trial(app):
    for row in dt.sweep(app, {"lr_initial": [0.01, 0.1]}, jobs=1).table:
        assert_same(row["run_dir"], dt.train(app, row["run_dir"] / "config.ini"))


def test_a_study_is_not_extended_with_other_data_nor_a_trial_scored_with_other_layers():
    class OtherData(Plain):
        def build_data(self):
            return dt.data.Data(points(53, 7, torch.float64), points(21, 1, torch.float64))

    class OtherModel(Plain):
        def build_model(self):
            (model := super().build_model())[1] = torch.nn.ReLU()
            return model

    best = dt.sweep(Plain, {"lr_initial": [0.01]}, model_dir="study", name="app").best
    for app, cause in ((OtherData, "holds other samples"), (OtherModel, "ReLU in place of Tanh")):
        with pytest.raises(dt.ConfigError, match=cause):
            dt.sweep(app, {"lr_initial": [0.1, 0.01]}, model_dir="study", name="app")
    assert len(list(Path("study").glob("*/config.ini"))) == 1
    with pytest.raises(dt.ConfigError, match="ReLU in place of Tanh"):
        dt.Trainer(OtherModel, model_dir=best["run_dir"]).validate()


def test_a_trial_that_was_changed_by_hand_does_not_win_for_its_old_settings():
    space, settings = {"lr_initial": [0.0001, 0.01]}, {"model_dir": "study", "best_metric": "loss"}
    dt.train(Plain, model_dir=dt.sweep(Plain, space, **settings).table[-1]["run_dir"], lr_initial=0.1, max_ep=9)
    study = dt.sweep(Plain, space, **settings)
    assert [(row["lr_initial"], row["state"]) for row in study.table] == [(0.01, "finished"), (0.0001, "steered")]
    assert study.table[1]["score"] < study.best["score"]


def test_a_search_keeps_the_points_that_lie_in_its_new_space():
    def searched(high, momentum, trials):
        space = {"lr_initial": {"log": [1e-4, high]}, "momentum": momentum}
        study = dt.sweep(Plain, space, trials=trials, model_dir="study", max_steps=1)
        assert set(starts(study).values()) == {1}
        return {(row["lr_initial"], row["momentum"]) for row in study.table}

    first = searched(1, [0.5, 0.9], 3)
    wider = searched(1, [0, 0.5, 0.9], 4)
    narrow = searched(high := sorted(wider)[1][0], [0, 0.5, 0.9], 4)
    assert first < wider and (len(narrow), max(narrow)[0]) == (4, high) and len(narrow & wider) == 2


def test_data_follows_a_setting_that_it_takes_from_the_context():
    @dt.with_ctx
    def load(samples):
        return points(samples, 0, torch.float64)

    class App(Plain):
        def build_data(self):
            return dt.data.Data(load())

    assert [row["step"] for row in dt.sweep(App, {"samples": [10, 20]}, jobs=1, max_ep=1).table] == [1, 2]


def test_spawned_workers_take_a_class_that_they_cannot_import(monkeypatch):
    class Local(Noisy):
        class Settings(Noisy.Settings):
            own: int = 1

    monkeypatch.setattr(workers, "start_method", lambda: "spawn")
    study = dt.sweep(Local, {"own": [2]})
    assert_same(weights(study.best["run_dir"]), weights(dt.train(Noisy)))


def test_trials_with_several_threads_run_after_the_caller_has_used_its_own():
    class Threaded(Plain):
        def step(self, batch):
            torch.ones(1 << 20).exp()
            return super().step(batch)

    dt.train(Threaded, threads=2, max_steps=1)
    assert dt.sweep(Threaded, {"momentum": [0.5]}, threads=2, max_steps=1).best["state"] == "finished"


def test_secrets_reach_the_trials_and_none_of_the_files(capsys):
    class App(Plain):
        class Settings(Plain.Settings):
            login: SecretStr = SecretStr("")

        def build_model(self):
            assert self.ctx.login.get_secret_value() == "open-sesame-42"
            if self.ctx.momentum == 0.5:
                raise RuntimeError(f"{self.ctx.login.get_secret_value()} was refused")
            return super().build_model()

    Path("a.ini").write_text("[sweep]\nmomentum = [0.5, 0.9]\nlr_initial = {log: [0.01, 0.1]}")
    assert exit_status(App, "sweep", "-c", "a.ini", "--trials", 6, "--login", "open-sesame-42", "--max_ep=1") == 0
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert {"best.ini", "optuna.log"} < {path.name for path in files}
    assert not any(b"open-sesame" in path.read_bytes() for path in files)
    printed = "".join(capsys.readouterr())
    assert "was refused" in printed and "open-sesame" not in printed
    with pytest.raises(dt.ConfigError, match="login is a secret"):
        dt.sweep(App, {"login": ["a", "b"]})


def test_an_app_keeps_its_own_sweep_section_and_names():
    class App(Plain):
        class Settings(Plain.Settings):
            jobs: str = "none"
            loggers: int = 3

        def build_model(self):
            assert (self.ctx.sweep.id, self.ctx.jobs, self.ctx.loggers) == (7, "many", 4)
            return super().build_model()

    Path("a.ini").write_text("[args]\njobs = many\nloggers = 4\nmax_ep = 1\n[sweep]\nid = 7")
    assert exit_status(App, "-c", "a.ini", "--jobs", "many") == 0
    assert dt.sweep(App, {"momentum": [0.5]}, "a.ini").best["state"] == "finished"


def test_the_time_limit_is_the_studys():
    Path("a.ini").write_text("[sweep]\nmomentum = [0.5, 0.9]")
    assert exit_status(Plain, "sweep", "-c", "a.ini", "--time_limit=0.5", "--max_ep=1000000", "--model_dir=s") == 75
    assert {status(path.parent)["state"] for path in Path("s").glob("*/status.json")} <= {"stopped"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("space", "settings", "words"),
    [
        (None, {}, "nothing to sweep"),
        ({"lr": [0.1]}, {}, "Did you mean lr_initial"),
        ({"lr_initial": 0.1}, {}, "give choices"),
        ({"lr_initial": []}, {}, "give choices"),
        ({"momentum": [0.5, 2]}, {}, "momentum = 2: it should be less than 1"),
        ({"lr_initial": {"log": [0, 1]}}, {"trials": 2}, "starts above 0"),
        ({"lr_initial": {"uniform": [0, 1]}}, {"trials": 2}, "or a range"),
        ({"lr_initial": {"log": [0.1, 1]}}, {}, "--trials"),
        ({"random_seed": {"int": [0, 5]}}, {"trials": 2}, "never searched"),
        ({"model_dir": ["a"]}, {}, "cannot be swept"),
        (RATES, {"lr_initial": 0.1}, "since it is swept"),
        ({"best_metric": ["loss", "top1"]}, {}, "cannot be swept"),
        (RATES, {"jobs": 0}, "jobs = 0"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(space, settings, words):
    with pytest.raises(dt.ConfigError, match=words):
        dt.sweep(Plain, space, **settings)
    assert not list(Path().iterdir())


def test_a_users_own_best_ini_is_not_replaced():
    Path("best.ini").write_text("mine")
    with pytest.raises(dt.ConfigError, match="not one of dtrain's"):
        dt.sweep(Plain, RATES, model_dir=".")


def test_a_study_says_how_to_go_on_and_which_trial_to_score(capsys):
    study = dt.sweep(Plain, {"lr_initial": [0.01, 0.1]}, model_dir="study", max_ep=1, jobs=1)
    assert "".join(capsys.readouterr()).endswith("add values or trials and repeat the command\n")
    with pytest.raises(dt.ConfigError, match="study is a study") as refusal:
        dt.Trainer(Plain, model_dir="study").test()
    assert str(study.best["run_dir"]) in str(refusal.value)
