"""`evolve` against a random search and `prune`, by steps: python -m benchmarks.evolution [TASK ...]

Each task has a plausible decade for the rate and one for the weight decay. A study is given ranges a hundred times as
wide, which each seed lays around those decades in another way. The score is the last validation loss of the winner.
The figures do not depend on the clock. It runs on one thread, and needs scikit-learn and Optuna.
"""

import argparse
import random
import statistics
import tempfile
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from sklearn.datasets import load_diabetes  # type: ignore[import-untyped]
from torch import nn

import dtrain as dt
from dtrain.summaries.lineage import Lineage
from dtrain.summaries.study_index import read_index

TRIALS = 10  # Optuna draws so many points at random before it begins to model the scores
PRUNED_TRIALS = 32  # which take as many steps
WIDENING = 100
CONTEXT = 8  # characters
CURVES = {"constant": [], "cosine": [["cos", 0, "rest"]]}


class Digits(dt.ClassEstimator):
    """An MLP on the bundled sample of MNIST."""

    def build_data(self) -> dt.data.Data:
        return dt.data.Mnist()

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 10))


class Diabetes(dt.Estimator):
    """A regression on scikit-learn's 442 patients, which soon overfits."""

    def build_data(self) -> dt.data.Data:
        x, y = (torch.tensor(array).float() for array in load_diabetes(return_X_y=True))
        x = (x - x.mean(0)) / x.std(0)
        y = ((y - y.mean()) / y.std())[:, None]
        return dt.data.Data((x[:320], y[:320]), (x[320:], y[320:]))

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))

    def build_criterion(self) -> nn.Module:
        return nn.MSELoss()


class Characters(dt.ClassEstimator):
    """The next character of Python's own manual."""

    def build_data(self) -> dt.data.Data:
        text = " ".join(" ".join(topics[name] for name in sorted(topics)).split()).encode("ascii", "ignore")
        windows = torch.tensor(list(text[:200_000])).unfold(0, CONTEXT + 1, CONTEXT + 1)
        windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
        train, valid = ((part[:, :-1], part[:, -1]) for part in (windows[2000:], windows[:2000]))
        return dt.data.Data(train, valid)

    def build_model(self) -> nn.Module:
        layers = nn.Embedding(128, 12), nn.Flatten(), nn.Linear(12 * CONTEXT, 64), nn.ReLU(), nn.Linear(64, 128)
        return nn.Sequential(*layers)


class Task(NamedTuple):
    estimator: type[dt.Estimator]
    settings: dict[str, Any]
    decades: dict[str, float]  # the low end of each swept setting's plausible decade


TASKS = {
    "digits": Task(Digits, {"max_steps": 320}, {"lr_initial": 0.02, "weight_decay": 1e-4}),
    "diabetes": Task(
        Diabetes, {"max_steps": 160, "batch_size": 32, "optim": "AdamW"}, {"lr_initial": 1e-3, "weight_decay": 0.1}
    ),
    "characters": Task(Characters, {"max_steps": 320, "optim": "AdamW"}, {"lr_initial": 3e-3, "weight_decay": 0.01}),
}
METHODS: dict[str, dict[str, Any]] = {
    "random": {"trials": TRIALS},
    "prune": {"trials": PRUNED_TRIALS, "prune": True},
    "evolve": {"trials": TRIALS, "evolve": True},
    "evolve, half": {"trials": TRIALS // 2, "evolve": True},
}


class Outcome(NamedTuple):
    loss: float
    steps: int


def wide_space(task: Task, seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    lows = {key: low / WIDENING ** rng.random() for key, low in task.decades.items()}
    return {key: {"log": [low, low * 10 * WIDENING]} for key, low in lows.items()}


def steps_taken(study: dt.Study) -> int:
    """The steps of all trials, less those that forks have inherited."""
    index = read_index(study.folder)
    assert index
    members = Lineage.read(study.folder / index.lineage).members if index.lineage else []
    inherited = sum(run.step for member in members for run in member.runs)
    return int(sum(row["step"] for row in study.table) - inherited)


def compare(task: Task, seed: int, curve: str) -> dict[str, Outcome]:
    """Run every method. "random, half" is the first half of the random search's trials."""
    settings: dict[str, Any] = task.settings | {"random_seed": seed, "lr_curve": CURVES[curve], "best_metric": "loss"}
    settings |= {"validate_ep": 0, "save_interval": 0, "valid_size": 2000, "threads": 1, "debug": {"level": "ERROR"}}
    outcomes = {}
    for name, options in METHODS.items():
        with tempfile.TemporaryDirectory() as folder:
            counts = [TRIALS // 2, TRIALS] if name == "random" else [options["trials"]]
            for count in counts:  # the second extends the first
                arguments: dict[str, Any] = settings | options | {"trials": count, "jobs": 1, "model_dir": folder}
                study = dt.sweep(task.estimator, wide_space(task, seed), **arguments)
                assert study.best
                label = name if count == options["trials"] else f"{name}, half"
                outcomes[label] = Outcome(study.best["score"], steps_taken(study))
    return outcomes


def report(names: list[str], seeds: int, curve: str) -> None:
    print(f"| Task, {curve} rate | Method | Steps | Loss for each seed | Mean | As good as random |\n|{'---|' * 6}")
    for name in names:
        by_seed = [compare(TASKS[name], seed, curve) for seed in range(seeds)]
        for method in by_seed[0]:
            losses = [outcomes[method].loss for outcomes in by_seed]
            steps = statistics.fmean(outcomes[method].steps for outcomes in by_seed)
            wins = sum(outcomes[method].loss <= outcomes["random"].loss for outcomes in by_seed)
            cells = name, method, f"{steps:,.0f}", " ".join(f"{loss:.4f}" for loss in losses)
            print(f"| {' | '.join(cells)} | {statistics.fmean(losses):.4f} | {wins} of {seeds} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of: {', '.join(TASKS)} (default: all)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--curve", choices=list(CURVES), default="cosine", help="of the rate, under every method")
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"no such task: {', '.join(unknown)}")
    torch.set_num_threads(1)
    report(args.tasks or list(TASKS), args.seeds, args.curve)
