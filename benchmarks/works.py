"""What is trained. Every contender gets the same model, data, batch size and optimizer from here."""

import gzip
import os
import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import generated_works

ROOT = Path(__file__).parents[1]
RATE, MOMENTUM, VALID_BATCH = 0.01, 0.9, 500
ADAMW_RATE = 0.001
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LONGER = 4 if DEVICE.type == "cuda" else 1  # times the samples of the works whose epochs are cut short

Pair = tuple[Tensor, Tensor]


@dataclass
class Work:
    name: str
    model: Callable[[], nn.Module]
    train: Pair  # images are bytes, as they are stored
    valid: Pair
    batch: int
    mean: list[float] = field(default_factory=list)  # of images, from 0 to 1
    std: list[float] = field(default_factory=list)
    augment: bool = False  # shifts of up to 4 pixels, and flips
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    adamw: bool = False  # at ADAMW_RATE, in place of SGD
    app: tuple[Any, dict[str, Any]] | None = None  # dtrain's estimator and its settings; without one, dt.fit

    def scaled(self, images: Tensor) -> Tensor:
        if not self.mean:
            return images
        mean, std = (torch.tensor(v, device=images.device)[:, None, None] for v in (self.mean, self.std))
        return (images / 255 - mean) / std


def environment() -> dict[str, str]:
    """For a process that is to import the benchmarks, whatever its folder."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}


def app(name: str) -> dict[str, Any]:
    return runpy.run_path(str(ROOT / "apps" / f"{name}.py"))


def mnist(folder: str) -> tuple[Pair, Pair]:
    def read(name: str, skip: int) -> Tensor:
        path = next(Path(folder).glob(f"{name}*"))
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=skip).copy())

    train, test = (
        (read(f"{part}-images", 16).view(-1, 1, 28, 28), read(f"{part}-labels", 8).long()) for part in ("train", "t10k")
    )
    return train, test


def cifar10(folder: str, pattern: str) -> Pair:
    rows = np.concatenate([np.fromfile(path, np.uint8) for path in sorted(Path(folder).rglob(pattern))]).reshape(
        -1, 3073
    )
    return torch.from_numpy(rows[:, 1:].reshape(-1, 3, 32, 32)), torch.from_numpy(rows[:, 0]).long()


class Encoder(nn.Module):
    """A transformer that reads a digit as a sequence of its rows."""

    def __init__(self) -> None:
        super().__init__()
        self.rows, self.places, self.head = nn.Linear(28, 96), nn.Parameter(torch.randn(28, 96) / 10), nn.Linear(96, 10)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(96, 3, 384, batch_first=True) for _ in range(2)))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.rows(x[:, 0]) + self.places).mean(1))


def load(name: str, folders: dict[str, str]) -> Work:
    if name == "narrow" or name.removesuffix("-large") in generated_works.UNTUNED:
        return _generated(name)
    if name in ("lenet", "mlp", "transformer"):
        train, test = mnist(folders["mnist"])
        if name == "transformer":
            return Work(name, Encoder, _first(3200 * LONGER, train), _first(500, test), 64, [0.1307], [0.3081])
        module = app("mnist")
        settings = {"model_name": name, "dataset": "mnist", "data_dir": folders["mnist"]}
        model = module["LeNet" if name == "lenet" else "MLP"]
        return Work(name, model, train, test, 64, [0.1307], [0.3081], app=(module["MnistEstimator"], settings))
    train, test = cifar10(folders["cifar10"], "data_batch_*.bin"), cifar10(folders["cifar10"], "test_batch.bin")
    mean, std = [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]
    if name == "resnet18":
        import timm

        def resnet18() -> nn.Module:  # a GPU's host may have no network, and its time does not depend on the weights
            return timm.create_model("resnet18.a1_in1k", pretrained=DEVICE.type == "cpu", num_classes=10)

        return Work(name, resnet18, _first(1280 * LONGER, train), _first(500, test), 64, mean, std)
    module, stages = app("cifar10"), [16, 32, 64]
    if DEVICE.type == "cpu":  # a fifth of the set, to keep the rounds short
        train, test = cifar10(folders["cifar10"], "data_batch_1.bin"), _first(2000, test)
    estimator = _on(module["Cifar10Estimator"], train, test), {"data_dir": folders["cifar10"], "blocks": 1}
    return Work(name, lambda: module["ResNet"](stages, 1, 10), train, test, 128, mean, std, True, app=estimator)


def _generated(name: str) -> Work:
    kind = name.removesuffix("-large")
    scale = 1 if kind == name else generated_works.LARGE_SCALE
    model = generated_works.narrow if kind == "narrow" else partial(generated_works.UNTUNED[kind], scale)
    train = generated_works.samples(kind, scale)
    return Work(name, model, train, _first(len(train[0]) // 10, train), generated_works.BATCH, adamw=True)


def _first(count: int, pair: Pair) -> Pair:
    return pair[0][:count].clone(), pair[1][:count].clone()


def _on(estimator: Any, train: Pair, valid: Pair) -> Any:
    """The app with its own preparation and augmentation, on these samples."""
    import dtrain as dt

    def build_data(self: Any) -> dt.data.Data:
        whole = estimator.build_data(self)
        return dt.data.Data(train, valid, normalize=whole.normalize, augment=whole.train.pipeline.augment)

    return type(estimator.__name__, (estimator,), {"build_data": build_data})
