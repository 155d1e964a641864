"""Studies over folds: their means, their out-of-fold predictions and their ensembles."""

import csv
import statistics
from pathlib import Path

import pytest
import torch
from support.estimators import Plain, points
from support.repository import ROOT
from support.run_folders import assert_same
from torch import nn

import dtrain as dt

X, Y = points(47, 0, torch.float64)
NEW, NEW_Y = points(25, 3, torch.float64)


class App(Plain):
    class Settings(Plain.Settings):
        max_ep: int = 1
        best_metric: str = "loss"

    def build_data(self):
        return dt.data.Data((X, Y), test=(NEW, NEW_Y))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    space = {"lr_initial": [0.001, 0.1], "random_seed": [0, 1]}
    return dt.sweep(App, space, folds=3, jobs=2, model_dir=tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def by_hand(tmp_path_factory):
    """The result and the held-out samples of the better rate, for each seed and fold."""
    runs = {}
    for seed in (0, 1):
        for fold in range(3):
            folder = tmp_path_factory.mktemp("run")
            trainer = dt.Trainer(App, lr_initial=0.1, random_seed=seed, folds=3, fold=fold, model_dir=folder, threads=1)
            runs[seed, fold] = trainer.train(), torch.from_numpy(trainer.estimator.data.held_out.mask)
    return runs


def test_a_study_averages_over_all_folds_and_seeds(study, by_hand):
    assert [(row["lr_initial"], row["count"]) for row in study.summary] == [(0.1, 6), (0.001, 6)]
    assert "fold" not in study.best and len(study.table) == 12
    assert study.best["score"] == statistics.fmean(result.best["loss"] for result, _ in by_hand.values())
    assert_same(dt.train(App, study.folder / "best.ini"), study.best["run_dir"])


@torch.no_grad()
def test_each_sample_is_predicted_by_the_runs_that_held_it_out(study, by_hand):
    expected = torch.zeros(len(X), 3, dtype=torch.float64)
    for result, held in by_hand.values():
        expected[held] += result.best_model(X[held]) / 2
    torch.testing.assert_close(study.out_of_fold(), expected)
    output, target, loss = study.out_of_fold(loss=True)
    torch.testing.assert_close((output, target), (expected, Y))
    torch.testing.assert_close(loss, nn.functional.cross_entropy(expected, Y, reduction="none"))
    assert not torch.allclose(study.out_of_fold(point=study.summary[1]), expected)


@torch.no_grad()
def test_the_ensemble_gives_the_mean_of_a_points_runs(study, by_hand):
    expected = torch.stack([result.best_model(NEW) for result, _ in by_hand.values()]).mean(0)
    for given in (NEW, "test"):
        torch.testing.assert_close(study.predict(given), expected)
    with study.predict(output="mean.csv").open() as file:
        scores = [[float(row[f"score_{label}"]) for label in range(3)] for row in csv.DictReader(file)]
    torch.testing.assert_close(torch.tensor(scores, dtype=torch.float64), expected.softmax(1))
    with pytest.raises(dt.ConfigError, match="different samples in their valid split"):
        study.predict("valid")


@pytest.mark.parametrize("strategy", [{"prune": True}, {"evolve": True, "evolve_rounds": 2}])
def test_folds_score_a_search_or_an_evolution_of_data_without_a_valid_split(strategy):
    study = dt.sweep(App, {"lr_initial": {"log": [0.001, 0.1]}}, trials=2, folds=2, jobs=2, **strategy)
    assert study.best["count"] == 2
    assert study.out_of_fold(loss=True).target.tolist() == Y.tolist()
    assert_same(dt.train(App, study.folder / "best.ini"), study.best["run_dir"])


def test_new_samples_are_predicted_without_building_the_data():
    class Counted(App):
        def build_data(self):
            assert not Path("trained").exists()
            return dt.data.Data((X, Y))

    study = dt.sweep(Counted, folds=2, jobs=1)
    Path("trained").touch()
    assert study.predict(NEW).shape == (len(NEW), 3)


def test_an_app_with_its_own_fold_is_averaged_too():
    class Own(App):
        class Settings(App.Settings):
            fold: int = 0

        def build_data(self):
            held = torch.arange(len(X)) % 2 == self.ctx.fold
            return dt.data.Data((X[~held], Y[~held]), (X[held], Y[held]))

    study = dt.sweep(Own, {"fold": [0, 1], "lr_initial": [0.001, 0.1]}, jobs=1)
    assert [(row["lr_initial"], row["count"]) for row in study.summary] == [(0.1, 2), (0.001, 2)]
    assert study.out_of_fold(loss=True).target.tolist() == [*Y[::2], *Y[1::2]]
    with pytest.raises(dt.ConfigError, match="the app has a fold of its own"):
        dt.sweep(Own, folds=2)


def test_test_splits_that_differ_from_fold_to_fold_have_no_mean():
    class Nested(App):
        class Settings(App.Settings):
            fold: int = 0

        def build_data(self):
            own = slice(self.ctx.fold, 20, 2)
            return dt.data.Data((X, Y), (X, Y), (NEW[own], NEW_Y[own]))

    with pytest.raises(dt.ConfigError, match="differ from run to run"):
        dt.sweep(Nested, {"fold": [0, 1]}, jobs=1).predict("test")


def test_outputs_without_a_mean_are_put_in_order_and_must_agree_in_an_ensemble():
    class Labelled(App):
        def predict_step(self, batch):
            x, y = batch
            return {"label": self.model(x).argmax(1), "truth": y.numpy(), "name": [str(int(label)) for label in y]}

    study = dt.sweep(Labelled, folds=3, lr_initial=1, limit_valid=4, jobs=1)
    outputs = study.out_of_fold()
    assert outputs["truth"].tolist() == Y.tolist() and outputs["name"] == list(map(str, Y.tolist()))
    assert outputs["label"].shape == Y.shape
    with pytest.raises(dt.ConfigError, match="scores in place of labels"):
        study.predict(points(500, 4, torch.float64))


def test_a_study_shows_a_tables_warning_once_and_its_ensemble_refuses_columns_that_its_folds_encode_otherwise(capsys):
    rows = [f"{number},{'ab'[number % 2]},{'xy'[number % 2]}" for number in range(30)]
    Path("table.csv").write_text("\n".join(["size,colour,kind", *rows, "1,c,z", "2,d,z", "3,a,"]))  # one z in each fold

    class Table(App):
        def build_data(self):
            return dt.data.Csv("table.csv", "kind")

        def build_model(self):
            return nn.Linear(4, 3)

    study = dt.sweep(Table, folds=2, jobs=2)
    assert capsys.readouterr().err.count("are left out: 1") == 1
    assert len(study.out_of_fold()) == 32
    with pytest.raises(dt.ConfigError, match="encode the table's columns in different ways"):
        study.predict(torch.zeros(2, 4))


def test_some_folds_or_none_give_no_out_of_fold_predictions():
    with pytest.raises(dt.ConfigError, match="only some of the folds"):
        dt.sweep(App, {"fold": [0, 1]}, folds=3, jobs=1).out_of_fold()
    with pytest.raises(dt.ConfigError, match="has no folds"):
        dt.sweep(Plain, {"momentum": [0.5]}, max_ep=1).out_of_fold()
    with pytest.raises(dt.ConfigError, match="cannot be swept"):
        dt.sweep(App, {"folds": [2, 3]})


def test_a_table_is_cross_validated_with_nothing_else_to_sweep_and_its_ensemble_reads_a_file():
    table = ROOT / "configs/penguins.csv"

    class Table(App):
        def build_data(self):
            return dt.data.Csv(table, "species")

        def build_model(self):
            return nn.Linear(self.data.about.shape[0], 3)

    study = dt.sweep(Table, folds=2, jobs=1)
    with table.open() as file:
        species = [row["species"] for row in csv.DictReader(file)]
    output, target, _ = study.out_of_fold(loss=True)
    assert [sorted(set(species))[label] for label in target] == species and len(output) == len(species)

    def log_odds(path):
        with Path(path).open() as file:
            scores = torch.tensor(
                [[float(row["score_Adelie"]), float(row["score_Gentoo"])] for row in csv.DictReader(file)]
            )
        return scores[:, 0].log() - scores[:, 1].log()

    each = [log_odds(dt.Trainer(Table, model_dir=run).predict(table, "one.csv")) for run in study.best["run_dirs"]]
    torch.testing.assert_close(log_odds(study.predict(table)), (each[0] + each[1]) / 2, atol=1e-4, rtol=0)
    with pytest.raises(dt.ConfigError, match="different samples in their test split"):
        study.predict("test")
