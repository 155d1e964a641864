"""The terminal, best.ini, `dtrain runs` and the dashboard rank alike, and only what can be compared."""

import json
from pathlib import Path

import optuna
import pytest
import torch
from support.estimators import Plain, points
from support.hooks import hooked
from support.run_folders import status
from support.scripted_run import ScriptedRun
from support.scripted_scores import Scripted
from torch import nn

import dtrain as dt
from dtrain.cli.program import main
from dtrain.summaries.best_trial import best_trial
from dtrain.summaries.table import RunTable
from dtrain.viz.runs.index import RunIndex


@pytest.fixture
def listed(capsys):
    def call(*words):
        capsys.readouterr()
        assert main(["runs", "--json", "--sort=best", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def dashboard_rows(folder, mean_of_seeds=False):
    index = RunIndex([Path(folder)])
    index.catch_up()
    table = RunTable(index.ranking(), mean_of_seeds)
    return table.select(table.default_sort, "")


def assert_one_ranking(study, listed):
    count = len(study.table)
    names = [row["run_dir"].name for row in study.table]
    rows = listed(study.folder)
    on_page = dashboard_rows(study.folder)
    assert [Path(row["run"]).name for row in rows[:count]] == [row.label for row in on_page[:count]] == names
    winner = [study.best["run_dir"].name]
    assert [Path(row["run"]).name for row in rows if row["standing"] == "best"] == winner
    assert [row.label for row in on_page if row.standing == "best"] == winner == [best_trial(study.folder).name]

    means = [(row["state"], row["score"]) for row in study.summary]
    assert [(row["state"], row["score"]) for row in listed(study.folder, "--group")[: len(means)]] == means
    assert [(row.state, row.score) for row in dashboard_rows(study.folder, True)[: len(means)]] == means


def test_a_lucky_seed_a_failed_one_and_a_nan_do_not_win_anywhere_nor_a_pruned_trial(listed):
    errors = ["5/5 5/5", "5/0 5/fails", "5/1 5/nan", "5/2 5/9", "5/4 5/6"]
    study = dt.sweep(Scripted, {"errors": errors, "random_seed": [0, 1]}, jobs=2)
    assert study.best["errors"] == errors[0]  # the first of two that tie
    assert_one_ranking(study, listed)

    pruned = dt.sweep(Scripted, {"errors": ["3/3", "1/7", "2/6"]}, prune=True, jobs=2)
    assert [(row["state"], row["score"]) for row in pruned.table] == [("finished", 6), ("finished", 7), ("pruned", 3)]
    assert_one_ranking(pruned, listed)


def test_an_evolved_study_with_seeds_is_ranked_alike(listed):
    space = {"lr_initial": {"log": [0.001, 0.1]}, "random_seed": [0, 1]}
    study = dt.sweep(Plain, space, evolve=True, evolve_rounds=2, trials=2, jobs=2)
    assert_one_ranking(study, listed)
    rows = listed(study.folder)
    assert [row["lr_initial"] for row in rows] == [row["lr_initial"] for row in study.table]
    assert len({row["lr_initial"] for row in rows}) == 3 and not {"schedule", "fork_from"} & {*rows[0]}


def test_trials_of_other_code_are_left_out_unless_they_are_kept(listed, capsys):
    def sweep(offset, **options):
        class App(Scripted):
            def valid_step(self, batch):
                return {"error": super().valid_step(batch)["error"] + offset}

        return dt.sweep(App, {"errors": ["1/1", "2/2"]}, model_dir="study", jobs=1, **options)

    sweep(0)
    assert_one_ranking(sweep(10), listed)
    standings = [(row["score"], row["standing"]) for row in listed("study", "--group")]
    assert standings == [(11, "best"), (12, ""), (1, "left out"), (2, "left out")]
    assert main(["runs", "study"]) == 0 and "left out if its study now has other code" in capsys.readouterr().out
    assert_one_ranking(sweep(10, keep_trials=True), listed)
    assert listed("study")[0]["score"] == 1


@pytest.mark.quick
def test_a_point_does_not_win_before_all_its_trials_have_run():
    Path("study").mkdir()
    Path("study/study.json").write_text(json.dumps({"points": [["a0", "a1"], ["b0", "b1"]]}))
    for name, score in {"a0": 0.5, "a1": 0.6, "b0": 0.9}.items():
        with ScriptedRun(Path("study", name), settings={"random_seed": name[1], "lr_initial": name[0]}) as run:
            run.write("tm", s=1, top1=score, best=True)
            run.end("finished")
    assert [(row.state, row.standing) for row in dashboard_rows("study", True)] == [
        ("finished", "best"),
        ("waiting", ""),
    ]


@pytest.mark.quick
def test_a_trial_waits_only_for_a_study_that_still_has_it_and_the_page_follows_the_study():
    with ScriptedRun(Path("study/a"), settings={"lr_initial": 1}) as run:
        run.write("tm", s=1, top1=0.5, by_hand=True)
        for action in ("validate", "stop"):
            run.write("ack", a=action, ok=True, s=1, by="study")
        run.end("stopped")
    Path("study/a/trial.json").write_text('{"code": "old"}')
    index = RunIndex([Path("study")])
    for folder, expected in {"a": ("waiting", 0.5, ""), "other": ("stopped", None, "left out")}.items():
        Path("study/study.json").write_text(json.dumps({"points": [[folder]]}))
        (row,) = RunTable(index.ranking(), mean_of_seeds=False).rows
        assert (row.state, row.score, row.standing) == expected


@pytest.mark.quick
def test_the_page_ranks_again_for_a_score_and_not_for_a_step():
    with ScriptedRun(Path("runs/a")) as run:
        index = RunIndex([Path("runs")])
        first = index.ranking()
        run.train([1.0])
        index.catch_up()
        assert index.ranking() is first and first.best is None
        run.write("tm", s=1, top1=0.5, best=True)
        index.catch_up()
        assert index.ranking().best.score == 0.5


@pytest.mark.quick
def test_runs_on_other_data_or_with_another_loss_are_not_ranked_together(listed):
    def fit(name, valid_seed=1, scale=1.0, model=None, loss=nn.functional.mse_loss, **settings):
        train, valid = ((x, scale * x[:, :1]) for x, _ in (points(20), points(9, valid_seed)))
        dt.fit(model or nn.Linear(6, 1), train, valid, loss=loss, max_ep=1, model_dir=f"runs/{name}", **settings)

    torch.manual_seed(0)
    fit("linear", scale=9)
    fit("deep", scale=9, model=nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1)), batch_size=5)
    fit("other-data")
    fit("other-loss", scale=9, loss=nn.functional.l1_loss)
    dt.train(Plain, max_ep=1, model_dir="runs/classifier")
    standings = {Path(row["run"]).name: row["standing"] for row in listed()}
    assert sorted(list(standings)[:2]) == ["deep", "linear"]
    assert list(standings.values()) == ["best", "", *["not comparable"] * 3]
    assert [row["metric"] for row in listed("--where", "top1>=0")] == ["top1"]
    assert [row["metric"] for row in listed("--where", "loss<1e9")] == ["loss"] * 4


def test_a_run_that_the_users_own_optuna_loop_prunes_is_recorded_as_pruned(listed):
    class Report(dt.Hook):
        def __init__(self, trial):
            self.trial = trial

        def post_epoch(self, trainer):
            if trainer.phase == "valid":
                self.trial.report(trainer.metrics["loss"], trainer.epoch)
                if self.trial.should_prune():
                    raise optuna.TrialPruned

    def objective(trial):
        rate = [0.1, 0.001][trial.number]
        app = hooked(Plain, Report(trial))
        return dt.train(app, lr_initial=rate, best_metric="loss", model_dir=f"runs/{trial.number}").best["loss"]

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=2))
    study.optimize(objective, n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert [(row["state"], row["standing"]) for row in listed()] == [("finished", "best"), ("pruned", "")]
    assert status("runs/1")["step"] == 12 and "Traceback" not in Path("runs/1/log.txt").read_text()


def test_studies_of_different_code_are_not_ranked_together(listed):
    def sweep(offset, errors):
        class App(Scripted):
            def valid_step(self, batch):
                return {"error": super().valid_step(batch)["error"] + offset}

        dt.sweep(App, {"errors": errors}, jobs=1)

    sweep(10, ["1/1", "2/2"])
    sweep(10, ["3/3"])
    sweep(0, ["1/1"])
    standings = [(row["score"], row["standing"]) for row in listed()]
    assert standings == [(11, "best"), (12, ""), (13, ""), (1, "not comparable")]
