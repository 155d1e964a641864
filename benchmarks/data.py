"""How fast batches come: python benchmarks/data.py [cifar | folder | resume] [--data_dir DIR]

cifar   cropped, flipped and normalised CIFAR-10 batches, against torchvision's transforms in a DataLoader
folder  training batches from JPEGs of ImageNet's usual size, against torchvision's ImageFolder in a DataLoader
resume  from calling train to the first step, at the beginning and at the end of an epoch of a million samples
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

import dtrain as dt
from dtrain.data.sets.imagenet import MEAN, STD

CORES = os.cpu_count() or 1
PHOTOS = 1024
SAMPLES = 1_000_000
BATCH = 1000


def compare(trials: Mapping[str, Callable[[], float]], rounds: int, unit: str) -> dict[str, float]:
    """The medians of trials that take turns, after one round to warm up."""
    figures = [[trial() for trial in trials.values()] for _ in range(rounds + 1)][1:]
    medians = {}
    for name, column in zip(trials, zip(*figures, strict=True), strict=True):
        medians[name] = statistics.median(column)
        print(f"  {name:28}{medians[name]:9,.0f} {unit}  ({min(column):,.0f} to {max(column):,.0f}, {rounds} rounds)")
    return medians


def rate(batches: Iterable[Any]) -> float:
    """Images a second, over an epoch."""
    start = time.perf_counter()
    return sum(len(images) for images, _ in batches) / (time.perf_counter() - start)


def loader(dataset: Dataset[Any], size: int, workers: int) -> DataLoader[Any]:
    return DataLoader(dataset, size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


class TorchvisionCifar(datasets.CIFAR10):
    """torchvision's own class, given the arrays, as it cannot read the binary files."""

    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.data, self.targets = images.permute(0, 2, 3, 1).contiguous().numpy(), labels.tolist()
        steps = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.transform, self.target_transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]), None


def cifar(options: argparse.Namespace, scratch: Path) -> None:
    data = dt.data.Cifar10(options.data_dir, augment=[dt.data.Crop(4), dt.data.Flip()], batch_size=128)
    theirs = TorchvisionCifar(*data.train.tensors)
    trials = {f"torchvision, {n} workers": partial(rate, loader(theirs, 128, n)) for n in (0, CORES)}
    medians = compare({"dtrain": partial(rate, data.train)} | trials, options.rounds, "images/s")
    print(f"  dtrain has {medians.pop('dtrain') / max(medians.values()):.1f} times torchvision's best rate")


def folder(options: argparse.Namespace, scratch: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(PHOTOS):  # smoothed noise, which makes files of a photograph's size
        (place := scratch / f"class{number % 8}").mkdir(exist_ok=True)
        noise = Image.fromarray(random.integers(256, size=(125, 166, 3), dtype=np.uint8))
        noise.resize((500, 375)).save(place / f"{number}.jpg", quality=90)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    theirs = datasets.ImageFolder(scratch, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))
    data = dt.data.ImageNet(scratch, hold_out=0, batch_size=64, num_workers=CORES)
    trials = {"dtrain": partial(rate, data.train), "torchvision": partial(rate, loader(theirs, 64, CORES))}
    medians = compare(trials, options.rounds, "images/s")
    data.close()
    print(f"  dtrain has {medians['dtrain'] / medians['torchvision']:.2f} times the rate, each with {CORES} workers")


class Numbers(Dataset[Any]):
    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return torch.ones(1), 0


class Million(dt.ClassEstimator):
    class Settings(dt.Settings):
        held: bool = True
        batch_size: int = BATCH

    def build_data(self) -> dt.data.Data:
        return dt.data.Data((torch.ones(SAMPLES, 1), torch.zeros(SAMPLES).long()) if self.ctx.held else Numbers())

    def build_model(self) -> nn.Module:
        return nn.Linear(1, 2)


def resume(options: argparse.Namespace, scratch: Path) -> None:
    def train(run: Path, stop: int, held: bool) -> float:
        """Milliseconds until the first step is done."""
        times: list[float] = []

        class Stop(dt.Hook):
            def post_step(self, trainer: dt.Trainer) -> None:
                times.append(time.perf_counter())
                if trainer.step == stop:
                    trainer.command("stop")

        class Stopped(Million):
            def build_hooks(self) -> list[dt.Hook]:
                return [Stop()]

        start = time.perf_counter()
        dt.train(Stopped, model_dir=run, held=held, device="cpu", debug={"level": "ERROR"})
        return (times[0] - start) * 1000

    def resumed(place: str, held: bool) -> float:
        shutil.rmtree(scratch / "copy", ignore_errors=True)
        return train(shutil.copytree(scratch / place, scratch / "copy", symlinks=True), steps[place] + 1, held)

    steps = {"beginning": 1, "end": SAMPLES // BATCH - 5}
    for place, step in steps.items():
        train(scratch / place, step, held=True)
    for kind, held in (("tensors", True), ("Dataset", False)):
        trials = {f"{kind}, at the {place}": partial(resumed, place, held) for place in steps}
        beginning, end = compare(trials, options.rounds, "ms").values()
        print(f"  the end takes {end - beginning:+,.0f} ms")


def main() -> None:
    benchmarks = {function.__name__: function for function in (cifar, folder, resume)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("which", nargs="?", choices=benchmarks)
    parser.add_argument("--data_dir", type=Path, help="where CIFAR-10 is, or is downloaded to")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {CORES} cores, {torch.get_num_threads()} threads")
    for name in [options.which] if options.which else benchmarks:
        print(name)
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](options, Path(scratch))


if __name__ == "__main__":
    main()
