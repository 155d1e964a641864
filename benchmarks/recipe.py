"""configs/mnist_fast.ini beside one LeNet epoch of the plain torchvision loop."""

import statistics
import tempfile
from time import perf_counter
from typing import Any

import dtrain as dt
from benchmarks import turns, works


def main(folders: dict[str, str], rounds: int) -> None:
    """The recipe's time runs from its first step to its end, with validation and saving."""

    class Clock(dt.Hook):
        def begin(self, trainer: Any) -> None:
            self.began = perf_counter()

        def end(self, trainer: Any) -> None:
            seconds.append(perf_counter() - self.began)

    estimator = type("Timed", (works.app("mnist")["MnistEstimator"],), {"build_hooks": lambda _: [Clock()]})
    seconds: list[float] = []
    scores = []
    with turns.started("plain", "lenet", folders) as plain, tempfile.TemporaryDirectory() as scratch:
        for seed in range(rounds):
            plain.take_turn()
            with dt.ctx(data_dir=folders["mnist"], work_dir=scratch, random_seed=seed, debug={"level": "ERROR"}):
                scores.append(dt.train(estimator, works.ROOT / "configs/mnist_fast.ini").valid["top1"])
    print(f"recipe: {turns.spread(seconds)} s; top1 {statistics.mean(scores):.4f}, by seed {scores}")
    ratios = [epoch / recipe for epoch, recipe in zip(plain.seconds, seconds, strict=True)]
    print(f"plain LeNet epoch: {turns.spread(plain.seconds)} s, {turns.spread(ratios)} times as long")
