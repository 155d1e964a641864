"""Time to accuracy. A recipe's time runs from its first step to its end, with validation and saving."""

import statistics
import tempfile
from time import perf_counter
from typing import Any

import dtrain as dt
from benchmarks import turns, works


def timed(estimator: type[dt.Estimator], config: str, **settings: Any) -> tuple[float, float]:
    """Seconds, and the last top1."""
    marks = []

    class Clock(dt.Hook):
        def begin(self, trainer: Any) -> None:
            marks.append(perf_counter())

        end = begin

    clocked = type("Timed", (estimator,), {"build_hooks": lambda _: [Clock()]})
    with tempfile.TemporaryDirectory() as scratch, dt.ctx(work_dir=scratch, debug={"level": "ERROR"}):
        score = dt.train(clocked, works.ROOT / "configs" / config, **settings).valid["top1"]
    return marks[1] - marks[0], score


def mnist(folders: dict[str, str], rounds: int) -> None:
    """configs/mnist_fast.ini, a seed a round, in turn with one LeNet epoch of the plain torchvision loop."""
    estimator, results = works.app("mnist")["MnistEstimator"], []
    with turns.started("plain", "lenet", folders) as plain:
        plain.wait_until_ready()
        for seed in range(100, 100 + rounds):  # not the seeds that the recipe was chosen with
            plain.take_turn()
            results.append(timed(estimator, "mnist_fast.ini", data_dir=folders["mnist"], random_seed=seed))
    seconds, scores = zip(*results, strict=True)
    print(f"recipe: {turns.spread(seconds)} s; top1 {statistics.mean(scores):.4f}, by seed {scores}")
    ratios = [epoch / recipe for epoch, recipe in zip(plain.seconds, seconds, strict=True)]
    print(f"plain LeNet epoch: {turns.spread(plain.seconds)} s, {turns.spread(ratios)} times as long")


def cifar10(folders: dict[str, str], rounds: int) -> None:
    """The CPU recipe once; or on a GPU the fast one, whose first round includes any compiling."""
    on_gpu = works.DEVICE.type == "cuda"
    config, estimator = f"cifar10_{'fast' if on_gpu else 'cpu'}.ini", works.app("cifar10")["Cifar10Estimator"]
    for seed in range(1, 2 + rounds * on_gpu):
        seconds, score = timed(estimator, config, data_dir=folders["cifar10"], random_seed=seed)
        print(f"{config}, seed {seed}: top1 {score:.4f} in {seconds:.3g} s", flush=True)
