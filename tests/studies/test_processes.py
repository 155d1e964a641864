"""Studies that are killed, and studies on two hosts."""

import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from support import hosts
from support.commands import start
from support.estimators import Noisy
from support.run_folders import assert_same, status
from support.waiting import wait_for

import dtrain as dt

pytestmark = pytest.mark.slow

APP = Path(__file__).with_name("study_app.py")
WORDS = ["sweep", "-c", "a.ini", "--model_dir", "study"]
GRID = "[args]\nbest_metric = loss\nmax_ep = 8\n[sweep]\nlr_initial = [0.001, 0.01, 0.03, 0.1]\nrandom_seed = [0, 1]"


def starts():
    return Path("starts").read_text().splitlines() if Path("starts").exists() else []


def assert_as_unbroken(**options):
    options["keep_trials"] = True  # the program's estimator has a hook more
    study, unbroken = (dt.sweep(Noisy, config="a.ini", model_dir=name, **options) for name in ("study", "unbroken"))
    assert len(study.table) == len(list(Path("study").glob("*/trial.json"))) == 8
    for ours, theirs in zip(study.table, unbroken.table, strict=True):
        assert_same(ours.pop("run_dir"), theirs.pop("run_dir"))
        assert ours == theirs


def test_a_study_killed_at_random_ends_with_the_table_of_an_unbroken_one():
    Path("a.ini").write_text(GRID)
    chance = random.Random(0)
    for victims, number in (("all", signal.SIGKILL), ("parent", signal.SIGKILL), ("all", signal.SIGINT)):
        wanted = len(starts()) + chance.randint(2, 4)
        with start(APP, *WORDS, "--prune", "--jobs=2", process_group=0) as process:
            wait_for(lambda: len(starts()) >= wanted or process.poll() is not None)  # noqa: B023
            time.sleep(chance.uniform(0, 0.03))
            (os.killpg if victims == "all" else os.kill)(process.pid, number)
            output = process.stdout.read()  # to its end, so no worker is left
        assert process.returncode == (75 if number == signal.SIGINT else -number) and "Traceback" not in output, output
    assert_as_unbroken(prune=True)


@pytest.mark.parametrize("launcher", [None, "srun"])
def test_two_hosts_finish_one_study_and_run_no_trial_twice(launcher):
    """By hand they share a search, and under srun a grid."""
    if reason := hosts.unavailable(launcher):
        pytest.skip(reason)
    env = {"HOSTS": 2}
    Path("a.ini").write_text(GRID if launcher else "[sweep]\nlr_initial = {log: [0.001, 0.1]}")
    with hosts.pair() as pair:
        if launcher:
            jobs = [pair.srun(APP, *WORDS, env=env)]
        else:
            jobs = [h.start(sys.executable, APP, *WORDS, "--trials=8", env=env) for h in (pair.first, pair.second)]
        for code, output in [job.wait() for job in jobs]:
            assert code == 0 and "Best" in output, output
    names, trials = zip(*map(str.split, starts()), strict=True)
    assert set(names) == {"node1", "node2"} and list(Counter(trials).values()) == [1] * 8
    assert {(status(Path("study", name))["state"], status(Path("study", name))["workers"]) for name in trials} == {
        ("finished", 1)
    }
    if launcher:
        assert_as_unbroken()
