"""Two ranks, of which one or both run out of memory, end as one with room does."""

import json
import subprocess

import pytest
from support.commands import launcher
from support.memory import divisions
from support.repository import ROOT
from support.run_folders import assert_same, events, status
from support.scenarios.memory import CASES, SHARDED_CASES

import dtrain as dt

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    command = [*launcher("torchrun", 2), ROOT / "tests/support/scenarios/memory.py"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    return folder


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.cpu) for name in SHARDED_CASES)])
def test_the_weights_and_the_metrics_are_those_of_one_rank_with_room(job, name):
    estimator, settings = (CASES | SHARDED_CASES)[name]
    alone = dt.train(estimator, **settings | {"room": 99, "valid_room": 99})
    assert_same(job / name, alone, 1e-12)
    assert status(job / name)["best"] == pytest.approx(status(alone)["best"])
    assert [row["train"] for row in events(job / name, "row")][-1] == pytest.approx(alone.history[-1]["train"], 1e-5)
    of_training = "divide", settings.get("full_at", 6), 4 if "room" in settings else 2
    assert divisions(job / name) == [("divide_valid", 8, 4) if "valid_room" in settings else of_training]


@pytest.mark.sim
def test_gradients_in_bf16_take_no_more_than_ddps_four_bytes_a_parameter(job):
    assert json.loads((job / "bytes.0.json").read_text()) <= 4
