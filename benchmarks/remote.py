"""A run in S3 behind a slow link, against the same run on the local disk: python -m benchmarks.remote

The model has 100 MB, and a checkpoint twice that with its momentum. Checkpoints come faster than the link carries them,
so it is always busy. Each run is a process of its own on one thread, and they take turns. The server and the link run
on this machine too, and need a core of their own.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import dtrain as dt
from benchmarks import s3

LAYERS = 6
BATCH = 64
EPOCHS = 3


class Times(NamedTuple):
    """A run's seconds."""

    start: float  # up to the first step
    training: float  # from there to the end of the last
    end: float  # from there until `fit` returns
    cpu: float  # of all the process's threads, while it trains


class Clock(dt.Hook):
    """Notes the wall and CPU time before the first step and after the last."""

    transient = ("marks",)

    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []

    def pre_epoch(self, trainer: dt.Trainer) -> None:
        if trainer.step == 0:
            self.marks.append((time.perf_counter(), time.process_time()))

    def post_epoch(self, trainer: dt.Trainer) -> None:
        if trainer.step == trainer.total_steps:
            self.marks.append((time.perf_counter(), time.process_time()))


def train(folder: str, width: int, steps: int) -> Times:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(LAYERS)))
    data = torch.randn(steps * BATCH, width), torch.randint(width, (steps * BATCH,))
    clock = Clock()
    began = time.perf_counter()
    with dt.ctx(device="cpu", threads=1, debug={"level": "WARNING"}):
        dt.fit(model, data, hooks=[clock], model_dir=folder, max_ep=EPOCHS, batch_size=BATCH, keep=1)
    (first, first_cpu), (last, last_cpu) = clock.marks
    return Times(first - began, last - first, time.perf_counter() - last, last_cpu - first_cpu)


def compare(scratch: Path, args: argparse.Namespace) -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    times: dict[str, list[Times]] = {"local": [], "remote": []}
    with s3.server(args.server, scratch) as port, s3.Link(port, args.rate * 1e6) as link:
        os.environ.update(s3.environment(link.port), XDG_CACHE_HOME=str(scratch / "cache"))
        for number in range(args.rounds):
            folders = {"local": str(scratch / f"run-{number}"), "remote": f"s3://{s3.BUCKET}/run-{number}"}
            for name in sorted(folders, reverse=number % 2 == 1):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    times[name].append(process.submit(train, folders[name], args.width, args.steps).result())
        sent = link.bytes_carried / args.rounds

    size = LAYERS * args.width * (args.width + 1) * 4
    print(f"A model of {size / 1e6:.0f} MB, {args.server} at {args.rate:g} MB/s; {sent / 1e6:.0f} MB sent in a run")
    for name, rounds in times.items():
        medians = Times(*map(statistics.median, zip(*rounds, strict=True)))
        print(f"{name:<7}", ", ".join(f"{part} {seconds:.2f} s" for part, seconds in medians._asdict().items()))
    ratios = [remote.training / local.training for local, remote in zip(*times.values(), strict=True)]
    print(f"Training, remote over local: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", choices=["moto", "seaweedfs"], default="moto")
    parser.add_argument("--rate", type=float, default=20, help="of the link, in MB/s")
    parser.add_argument("--width", type=int, default=2048, help="of the model's layers")
    parser.add_argument("--steps", type=int, default=24, help="in each of three epochs")
    parser.add_argument("--rounds", type=int, default=2)
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), parser.parse_args())
