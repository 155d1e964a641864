"""The costs around the steps: starting, saving, memory, and the other commands."""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import dtrain as dt
from benchmarks.turns import spread
from benchmarks.works import ROOT, app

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


def memory(folders: dict[str, str], rounds: int) -> None:
    """The trainer's and the dashboard's memory over 100,000 steps of the MLP, with the page open in Chromium."""
    import shutil

    from playwright.sync_api import sync_playwright

    from dtrain.link.status import read_status

    words = [
        "--model_name=mlp",
        f"--data_dir={folders['mnist']}",
        "--max_steps=105000",
        "--model_dir=run",
        "--dashboard",
    ]
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        trainer = psutil.Popen(
            [sys.executable, ROOT / "apps/mnist.py", *words], cwd=scratch, stdout=subprocess.PIPE, text=True
        )
        url = next(line.split()[1] for line in trainer.stdout if line.startswith("page"))
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.goto(url)
        for mark in range(20_000, 100_001, 20_000):
            while read_status(Path(scratch, "run"))["step"] < mark:
                page.wait_for_timeout(200)
            sizes = (process.memory_info().rss / 1e6 for process in (trainer, *trainer.children()))
            print(f"step {mark:>7,}: trainer {next(sizes):.0f} MB, dashboard {next(sizes):.0f} MB", flush=True)
        trainer.communicate()


def commands(folders: dict[str, str], rounds: int) -> None:
    """Each Trainer method on the MLP, at two sizes of model or data, one ten times the other. Imports are left out."""
    whole, seconds = dt.data.Mnist("mnist", folders["mnist"]), defaultdict(list)

    def on(share: int) -> Any:
        train, test = ([t[: len(t) * share // 10] for t in split.tensors] for split in (whole.train, whole.test))
        data = {"build_data": lambda _: dt.data.Data(train, test, test, normalize=whole.normalize, about=whole.about)}
        return type("Part", (app("mnist")["MnistEstimator"],), data)

    sizes = {"small": (on(1), 256), "10 times the weights": (on(1), 2560), "10 times the data": (on(10), 256)}
    with tempfile.TemporaryDirectory() as scratch, dt.ctx(model_name="mlp", max_ep=1, debug={"level": "ERROR"}):
        calls: dict[str, dict[str, Any]] = {name: {} for name in ("train", "validate", "summary")}
        outputs = {"predict": "a.csv", "export": "a.onnx", "profile": "profile", "find_lr": "a.html"}
        calls |= {name: {"output": Path(scratch, file)} for name, file in outputs.items()}
        for _ in range(1 + min(rounds, 3)):
            for size, (estimator, hidden) in sizes.items():
                trainer = dt.Trainer(estimator, work_dir=scratch, hidden=hidden)
                for name, arguments in calls.items():
                    began = time.perf_counter()
                    getattr(trainer, name)(**arguments)
                    seconds[name, size].append(time.perf_counter() - began)
    print(f"{'seconds':<10}", *(f"{size:<24}" for size in sizes))
    for name in calls:
        print(f"{name:<10}", *(f"{spread(seconds[name, size][1:]):<24}" for size in sizes))
