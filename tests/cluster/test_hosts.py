"""MNIST across two hosts, which share no run folder, under each launcher."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import hosts
from support.estimators import Plain
from support.repository import ROOT, app
from support.run_folders import assert_same, checkpoints, events, status

import dtrain as dt

pytestmark = pytest.mark.slow

# Each host would take all the cores for its own, and their threads would spin in each other's way.
MNIST = [ROOT / "apps/mnist.py", "-c", ROOT / "configs/mnist.ini", "--threads=1"]
MNIST += ["--model_name=mlp", "--model_dir=chief/run"]
RUN = Path("chief/run")
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@contextmanager
def two_hosts(launcher, loopback_names=True):
    if reason := hosts.unavailable(launcher):
        pytest.skip(reason)
    if launcher in ("horovodrun", "mpirun") and not importlib.util.find_spec("horovod"):
        pytest.skip("Horovod is missing: dtrain install-horovod")
    RUN.parent.mkdir()
    with hosts.pair(loopback_names) as pair:
        pair.hide(RUN.parent.absolute())
        yield pair


def under_way():
    return (RUN / "status.json").exists() and status(RUN)["step"] > 20


@pytest.mark.parametrize("launcher", ["horovodrun", "mpirun", "torchrun", "srun"])
def test_mnist_trains_and_resumes_across_two_hosts(launcher):
    estimator = app("mnist").MnistEstimator
    settings = {"config": MNIST[2], "model_name": "mlp", "max_ep": 2}
    dt.train(estimator, schedule=[["50 steps", "stop"]], model_dir="begun", **settings)
    with two_hosts(launcher) as pair:
        Path("begun").rename(RUN)
        code, output = getattr(pair, launcher)(*MNIST, "--max_ep=2").wait(200)
        assert code == 0, output
        assert not pair.second.run("ls", RUN.parent)
    assert "resumed at step 50" in output
    assert f"2 ranks ({'horovod' if launcher in ('horovodrun', 'mpirun') else 'torch.distributed'})" in output
    assert output.count("Finished") == 1
    assert status(RUN)["best"]["top1"] > 0.9
    assert status(RUN)["valid"] == pytest.approx(dt.train(estimator, **settings).valid, abs=0.005)


def test_srun_shards_over_two_hosts_and_needs_a_folder_that_both_see():
    scenes = [ROOT / "tests/support/scenarios/sharded.py", "odd_sizes", "unshared"]
    with two_hosts("srun") as pair:
        code, output = pair.srun(*scenes).wait(200)
    assert code and "this one cannot see" in output, output
    assert "sharded in 2 blocks" in Path("odd_sizes/log.txt").read_text()
    assert_same("odd_sizes", dt.train(Plain, batch_size=7), 1e-9)


@pytest.mark.parametrize("launcher", ["horovodrun", "torchrun"])
def test_a_signal_to_the_launcher_saves_the_run(launcher):
    with two_hosts(launcher) as pair:
        job = getattr(pair, launcher)(*MNIST, "--max_ep=1000")
        job.wait_until(under_way, 200)
        job.signal(signal.SIGTERM)
        output = job.wait().output
        hosts_are_quiet = lambda: not any("mnist.py" in h.run("ps", "-eo", "args") for h in (pair.first, pair.second))  # noqa: E731
        pair.first.start("sleep", "60").wait_until(hosts_are_quiet)
    assert (status(RUN)["state"], status(RUN)["step"]) == ("stopped", checkpoints(RUN)[-1]), output


@pytest.mark.parametrize("launcher", ["horovodrun", "torchrun"])
def test_a_cut_link_ends_the_run_with_a_message(launcher):
    with two_hosts(launcher) as pair:
        job = getattr(pair, launcher)(*MNIST, "--max_ep=1000", "--cluster_timeout=15")
        job.wait_until(lambda: checkpoints(RUN), 200)
        pair.cut()
        job.wait_until(lambda: status(RUN)["state"] == "failed", 100)
    assert "Another rank has ended, or has not answered" in status(RUN)["reason"]
    step = checkpoints(RUN)[-1]
    assert dt.train(app("mnist").MnistEstimator, model_dir=RUN, max_steps=step + 1).step == step + 1


def test_a_crash_on_one_host_restarts_the_job_in_its_own_folder():
    """The chief's torchrun sees no failure, so the two hosts count the restarts differently."""
    options = ["--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=node1", "--rdzv-id=job"]
    with two_hosts("torchrun", loopback_names=False) as pair:
        code, output = pair.torchrun(ROOT / "tests/support/scenarios/run.py", "restarted", options=options).wait(240)
    assert code == 0, output
    (run,) = Path("runs").iterdir()
    assert [message["s"] > 0 for message in events(run, "start")] == [False, True]
    assert_same(run, dt.train(Plain), 1e-9)


@pytest.mark.parametrize("recipe", [0, 1], ids=["srun", "srun torchrun"])
def test_the_documented_slurm_job_requeues_itself_and_resumes(recipe):
    script = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[
        recipe
    ]
    script = re.sub(r"#SBATCH --(ntasks-per-node|gpus-per-node|cpus-per-task).*\n", "", script)
    command = " ".join(map(str, [*MNIST[:-1], "--work_dir=chief", "--max_ep=1000"]))
    script = script.replace("apps/imagenet.py -c configs/imagenet.ini", command).replace("per-node 4", "per-node 1")
    Path("job.sh").write_text(script)

    def states():
        return [m["state"] for run in Path("chief").iterdir() for m in events(run, "state")]

    with two_hosts("srun", loopback_names=not recipe) as pair:
        pair.start_slurm()
        job = pair.first.run("sbatch", "--parsable", "job.sh", env={"PATH": PATH}).strip()
        clock = pair.first.start("sleep", "400")
        clock.wait_until(lambda: states() == ["running"], 180)
        pair.first.run("scancel", "--signal=USR1", "--batch", job)
        clock.wait_until(lambda: len(states()) == 3, 200)
        assert states() == ["running", "stopped", "running"]  # now, as it may fail when the hosts are taken down
    (run,) = Path("chief").iterdir()
    assert events(run, "start")[1]["s"] == events(run, "state")[1]["s"]
    assert events(run, "state")[1]["reason"] == "SIGUSR1"


def test_a_command_typed_in_an_interactive_step_runs_alone_and_an_srun_there_does_not():
    Path("place.py").write_text("import dtrain as dt; print(f'rank {dt.rank()} of {dt.size()}')")
    typed = "python place.py > alone; srun --overlap python place.py > both < /dev/null; exit\n"
    with two_hosts("srun") as pair:
        pair.start_slurm()
        command = pair.first.command("srun", "-n2", "--pty", "bash", "--norc", env={"PATH": PATH})
        keyboard, terminal = os.openpty()
        os.write(keyboard, typed.encode())
        subprocess.run(command, stdin=terminal, stdout=terminal, timeout=120)
        os.close(keyboard)
        os.close(terminal)
    assert Path("alone").read_text() == "rank 0 of 1\n"
    assert sorted(Path("both").read_text().splitlines()) == ["rank 0 of 2", "rank 1 of 2"]
