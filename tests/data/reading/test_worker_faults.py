"""A loader worker that fails gives a clear message, and leaves no process."""

import multiprocessing
import os
from pathlib import Path

from support.commands import exit_status
from support.estimators import Noisy, points
from support.hooks import At, hooked
from support.run_folders import assert_same, checkpoints, status

import dtrain as dt


def deadly(sample):
    if Path("die").exists() and multiprocessing.parent_process():
        os.kill(os.getpid(), 9)
    return sample


class Loaded(Noisy):
    def build_data(self):
        return dt.data.Data(list(zip(*points(53), strict=True)), transform=deadly)


def test_a_dead_loader_worker(capsys):
    kill = At(8, lambda _: Path("die").touch())
    assert exit_status(hooked(Loaded, kill), "--model_dir=run", "--num_workers=2", "--max_ep=9") == 1
    Path("die").unlink()
    assert "error: A loader worker was killed by SIGKILL, which may mean too little memory." in capsys.readouterr().err
    assert (status("run")["state"], multiprocessing.active_children()) == ("failed", [])
    steps = checkpoints("run")[-1] + 3
    assert_same(dt.train(Loaded, model_dir="run", max_steps=steps), dt.train(Loaded, max_steps=steps))


def test_a_mistake_found_in_a_loader_worker_is_one_line(capsys):
    def refuse(sample):
        raise dt.ConfigError("cat.jpg is broken.")

    estimator = type("Broken", (Noisy,), {"build_data": lambda _: dt.data.Data(points(9), transform=refuse)})
    assert exit_status(estimator, "--num_workers=1") == 2
    assert capsys.readouterr().err == "error: cat.jpg is broken.\n"
