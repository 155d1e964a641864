"""Six unchanged LightningModules under dt.fit and under Lightning: python -m benchmarks.lightning_modules --mnist DIR

The contenders take turns in one process. A turn is a new fit, timed to the start of its second epoch and of its third,
so each figure has a validation and a checkpoint in it. "lightning" has the Trainer's defaults. "lightning-tuned" has no
progress bar, logger, summary or sanity check.
"""

import argparse
import io
import logging
import tempfile
import time
import warnings
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

import dtrain as dt
from benchmarks import lightning_works, works
from benchmarks.turns import spread
from dtrain.integrations.lightning.classes import import_beside

SAMPLES = {"mlp": 60_000, "gan": 10_000, "cnn": 8_000, "boring": 20_000, "transformer": 5_000, "autoencoder": 16_000}
EPOCHS = 3  # the last is only begun
TUNED = {"enable_progress_bar": False, "logger": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def fit_with_dtrain(module: Any, data: Any, starts: list[float]) -> None:
    class Clock(dt.Hook):
        def pre_epoch(self, trainer: dt.Trainer) -> None:
            if trainer.phase == "train":
                starts.append(time.perf_counter())
                if len(starts) == EPOCHS:
                    trainer.command("stop")

    dt.fit(module, data, hooks=[Clock()], max_ep=EPOCHS, device=works.DEVICE.type)


def fit_with_lightning(module: Any, data: Any, starts: list[float], options: dict[str, Any]) -> None:
    package: Any = import_beside(module)

    class Clock(package.Callback):
        def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
            starts.append(time.perf_counter())
            trainer.should_stop = len(starts) == EPOCHS

    trainer = package.Trainer(
        max_epochs=EPOCHS, callbacks=[Clock()], accelerator=works.DEVICE.type, devices=1, **options
    )
    trainer.fit(module, data)


def turn(contender: str, work: str, samples: int) -> tuple[float, float]:
    """The seconds until the second epoch begins, and those of the second epoch."""
    torch.manual_seed(0)
    module, data = lightning_works.WORKS[work](samples, True)
    starts: list[float] = []
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        began = time.perf_counter()
        if contender == "dtrain":
            fit_with_dtrain(module, data, starts)
        else:
            fit_with_lightning(module, data, starts, TUNED if contender == "lightning-tuned" else {})
    return starts[1] - began, starts[2] - starts[1]


def race(work: str, samples: int, contenders: list[str], rounds: int) -> None:
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for name in contenders:  # for the imports
        turn(name, "boring", 256)
    for number in range(rounds):
        for name in contenders[:: -1 if number % 2 else 1]:
            seconds[name].append(turn(name, work, samples))
    print(f"\n{work:<16} {'seconds an epoch':<24} {'times dtrain':<24} {'start and first epoch':<24} times dtrain")
    for name, turns in seconds.items():
        columns = []
        for part in (1, 0):
            own = [each[part] for each in turns]
            columns += [own, [each / ours[part] for each, ours in zip(own, seconds["dtrain"], strict=True)]]
        print(f"{name:<16}", *(f"{spread(column):<24}" for column in columns), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {' '.join(SAMPLES)}")
    parser.add_argument("--mnist", type=Path, default=Path.home() / ".cache/dtrain/mnist", help="its folder")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--size", type=float, default=1, help="multiplies the samples")
    args = parser.parse_args()
    mnist = str(args.mnist.resolve())
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(package).setLevel(logging.ERROR)
    for work in args.names or SAMPLES:
        samples = round(SAMPLES[work] * args.size)
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            if work == "mlp":
                (images, labels), _ = works.mnist(mnist)
                lightning_works.write_mnist(images[:samples], labels[:samples])
            race(work, samples, ["dtrain", "lightning", "lightning-tuned"], args.rounds)


if __name__ == "__main__":
    main()
