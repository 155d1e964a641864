"""The costs around the steps: starting and saving."""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import dtrain as dt
from benchmarks.turns import spread
from benchmarks.works import ROOT

PROGRAM = [Path(sys.executable).with_name("dtrain")]
# Each prints the time when its first step is done, and leaves.
BARE = f"""
import os, time, numpy, torch
from torch import nn
x, y = (torch.from_numpy(numpy.load("{ROOT}/dtrain/data/sets/mnist_sample.npz")[f"train-{{name}}-ubyte"])
        for name in ("images-idx3", "labels-idx1"))
model = nn.Sequential(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.ReLU(),
                      nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))
optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
nn.functional.cross_entropy(model(x[:64, None] / 255), y[:64].long()).backward()
optimizer.step()
print(time.time(), flush=True)
os._exit(0)
"""
APP = f"""
import os, runpy, time
mnist = runpy.run_path("{ROOT}/apps/mnist.py")
class Leave(mnist["dt"].Hook):
    def post_step(self, trainer):
        print(time.time(), flush=True)
        os._exit(0)
mnist["MnistEstimator"].build_hooks = lambda self: [Leave()]
mnist["dt"].main(mnist["MnistEstimator"], ["-c", "{ROOT}/configs/mnist.ini"])
"""


def _timed(command: Sequence[Any], folder: str) -> tuple[float, float, str]:
    began = time.time()
    output = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    return began, time.time() - began, output


def start(folders: dict[str, str], rounds: int) -> None:
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        _timed([sys.executable, ROOT / "apps/mnist.py", "--max_steps=1", "--model_dir=run"], scratch)
        for _ in range(rounds):
            for name, code in (("bare script to its first step", BARE), ("app to its first step", APP)):
                began, _, output = _timed([sys.executable, "-c", code], scratch)
                seconds[name].append(float(output.split()[-1]) - began)
            for words in ("--help", "ctl run status", "runs ."):
                seconds[f"dtrain {words}"].append(_timed(PROGRAM + words.split(), scratch)[1])
    for name, values in seconds.items():
        print(f"{name:<32} {spread(values)} s")


def saving(folders: dict[str, str], rounds: int) -> None:
    """200 MB of weights and 200 MB of momentum. The stall is from the end of one step to the start of the next."""
    stalls, plain = list[float](), list[float]()

    class Stall(dt.Hook):
        ended = 0.0

        def post_step(self, trainer: Any) -> None:
            if trainer.step % 20 == 0:  # the last save has had time to finish
                state = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
                began = time.perf_counter()
                with Path(scratch, "plain.pt").open("wb") as file:
                    torch.save(state, file)
                    os.fsync(file.fileno())
                plain.append(time.perf_counter() - began)
                Path(scratch, "plain.pt").unlink()
                self.ended = time.perf_counter()

        def pre_step(self, trainer: Any) -> None:
            if self.ended:
                stalls.append(time.perf_counter() - self.ended)
            self.ended = 0.0

    model, data = (
        nn.Sequential(*(nn.Linear(2500, 2500) for _ in range(8))),
        (torch.randn(640, 2500), torch.zeros(640).long()),
    )
    with tempfile.TemporaryDirectory(dir=".") as scratch, dt.ctx(work_dir=scratch, debug={"level": "ERROR"}):
        dt.fit(model, data, batch_size=32, max_steps=20 * rounds + 1, hooks=[Stall()])
    print(f"torch.save and sync {spread(plain)} s; dtrain's stall {spread(stalls)} s")
    print(f"ratio {spread([stall / whole for stall, whole in zip(stalls, plain, strict=True)])}")
