"""What a restarted program finds of its job's runs. Here a restart is this process with its memory wiped."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from support.estimators import Plain
from support.run_folders import assert_same, events

import dtrain as dt
from dtrain.cluster.rendezvous import fresh_prefix_store
from dtrain.run import job


class Crashing(Plain):
    crashes = False

    def step(self, batch):
        if self.crashes and self.progress.step == 8:
            raise ZeroDivisionError
        return super().step(batch)


def crash(**settings):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Crashing, "crashes", True)
        dt.train(Crashing, **settings)


@pytest.fixture
def worker(monkeypatch):
    """Become a new worker of the torchrun that has this log folder."""

    def start(agent="first", **variables):
        Path(agent).mkdir(exist_ok=True)
        monkeypatch.setattr(job, "_call_counts", Counter())
        variables |= {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "same"}
        variables["TORCHELASTIC_ERROR_FILE"] = str(Path(agent, "attempt_0/0/error.json").absolute())
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    start()
    return start


def runs():
    return sorted(Path("runs").iterdir())


@pytest.mark.parametrize("restart", [{}, {"agent": "second", "SLURM_RESTART_COUNT": "1"}], ids=["restart", "requeue"])
def test_calls_that_are_alike_each_find_their_own_run(worker, restart):
    worker(SLURM_JOB_ID="7")
    first = dt.train(Crashing).run_dir
    crash()
    worker(**restart)
    assert dt.train(Crashing).run_dir == first
    second = dt.train(Crashing).run_dir
    assert runs() == [first, second]
    assert [start["s"] for start in events(second, "start")] == [0, 8]
    assert_same(second, first)


def test_another_job_of_the_same_name_takes_over_nothing(worker):
    dt.train(Plain)
    worker("second", TORCHELASTIC_RESTART_COUNT="1")
    dt.train(Plain)
    assert len(runs()) == 2


@pytest.mark.parametrize("settings", [{}, {"model_dir": "runs/own"}, {"fork_from": "parent", "fork_at": "6 steps"}])
def test_a_chief_that_cannot_see_the_run_does_not_begin_it_anew(worker, settings):
    dt.train(Crashing, model_dir="parent")
    crash(**settings)
    shutil.move("runs", "elsewhere")
    worker()
    with pytest.raises(dt.Error, match=r"trained in runs/.*finds no run there"):
        dt.train(Crashing, **settings)
    assert not Path("runs").exists()


def test_settings_that_change_with_a_restart_do_not_begin_another_run(worker):
    crash(batch_size=10)
    worker()
    with pytest.raises(dt.ConfigError, match="restarted with other settings"):
        dt.train(Crashing, batch_size=5)
    assert len(runs()) == 1


def test_a_restart_does_not_lift_a_time_limit(worker):
    stopped = dt.train(Plain, max_ep=10**6, time_limit=0.05)
    worker()
    again = dt.train(Plain, max_ep=10**6, time_limit=0.05)
    assert (again.reason, again.step, again.run_dir) == ("time_limit", stopped.step, stopped.run_dir)


def test_ranks_meet_in_an_unused_part_of_a_store_that_outlives_them():
    store = dist.HashStore()

    def meet(rank, start):
        part = fresh_prefix_store(store, rank, 3, timedelta(seconds=60))
        return part.add(f"visits of {rank}", 1), part.compare_set("start", "", start)

    for start, order in [(b"first", [0, 1, 2]), (b"second", [2, 1, 0])]:
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(meet, order, [start] * 3)) == [(1, start)] * 3
        store.add("dtrain/tickets", 1)  # of a rank that died as it waited
