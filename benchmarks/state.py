"""What finding and saving the state of users' code costs: python -m benchmarks.state"""

import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import dtrain as dt

WIDTH = 16


class Rows:
    def __init__(self, count: int) -> None:
        self.rows = [{"id": row, "value": row / count, "label": row % 2} for row in range(count)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return torch.full([WIDTH], self.rows[row]["value"]), int(self.rows[row]["label"])


class Clock(dt.Hook):
    """The seconds of each epoch's steps, and those from there to the next epoch, in which it validates and saves."""

    transient = "steps", "stalls", "since"

    def __init__(self) -> None:
        self.steps, self.stalls, self.since = list[float](), list[float](), 0.0

    def pre_epoch(self, trainer: dt.Trainer) -> None:
        self._note(trainer, self.stalls)

    def post_epoch(self, trainer: dt.Trainer) -> None:
        self._note(trainer, self.steps)

    def _note(self, trainer: dt.Trainer, seconds: list[float]) -> None:
        if trainer.phase == "train":
            seconds.append(time.perf_counter() - self.since)
            self.since = time.perf_counter()


def points(count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, WIDTH), torch.arange(count) % 2


def run(data: Any, make: Callable[[], Any], change: Callable[[Any, Any], Any], epochs: int) -> tuple[Clock, float, int]:
    """With the CPU seconds and the bytes on disk. `change` is called with the state and the loss at each step."""
    clock = Clock()

    class App(dt.Estimator):
        def build_data(self) -> dt.data.Data:
            return dt.data.Data(data, points(64))

        def build_model(self) -> nn.Module:
            self.state = make()
            return nn.Sequential(nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, 2))

        def build_hooks(self) -> list[dt.Hook]:
            return [clock]

        def step(self, batch: Any) -> Tensor:
            loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            if self.model.training:
                change(self.state, loss)
            return loss

    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        dt.train(App, model_dir=folder, max_ep=epochs, debug={"level": "ERROR"})
        size = sum(file.stat().st_size for file in Path(folder, "checkpoints").rglob("*.pt"))
        return clock, time.process_time() - began, size


def idle(state: Any, loss: Tensor) -> None:
    pass


def growth() -> None:
    for epochs in (25, 50, 100):
        plain = run(points(6400), list, idle, epochs)[1]
        seconds = run(points(6400), list, lambda losses, loss: losses.append(loss.item()), epochs)[1]
        print(f"A list that gains each loss, {epochs} epochs of 100 steps: {seconds:.1f} s, against {plain:.1f} s")

    def transition() -> tuple[Any, ...]:
        return np.random.rand(32), 1, 0.5, torch.rand(32), False

    for length in (10_000, 20_000, 40_000):

        def fill(replay: deque[Any], loss: Tensor, length: int = length) -> None:
            replay.extend(transition() for _ in range(64 if replay else length))

        _, seconds, size = run(points(512), lambda length=length: deque(maxlen=length), fill, 4)  # type: ignore[misc]
        ratio = size / (length * 32 * 12)
        print(
            f"A deque of {length:,} tuples, 32 steps and 4 saves: {seconds:.1f} s, {ratio:.1f} times its size on disk"
        )


def share(name: str, data: Any, make: Callable[[], Any] = list, change: Callable[[Any, Any], Any] = idle) -> None:
    clock = run(data, make, change, 5)[0]
    epoch, stall = statistics.median(clock.steps[1:]), statistics.median(clock.stalls[2:])
    print(
        f"{name}: {stall * 1e3:.0f} ms between epochs of {epoch:.1f} s, {stall / epoch:.1%};"
        f" {clock.stalls[1] * 1e3:.0f} ms after the first"
    )


def shares() -> None:
    def write_ring(ring: dict[str, Any], loss: Tensor) -> None:
        ring["rows"][ring["next"] % len(ring["rows"])] = loss.item()
        ring["next"] += 1

    share("No state", points(128_000))
    ring = {"rows": np.random.default_rng(0).random((1 << 20, 256), np.float32), "next": 0}
    share("A replay buffer of 1 GB", points(128_000), lambda: ring, write_ring)
    for count in (250_000, 500_000, 1_000_000):
        share(f"A Dataset of {count:,} dicts", Rows(count))


if __name__ == "__main__":
    run(points(64), list, idle, 1)  # imports
    growth()
    shares()
