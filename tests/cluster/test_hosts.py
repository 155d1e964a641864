"""MNIST across two hosts, which share no run folder, under each launcher."""

import importlib.util
import re
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import hosts
import pytest
from toys import ROOT, app, checkpoints, events, status

import dtrain as dt

MNIST = [ROOT / "apps/mnist.py", "-c", ROOT / "configs/mnist.ini", "--model_name=mlp", "--model_dir=chief/run"]
RUN = Path("chief/run")


@contextmanager
def two_hosts(launcher):
    if reason := hosts.unavailable(launcher):
        pytest.skip(reason)
    if launcher in ("horovodrun", "mpirun") and not importlib.util.find_spec("horovod"):
        pytest.skip("Horovod is missing: dtrain install-horovod")
    RUN.parent.mkdir()
    with hosts.pair(loopback_names=True) as pair:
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


def test_the_documented_slurm_job_requeues_itself_and_resumes():
    script = re.search(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
    script = re.sub(r"#SBATCH --(ntasks-per-node|gpus-per-node|cpus-per-task).*\n", "", script)
    command = " ".join(map(str, [sys.executable, *MNIST[:-1], "--work_dir=chief", "--max_ep=5"]))
    Path("job.sh").write_text(re.sub(r"srun python .*", f"srun {command}", script))

    def states():
        return [m["state"] for run in Path("chief").iterdir() for m in events(run, "state")]

    with two_hosts("srun") as pair:
        pair.start_slurm()
        job = pair.first.run("sbatch", "--parsable", "job.sh").strip()
        clock = pair.first.start("sleep", "280")
        clock.wait_until(lambda: states() == ["running"], 120)
        pair.first.run("scancel", "--signal=USR1", job)
        clock.wait_until(lambda: "finished" in states(), 200)
    assert states() == ["running", "stopped", "running", "finished"]
    assert len(list(Path("chief").iterdir())) == 1
