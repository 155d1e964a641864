"""An evolving study that is killed, and one that two processes share."""

import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest
from support.estimators import Noisy
from support.run_folders import assert_same, checkpoints
from support.waiting import wait_for

import dtrain as dt

pytestmark = pytest.mark.slow


def evolve(folder, jobs):
    space = {"lr_initial": {"log": [1e-4, 1]}, "momentum": {"linear": [0, 0.95]}}
    settings = {"best_metric": "loss", "max_ep": 5, "threads": 1}
    return dt.sweep(Noisy, space, evolve=True, trials=4, evolve_rounds=6, model_dir=folder, jobs=jobs, **settings)


def start_study(jobs):
    """Run the study in a process group of its own, from a process that has imported torch already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dtrain.studies.sweep", "support.estimators", "torch._dynamo"])
    process = context.Process(target=evolve_as_leader, args=[jobs])
    process.start()
    return process


def evolve_as_leader(jobs):
    os.setpgrp()
    multiprocessing.set_start_method(None, force=True)
    evolve("study", jobs)


def claims():
    return len(list(Path("study/.claims").glob("*@*")))


def assert_as_unbroken():
    study, unbroken = evolve("study", 1), evolve("unbroken", 2)
    assert len(study.table) == len(list(Path("study").glob("*/trial.json"))) == 14
    for ours, theirs in zip(study.table, unbroken.table, strict=True):
        our_folder, their_folder = ours.pop("run_dir"), theirs.pop("run_dir")
        assert ours == theirs and our_folder.name == their_folder.name
        if ours["state"] == "finished":
            assert_same(our_folder, their_folder)
        else:
            assert not checkpoints(our_folder)
    assert Path("study/best.ini").read_text() == Path("unbroken/best.ini").read_text()


def test_a_study_killed_at_random_ends_with_the_table_of_an_unbroken_one():
    chance = random.Random(0)
    for _ in range(8):
        wanted = claims() + chance.randint(1, 4)
        process = start_study(jobs=chance.randint(1, 3))
        wait_for(lambda: claims() >= wanted or not process.is_alive())  # noqa: B023
        time.sleep(chance.uniform(0, 0.15))
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
    assert_as_unbroken()


def test_two_processes_evolve_one_population():
    processes = [start_study(jobs=1) for _ in range(2)]
    for process in processes:
        process.join()
        assert process.exitcode == 0
    assert_as_unbroken()
