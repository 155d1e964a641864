"""Jobs whose hosts come and go, under the real launchers on two hosts."""

import importlib.util
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import hosts
from support.estimators import Plain
from support.run_folders import assert_same, checkpoints, events, status

import dtrain as dt

pytestmark = pytest.mark.slow

APP = Path(__file__).with_name("elastic_app.py")
PATIENCE = 240


@contextmanager
def two_hosts():
    if reason := hosts.unavailable():
        pytest.skip(reason)
    with hosts.pair() as pair:
        yield pair


def the_run(work_dir="runs"):
    (run,) = Path(work_dir).iterdir()
    return run


def wait_for_start(job, workers):
    """Until the latest start has these workers, and has saved some steps of its own."""

    def holds():
        if not any(Path().glob("runs/*/status.json")):
            return False
        start = events(run := the_run(), "start")[-1]
        return start["workers"] == workers and max(checkpoints(run), default=0) > start["s"]

    job.wait_until(holds, PATIENCE)


def ctl(host, *words):
    host.run(sys.executable, "-m", "dtrain", "ctl", the_run(), *words)


def assert_as_unbroken(workers):
    run = the_run()
    starts, step = events(run, "start"), status(run)["step"]
    assert [start["workers"] for start in starts] == workers
    assert all(start["s"] > 0 for start in starts[1:])
    assert status(the_run("brief"))["step"] == 4
    settings = {key: starts[0]["settings"][key] for key in ("max_ep", "optim", "lr_initial")}
    unbroken = dt.train(Plain, replay=run, schedule=[[f"{step} steps", "stop"]], model_dir="unbroken", **settings)
    assert status(unbroken)["lr"] == 0.003
    assert_same(run, unbroken, 1e-9)


def test_under_horovodrun_a_run_loses_its_chief_and_regains_the_host():
    if not importlib.util.find_spec("horovod"):
        pytest.skip("Horovod is missing: dtrain install-horovod")
    listed = Path("hosts.txt").absolute()

    def discover(*found):
        Path("draft").write_text("".join(f"{host.address}\n" for host in found))
        Path("draft").replace(listed)

    with two_hosts() as pair:
        discover(pair.second)
        job = pair.elastic_horovodrun(APP, hosts_file=listed)
        wait_for_start(job, 1)
        discover(pair.second, pair.first)
        wait_for_start(job, 2)
        ctl(pair.second, "lr", 0.003)
        pair.second.kill(APP)  # horovodrun takes the host back after a second, while the survivor is still restarting
        job.wait_until(lambda: [start["workers"] for start in events(the_run(), "start")][2:] == [1, 2], PATIENCE)
        wait_for_start(job, 2)
        discover(pair.second)
        wait_for_start(job, 1)
        ctl(pair.second, "stop")
        code, output = job.wait(PATIENCE)
    assert code == 0, output
    assert f"{pair.first.address} has left the job." in output
    stops = [state["s"] for state in events(the_run(), "state") if state["reason"] == "hosts changed"]
    assert stops == [start["s"] for i, start in enumerate(events(the_run(), "start")) if i in (1, 3, 4)]
    assert_as_unbroken([1, 2, 1, 2, 1])


def test_under_torchrun_a_sharded_run_loses_its_chief_and_regains_the_host():
    with two_hosts() as pair:
        job = pair.elastic_torchrun(pair.second, APP, "--shard")
        wait_for_start(job, 1)
        pair.elastic_torchrun(pair.first, APP, "--shard")
        wait_for_start(job, 2)
        ctl(pair.first, "lr", 0.003)
        pair.first.kill(APP)
        wait_for_start(job, 1)
        back = pair.elastic_torchrun(pair.first, APP, "--shard")
        wait_for_start(job, 2)
        ctl(pair.first, "stop")
        for code, output in (job.wait(PATIENCE), back.wait(PATIENCE)):
            assert code == 0, output
    assert_as_unbroken([1, 2, 1, 2])
