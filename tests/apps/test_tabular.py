import runpy
from pathlib import Path

import pytest
from support.commands import exit_status
from support.hooks import hooked, stop_at
from support.repository import ROOT
from support.run_folders import assert_same, status

import dtrain as dt

App = runpy.run_path(ROOT / "apps/tabular.py")["TabularEstimator"]
CLASSES, REGRESSION = "configs/tabular.ini", "configs/tabular_regression.ini"


@pytest.fixture(autouse=True)
def configs(in_scratch_folder):
    Path("configs").symlink_to(ROOT / "configs")


def test_it_learns_the_species():
    assert dt.train(App, CLASSES, max_ep=8, metrics="f1").valid["f1"] > 0.95


def test_it_learns_the_mass_and_scores_it_in_grams():
    scores = dt.train(App, REGRESSION, max_ep=8).valid
    assert 150 < scores["mae"] < scores["rmse"] < 350  # the masses have a spread of 800


@pytest.mark.quick
@pytest.mark.parametrize("config", [CLASSES, REGRESSION])
def test_resumed_equals_unbroken(config):
    assert dt.train(hooked(App, stop_at(13)), config, max_ep=3, model_dir="run").state == "stopped"
    assert_same(dt.train(App, config, max_ep=3, model_dir="run"), dt.train(App, config, max_ep=3))


def test_it_takes_a_users_file_by_flag(capsys):
    rows = (f"guest {i};{i % 7},5;{'yes' if i % 7 > 3 else 'no'}\n" for i in range(200))
    Path("own.csv").write_text("Full name;nights;came back\n" + "".join(rows))
    words = "-c", CLASSES, "--table", "own.csv", "--target", "came back", "--max_ep", 8
    assert exit_status(App, *words) == 2
    assert "column Full name" in capsys.readouterr().err
    assert exit_status(App, *words, "--ignore", "Full name", "--model_dir", "run") == 0
    assert status("run")["best"]["top1"] == 1
