"""The setting nproc, from a script, an app and a notebook."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import nbclient
import nbformat
import psutil
import pytest
import torch
from support.commands import launcher, start
from support.estimators import Plain
from support.repository import ROOT
from support.run_folders import assert_same, checkpoints, events, status, weights
from support.waiting import wait_for

import dtrain as dt
from dtrain.cluster.nproc import chief

APP = "import dtrain as dt\nfrom support.estimators import Plain\nclass App(Plain): pass\ndt.main(App)\n"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    command = [sys.executable, ROOT / "tests/support/nproc_script.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, json.loads((folder / "found.json").read_text()), done


@pytest.mark.slow
class TestScript:
    def test_a_fit_that_resumes_on_more_ranks_gives_the_caller_the_model_of_one(self, script):
        folder, found, _ = script
        assert (found["stopped"], found["place"], status(folder / "moved")["workers"]) == (8, [0, 3], 3)
        assert_same(folder / "moved", folder / "alone", 1e-9)
        assert found["weights"] == weights(folder / "moved")["0.weight"].tolist()

    def test_it_runs_once_and_is_left_as_it_was(self, script):
        folder, found, _ = script
        assert (folder / "started").read_text() == "once\n"
        assert (found["afterwards"], found["environment"]) == ([1, 0, True], [])

    def test_nothing_listens_beyond_loopback(self, script):
        assert script[1]["listening"] == ["127.0.0.1"]

    def test_a_ranks_failure_is_raised_in_the_caller_and_shown_nowhere_else(self, script):
        folder, found, done = script
        assert found["raised"].startswith("Rank 1 has failed.\nTraceback")
        assert found["raised"].endswith("ZeroDivisionError: division by zero")
        assert found["killed"] == "Rank 1 was killed by SIGKILL."
        assert done.stderr == ""
        assert checkpoints(folder / "raised") == [6]
        assert status(folder / "raised")["reason"] == "Rank 1 has failed: ZeroDivisionError: division by zero"


def train_endlessly():
    """Start the app on two ranks, and return its process and the other rank's once it trains."""
    Path("app.py").write_text(APP)
    starts = len(events("run", "start")) if Path("run").exists() else 0
    app = start("app.py", "--nproc", 2, "--model_dir", "run", "--max_ep", 10**6)
    for line in app.stdout:
        if line.startswith("epoch"):
            break
    assert len(events("run", "start")) == starts + 1
    (follower,) = psutil.Process(app.pid).children()
    return app, follower


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_signal_saves_and_stops_and_no_rank_outlives_a_kill():
    for number in (signal.SIGINT, signal.SIGTERM):
        app, follower = train_endlessly()
        app.send_signal(number)
        output, _ = app.communicate()
        assert app.returncode == 75 and has_ended(follower)
        assert f"({number.name})" in output and "To resume: " in output and "Traceback" not in output
        assert (status("run")["state"], checkpoints("run")[-1]) == ("stopped", status("run")["step"])
    app, follower = train_endlessly()
    app.kill()
    app.communicate()
    wait_for(lambda: has_ended(follower))


@pytest.mark.slow
def test_ctrl_c_again_ends_the_wait_for_a_rank_that_hangs():
    app, follower = train_endlessly()
    follower.suspend()

    def ends_at_ctrl_c():
        app.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            return app.communicate(timeout=2)

    wait_for(ends_at_ctrl_c)
    assert has_ended(follower)


@pytest.mark.slow
def test_under_a_launcher_no_second_set_is_started():
    Path("app.py").write_text(APP)
    Path("a.ini").write_text("[args]\nnproc = 3\nmodel_dir = run\n")
    subprocess.run([*launcher("torchrun", 2), "app.py", "-c", "a.ini"], check=True)
    assert status("run")["workers"] == 2


@pytest.mark.slow
def test_a_notebook_trains_and_scores_its_own_classes_and_shows_progress():
    cells = [
        "import dtrain as dt\nfrom support.estimators import Plain\nSCALE = 1",
        "class App(Plain):\n    def forward(self, x):\n        return self.model(x) * SCALE",
        "trainer = dt.Trainer(App, nproc=2, model_dir='run')\nresult = trainer.train()",
        "assert result.model is trainer.model and trainer.validate('latest') == result.valid",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, kernel_name="python3").execute()
    outputs = notebook.cells[2].outputs
    assert "".join(output.get("text", "") for output in outputs).count("2 ranks") == 1
    assert any('value="18" max="18"' in output.get("data", {}).get("text/html", "") for output in outputs)
    assert_same("run", dt.train(Plain), 1e-9)


@pytest.mark.quick
def test_what_cannot_be_sent_is_refused_before_any_rank_starts():
    class Locked(Plain):
        lock = threading.Lock()

    with pytest.raises(dt.ConfigError, match=r"cannot pickle '_thread.lock'.*in a build method"):
        dt.train(Locked, nproc=2)


@pytest.mark.quick
def test_auto_is_one_rank_for_each_gpu_from_the_first(monkeypatch):
    config = dt.Trainer(Plain, nproc="auto", device="cpu").config
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    assert chief.rank_count(config) == 1
    monkeypatch.setattr(chief, "choose_device", lambda *_: torch.device("cuda", 1))
    assert chief.rank_count(config) == 3


@pytest.mark.quick
@pytest.mark.parametrize("value", [0, -1, 1.5, "all", 10**6])
def test_a_bad_number_is_refused(value):
    with pytest.raises(dt.ConfigError, match="give a number of ranks"):
        dt.Trainer(Plain, nproc=value)


def test_a_trial_of_a_study_has_one_rank():
    study = dt.sweep(Plain, {"lr_initial": [0.01]}, nproc=2, max_ep=1)
    assert status(study.table[0]["run_dir"])["workers"] == 1


@pytest.mark.quick
def test_an_app_keeps_its_own_setting_of_that_name():
    class Own(Plain):
        class Settings(Plain.Settings):
            nproc: int = 8

    assert status(dt.train(Own, max_ep=1).run_dir)["workers"] == 1
