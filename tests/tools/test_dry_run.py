"""Looking at a run does not change it."""

from pathlib import Path

import pytest
from support.estimators import Noisy
from support.hooks import hooked, stop_at
from support.run_folders import assert_same

import dtrain as dt


@pytest.mark.parametrize("command", ["profile", "summary", "find_lr"])
def test_looking_leaves_the_run_and_the_users_model_as_they_were(command):
    model = Noisy.build_model(None)
    estimator = type("Given", (Noisy,), {"build_model": lambda _: model})
    dt.train(hooked(estimator, stop_at(3)), model_dir="run")
    files = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    before = {key: value.clone() for key, value in model.state_dict().items()}
    getattr(dt.Trainer(estimator, model_dir="run"), command)()
    assert_same(model.state_dict(), before)
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == files
