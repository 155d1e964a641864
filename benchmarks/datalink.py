"""What steering and watching cost: python benchmarks/datalink.py [latency | stalled | open]

latency  from sending `lr` to the first step that uses it, on MNIST
stalled  training speed with and without a client that never reads, in alternating spells of one run
open     from starting `dtrain viz` on a million points to the whole curve in headless Chromium, and its memory
"""

import argparse
import json
import math
import random
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import dtrain as dt
from dtrain.link.client import Client
from dtrain.link.journal import JOURNAL, read
from dtrain.link.messages import encode
from dtrain.link.status import STATUS

ROOT = Path(__file__).parents[1]
POINTS = 1_000_000
COMMANDS = 100
PAIRS = 30
SPELL_SECONDS = 1.0


def train(folder: Path, changes: Connection) -> None:
    """Trains MNIST until it is stopped, and reports when the first step at each new rate is done."""

    class Witness(dt.Hook):
        rate = None

        def post_step(self, trainer: dt.Trainer) -> None:
            if (rate := trainer.optimizer.param_groups[0]["lr"]) != self.rate:
                self.rate = rate
                changes.send((rate, time.time()))

    mnist = runpy.run_path(str(ROOT / "apps/mnist.py"))["MnistEstimator"]
    watched = type("Watched", (mnist,), {"build_hooks": lambda self: [Witness()]})
    steady: dict[str, Any] = {"max_ep": 10_000, "lr_curve": [], "lr_initial": 0.01, "debug": {"level": "WARNING"}}
    dt.train(watched, ROOT / "configs/mnist.ini", model_dir=folder, **steady)


@contextmanager
def training(folder: Path) -> Iterator[Connection]:
    changes, sender = get_context("spawn").Pipe(duplex=False)
    trainer = get_context("spawn").Process(target=train, args=[folder, sender])
    trainer.start()
    sender.close()
    try:
        changes.recv()
        time.sleep(2)  # past the warm-up of the first steps
        yield changes
    finally:
        trainer.kill()
        trainer.join()


def latency(work: Path) -> None:
    delays = []
    with training(work / "latency") as changes, Client(work / "latency", offset="end") as client:
        for _ in range(COMMANDS):
            time.sleep(random.uniform(0.1, 0.5))  # or commands would fall in step with the sync points
            wanted, sent = random.uniform(0.005, 0.01), time.time()
            client.send("lr", wanted)
            rate, used = changes.recv()
            assert math.isclose(rate, wanted)
            delays.append(1000 * (used - sent))
    median, p95, worst = np.percentile(delays, [50, 95, 100])
    print(f"latency: median {median:.0f} ms, 95th percentile {p95:.0f} ms, worst {worst:.0f} ms ({COMMANDS} commands)")


def stalled(work: Path) -> None:
    folder, spells = work / "stalled", np.empty((PAIRS, 2, 2))  # by pair, client or none, and start or end
    with training(folder):
        for pair in spells:
            for connected in random.sample([0, 1], 2):
                with Client(folder) if connected else nullcontext():
                    pair[connected, 0] = time.time()
                    time.sleep(SPELL_SECONDS)
                    pair[connected, 1] = time.time()
        time.sleep(SPELL_SECONDS)
    times, steps = np.array([(message["ts"], message["s"]) for message in read(folder, "tb")]).T
    without, with_client = (np.diff(np.interp(spells, times, steps)) / np.diff(spells))[..., 0].T
    cost = 100 * (without - with_client) / without.mean()
    error = cost.std(ddof=1) / PAIRS**0.5
    print(
        f"stalled: costs {cost.mean():.1f}% of {without.mean():.0f} steps/s (standard error {error:.1f}, {PAIRS} pairs)"
    )


def write_journal(folder: Path, steps_a_line: int) -> None:
    folder.mkdir()
    (folder / STATUS).write_text(json.dumps({"state": "finished"}))
    with (folder / JOURNAL).open("wb") as journal:
        journal.write(encode("start", s=0, ts=0, total=POINTS))
        for step in range(steps_a_line, POINTS + 1, steps_a_line):
            losses = [random.random() for _ in range(steps_a_line)]
            fields = {"ep": step / 1000, "lr": 1 / step, "loss": losses[0], "top1": random.random()}
            each = {"losses": losses} if steps_a_line > 1 else {}
            journal.write(encode("tb", s=step, ts=round(1.8e9 + step / 5, 3), **fields, **each))


def opening(work: Path) -> None:
    from playwright.sync_api import sync_playwright

    drawn = f"""() => window.Bokeh?.documents[0]?.is_idle && Bokeh.documents[0]
        .get_model_by_name("lines of loss")?.data.xs.some((steps) => steps.at(-1) === {POINTS})"""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for steps_a_line in (1, 100):
            folder = work / f"by-{steps_a_line}"
            write_journal(folder, steps_a_line)
            cold: list[float] = []
            warm: list[float] = []
            peak = 0
            for _ in range(3):
                page = browser.new_page()
                began = time.perf_counter()
                command = [sys.executable, "-m", "dtrain", "viz", "--port", "0", str(folder)]
                with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viz:
                    assert viz.stdout
                    try:
                        url = viz.stdout.readline().split()[-1]
                        for times in (cold, warm):
                            page.goto(url)
                            page.wait_for_function(drawn, polling=50, timeout=120_000)
                            times.append(time.perf_counter() - began)
                            began = time.perf_counter()
                        peak = max(peak, peak_memory(viz.pid))
                        page.close()
                    finally:
                        viz.kill()
            print(
                f"open, {steps_a_line} steps a line: {statistics.median(cold):.2f} s from launch, "
                f"{statistics.median(warm):.2f} s for a reload (medians of 3), {peak / 1e6:.0f} MB"
            )


def peak_memory(pid: int) -> int:
    """The present size where the system keeps no peak."""
    status = Path(f"/proc/{pid}/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return psutil.Process(pid).memory_info().rss


if __name__ == "__main__":
    benchmarks = {"latency": latency, "stalled": stalled, "open": opening}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", choices=benchmarks)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as work:
        for name in [only] if only else benchmarks:
            benchmarks[name](Path(work))
