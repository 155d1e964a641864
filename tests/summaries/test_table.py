import csv
import io
import json
import statistics

import pytest
from support.estimators import Plain, points
from support.hooks import At, by_hand, hooked
from torch import nn

import dtrain as dt
from dtrain.cli.program import main

pytestmark = pytest.mark.quick


@pytest.fixture
def runs(capsys):
    def call(*words):
        capsys.readouterr()
        assert main(["runs", *words]) == 0
        return capsys.readouterr().out

    return call


def test_it_shows_what_differs_and_sorts_groups_and_filters(runs):
    losses = {
        rate: [
            dt.train(Plain, lr_initial=rate, random_seed=s, best_metric="loss", max_ep=1).best["loss"] for s in (0, 1)
        ]
        for rate in (0.001, 0.1)
    }
    assert runs().split()[:5] == ["run", "state", "random_seed", "lr_initial", "step"]
    assert [row["score"] for row in json.loads(runs("--json", "--sort", "best"))] == sorted(losses[0.1] + losses[0.001])
    assert [row["random_seed"] for row in json.loads(runs("--json", "--sort=random_seed"))] == [0, 0, 1, 1]
    assert [row["score"] for row in json.loads(runs("--json", "--where", "lr_initial>0.01"))] == losses[0.1]
    grouped = list(csv.DictReader(io.StringIO(runs("--group", "--csv"))))
    assert [[float(row[name]) for name in ("lr_initial", "score", "spread", "count")] for row in grouped] == [
        [rate, statistics.fmean(losses[rate]), statistics.stdev(losses[rate]), 2] for rate in (0.1, 0.001)
    ]
    assert main(["runs", "--sort", "lr_inital"]) == 2


def test_a_group_counts_each_seed_once_and_no_failed_run(runs):
    scores = [dt.train(Plain, max_ep=2, random_seed=seed, keep=seed + 1).best["top1"] for seed in (0, 0, 1)]
    with pytest.raises(ZeroDivisionError):
        dt.train(hooked(Plain, At(9, lambda _: 1 / 0)), max_ep=2, random_seed=2, name="plain")
    (row,) = json.loads(runs("--group", "--json"))
    assert (row["count"], row["score"]) == (2, statistics.fmean(scores[1:]))


def test_runs_without_validation_are_ranked_by_training_loss_and_after_those_with_it(runs):
    results = [dt.fit(nn.Linear(6, 3), points(40), lr_initial=rate, max_ep=2) for rate in (0.01, 0.5, 0)]
    expected = sorted(("train_loss", result.history[-1]["train"]["loss"]) for result in results)
    assert [(row["metric"], row["score"]) for row in json.loads(runs("--json", "--sort=best"))] == expected
    dt.train(Plain, max_ep=1)
    assert json.loads(runs("--json", "--sort=best"))[0]["metric"] == "top1"


def test_a_steered_run_is_not_averaged_with_the_others(runs):
    dt.train(Plain, max_ep=1)
    dt.train(hooked(Plain, by_hand(2, "lr 0.5")), max_ep=1, random_seed=1, name="plain")
    assert sorted(row["steered"] for row in json.loads(runs("--group", "--json"))) == ["", "lr 0.5"]


def test_text_in_a_csv_is_inert(runs):
    for tag in ("=1+1", "plain"):
        dt.train(Plain, tag=tag, max_steps=1)
    assert [row["tag"] for row in csv.DictReader(io.StringIO(runs("--csv")))] == ["'=1+1", "plain"]
    assert [row["tag"] for row in json.loads(runs("--json"))] == ["=1+1", "plain"]


@pytest.mark.medium
def test_a_study_is_listed_as_it_reported_itself(runs):
    study = dt.sweep(Plain, {"lr_initial": [0.001, 0.01, 0.1], "random_seed": [0, 1]}, prune=True, best_metric="loss")
    listed, keys = json.loads(runs(str(study.folder), "--group", "--json")), ("lr_initial", "state", "score", "count")
    assert [[row[key] for key in keys] for row in listed] == [[row[key] for key in keys] for row in study.summary]
    assert listed[-1]["state"] == "pruned"


@pytest.mark.medium
def test_a_longer_run_and_a_fork_are_not_called_steered(runs):
    for epochs in (1, 2):
        dt.train(Plain, model_dir="runs/a", max_ep=epochs)
    dt.train(Plain, model_dir="runs/b", fork_from="runs/a", fork_at=1, momentum=0.5)
    assert "steered" not in runs()
    dt.train(Plain, model_dir="runs/b", max_ep=3, momentum=0.6)
    assert [row["steered"] for row in json.loads(runs("--json"))] == ["", "set momentum 0.6"]
