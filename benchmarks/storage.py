"""What frozen weights and a long history cost: python -m benchmarks.storage [--epochs N]"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import dtrain as dt

ROUNDS = 3


class Stalls(dt.Hook):
    """The seconds from the end of each epoch to the start of the next, in which the run saves."""

    transient = ("note",)

    def __init__(self, seconds: list[float], rest: float) -> None:
        self.note, self.rest, self.ended = seconds.append, rest, 0.0

    def post_epoch(self, trainer: dt.Trainer) -> None:
        time.sleep(self.rest)  # so that the last write has ended, as it has after an epoch of any length
        self.ended = time.perf_counter()

    def pre_epoch(self, trainer: dt.Trainer) -> None:
        if trainer.step:
            self.note(time.perf_counter() - self.ended)


def fit(folder: Path, frozen_layers: int, epochs: int, rest: float, width: int = 512) -> list[float]:
    """A layer of 1 MB is trained. Each frozen one has 4 MB, and is carried along without being called."""
    model, seconds = nn.Linear(width, width), list[float]()
    model.body = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(frozen_layers)).requires_grad_(False)
    data = torch.randn(8, width), torch.arange(8) % 2
    quiet = {"level": "ERROR"}
    dt.fit(
        model, data, hooks=[Stalls(seconds, rest)], model_dir=folder, max_ep=epochs, keep=10, momentum=0, debug=quiet
    )
    return seconds


def frozen(scratch: Path) -> None:
    stalls: dict[int, list[list[float]]] = {0: [], 72: []}
    for number in range(ROUNDS):
        for layers, rounds in stalls.items():
            rounds.append(fit(scratch / f"{layers}-{number}", layers, 10, rest=0.1))
    run = scratch / "72-0"
    size, whole = (
        sum(path.stat().st_size for path in run.glob("checkpoints/*/*")),
        (run / "model_latest.pt").stat().st_size,
    )
    count = len(list(run.glob("checkpoints/step-*")))
    print(f"{count} checkpoints take {size / whole:.3f} of a {whole / 1e6:.0f} MB model")
    for layers, rounds in stalls.items():
        first, later = statistics.median(r[0] for r in rounds), statistics.median(s for r in rounds for s in r[1:])
        print(
            f"{layers * 4.2:.0f} MB frozen: the first save stalls {first * 1e3:.1f} ms, later ones {later * 1e3:.1f} ms"
        )


def history(scratch: Path, epochs: int) -> None:
    seconds = fit(scratch / "long", 0, epochs + 1, rest=0, width=4)
    for epoch in (20, epochs // 10, epochs):
        median = statistics.median(seconds[max(0, epoch - 100) : epoch + 80])
        print(f"Between two epochs, near epoch {epoch:,}: {median * 1e3:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20_000)
    with tempfile.TemporaryDirectory() as folder:
        frozen(Path(folder))
        history(Path(folder), parser.parse_args().epochs)
