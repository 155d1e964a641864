"""A steered run that is killed ends as an unbroken one."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from support.commands import launcher, start
from support.estimators import Noisy
from support.hooks import Rates, hooked
from support.run_folders import assert_same, status
from support.waiting import wait_for

import dtrain as dt
from benchmarks import faults
from dtrain.link.client import Client


def test_a_run_steered_over_the_socket_killed_and_resumed_ends_as_its_replay():
    Path("app.py").write_text("import dtrain\nfrom support.estimators import Noisy\ndtrain.main(Noisy)")
    app = start("app.py", "--model_dir=run", "--max_ep=100000", "--save_interval=0", "--validate_ep=0")
    try:
        wait_for(Path("run/status.json").exists)
        with Client("run") as client:

            def send(*words):
                ack = client.send(*words)
                assert ack["ok"], ack
                return ack["s"]

            paused = send("pause")
            assert send("lr", 0.02) == send("save") == send("resume") == paused
            wait_for(lambda: status("run")["step"] > paused)
            last = send("scale", 0.5)
            os.kill(app.pid, signal.SIGKILL)
    finally:
        app.kill()
        app.communicate()
    rates = Rates()
    resumed = dt.train(hooked(Noisy, rates), model_dir="run", max_steps=last + 5)
    assert rates.seen[last] == 0.01
    assert_same(resumed, dt.train(Noisy, "run/config.ini", replay="run"))


@pytest.mark.slow
@pytest.mark.parametrize("name", faults.LAUNCHERS)
def test_a_steered_run_killed_at_random_ends_as_an_unbroken_one(name):
    if name in ("horovodrun", "mpirun"):
        launcher("horovodrun", 2)
    if name == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    assert "the same bits" in faults.trial(name, kills=5 if name == "none" else 2, seed=1)
