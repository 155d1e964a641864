"""Studies of an MLP on all of MNIST: python -m benchmarks.studies [speed] [pruning] --mnist DIR

speed: twelve trials, from the start of a fresh process to its end. Lightning is tuned as in `contenders`, reads the
data once for all trials, and saves nothing. dtrain has every default, so it also saves each epoch.
pruning: three grids of 27, whole and with `prune`. These figures do not depend on the clock.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.works import VALID_BATCH, Pair, Work, app, environment, mnist

TWELVE: dict[str, list[Any]] = {"lr_initial": [0.003, 0.01, 0.03, 0.1], "hidden": [64, 128, 256]}
BATCH, EPOCHS = 64, 3
ANNEALED = {"lr_curve": [["warmup", "10%"], ["cos", "0.01x", "rest"]]}
GRIDS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "SGD, annealed": (
        {"lr_initial": [0.01, 0.05, 0.2], "weight_decay": [0, 1e-4, 1e-3], "hidden": [64, 128, 256]},
        ANNEALED,
    ),
    "AdamW, annealed": (
        {"lr_initial": [3e-4, 2e-3, 1e-2], "label_smoothing": [0, 0.05, 0.2], "weight_decay": [0, 0.03, 0.3]},
        ANNEALED | {"optim": "AdamW"},
    ),
    "SGD, constant rate": (
        {"lr_initial": [0.01, 0.03, 0.1], "momentum": [0.5, 0.9, 0.97], "hidden": [64, 128, 256]},
        {},
    ),
}


def common(folder: str) -> dict[str, Any]:
    own = {"model_name": "mlp", "data_dir": folder, "debug": {"level": "ERROR"}}
    return own | {"batch_size": BATCH, "valid_size": VALID_BATCH, "max_ep": EPOCHS}


def sweep(folder: str, **settings: Any) -> float:
    import dtrain as dt

    study = dt.sweep(app("mnist")["MnistEstimator"], TWELVE, **common(folder), **settings)
    return max(row["score"] for row in study.table)


def loop(folder: str) -> float:
    import dtrain as dt

    estimator = app("mnist")["MnistEstimator"]
    points = (dict(zip(TWELVE, values, strict=True)) for values in product(*TWELVE.values()))
    return max(dt.train(estimator, **point, **common(folder)).best["top1"] for point in points)


def optuna_lightning(folder: str, trials: int = 12) -> float:
    """An objective that fits a Trainer, given to `study.optimize`. Processes share the study through a journal file."""
    import lightning as L
    import optuna

    from benchmarks.feeds import feeds

    mlp = app("mnist")["MLP"]
    batches = feeds(Work("mlp", mlp, *mnist(folder), BATCH, [33.32 / 255], [78.57 / 255]), tuned=True)

    class Module(L.LightningModule):
        def __init__(self, lr_initial: float, hidden: int) -> None:
            super().__init__()
            self.model, self.rate = mlp(hidden), lr_initial

        def training_step(self, batch: Pair, index: int) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch: Pair, index: int) -> None:
            self.log("top1", (self.model(batch[0]).argmax(1) == batch[1]).float().mean(), batch_size=len(batch[1]))

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), self.rate, 0.9, fused=True)

    def objective(trial: Any) -> float:
        off = ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary")
        quiet: dict[str, Any] = dict.fromkeys(off, False)
        trainer = L.Trainer(max_epochs=EPOCHS, devices=1, num_sanity_val_steps=0, **quiet)
        trainer.fit(Module(**{key: trial.suggest_categorical(key, TWELVE[key]) for key in TWELVE}), *batches)
        return float(trainer.callback_metrics["top1"])

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("optuna.log"))
    options = {"study_name": "mlp", "direction": "maximize", "load_if_exists": True}
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.GridSampler(TWELVE, seed=0), **options)
    study.optimize(objective, n_trials=trials)
    return float(study.best_value)


# Each with its number of processes.
CONTENDERS: dict[str, tuple[Any, int]] = {
    "dt.sweep": (sweep, 1),
    "compiled, with empty caches": (partial(sweep, compile=True), 1),
    "compiled again": (partial(sweep, compile=True), 1),
    "a loop over dt.train": (loop, 1),
    "Optuna, tuned Lightning": (optuna_lightning, 1),
    "the same in two processes": (lambda folder: optuna_lightning(folder, 6), 2),
}


def timed(name: str, folder: str, caches: str) -> tuple[float, float]:
    """The seconds, and the best score."""
    count = CONTENDERS[name][1]
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))} if count > 1 else {}
    command = [sys.executable, "-m", "benchmarks.studies", "--mnist", folder, "--contender", name]
    variables = environment() | threads | {"TMPDIR": caches, "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor"}
    with tempfile.TemporaryDirectory() as scratch:
        began, pipe = time.perf_counter(), subprocess.PIPE
        started = [
            subprocess.Popen(command, cwd=scratch, env=variables, stdout=pipe, stderr=pipe) for _ in range(count)
        ]
        outputs = [process.communicate() for process in started]
        seconds = time.perf_counter() - began
    if any(process.returncode for process in started):
        raise RuntimeError(b"".join(errors for _, errors in outputs).decode())
    return seconds, max(json.loads(output.splitlines()[-1]) for output, _ in outputs)


def speed(folder: str, rounds: int) -> None:
    runs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as caches:
            runs.append({name: timed(name, folder, caches) for name in CONTENDERS})
    seconds = {name: statistics.median(run[name][0] for run in runs) for name in CONTENDERS}
    print(f"| 12 trials of {EPOCHS} epochs | Seconds | Times dt.sweep's | Best top1 |\n|---|---|---|---|")
    for name, own in seconds.items():
        print(f"| {name} | {own:.1f} | {own / seconds['dt.sweep']:.2f} | {runs[0][name][1]:.4f} |", flush=True)


def pruning(folder: str, seed: int) -> None:
    import dtrain as dt

    estimator = app("mnist")["MnistEstimator"]
    print("| Grid of 27 | Best top1 | With prune | Points behind | Share of the steps |\n|---|---|---|---|---|")
    for name, (space, own) in GRIDS.items():
        best, steps = [], []
        with tempfile.TemporaryDirectory() as scratch:
            for prune in (True, False):  # the second takes the pruned trials to their end
                study = dt.sweep(
                    estimator, space, prune=prune, model_dir=scratch, random_seed=seed, **common(folder) | own
                )
                assert study.best
                best.append(study.best["score"])
                steps.append(sum(row["step"] for row in study.table))
        behind, share = 100 * (best[1] - best[0]), steps[0] / steps[1]
        print(f"| {name} | {best[1]:.4f} | {best[0]:.4f} | {behind:.2f} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="speed or pruning (default: both)")
    parser.add_argument("--mnist", type=Path, default=Path.home() / ".cache/dtrain/mnist", help="its folder")
    parser.add_argument("--rounds", type=int, default=1, help="of speed")
    parser.add_argument("--seed", type=int, default=0, help="of pruning")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    args = parser.parse_args()
    data = str(args.mnist.resolve())
    if unknown := set(args.parts) - {"speed", "pruning"}:
        parser.error(f"no such part: {', '.join(unknown)}")
    if args.contender:
        print(CONTENDERS[args.contender][0](data))
    else:
        for part in args.parts or ("speed", "pruning"):
            speed(data, args.rounds) if part == "speed" else pruning(data, args.seed)
