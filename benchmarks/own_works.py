"""Data as users bring it: each work is a model and the DataLoader that a plain loop would read.

`size` multiplies the number of samples. The last five works come in two sizes, and are unlike the rest.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as tud

import dtrain as dt
from benchmarks import works

BATCH = 64


def classified(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


@dataclass
class OwnWork:
    model: Callable[[], nn.Module]
    loader: Any  # a DataLoader, or whatever else the plain loop iterates over
    loss: Callable[[Any, Any], Tensor] = classified
    settings: dict[str, Any] = field(default_factory=dict)  # dtrain's, beyond the optimizer's
    data: Mapping[str, Callable[[], dt.data.Data]] = field(default_factory=dict)  # by contender, if not Data(loader)
    step: Callable[[Any, Any], Any] | None = None  # what dtrain's step returns, if that is more than the `loss`
    criterion: nn.Module | None = None


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def digits(folders: dict[str, str], count: float) -> works.Pair:
    """So many of MNIST's, as bytes. Beyond 60,000 they repeat."""
    (images, labels), _ = works.mnist(folders["mnist"])
    rows = torch.arange(int(count)) % len(labels)
    return images[rows], labels[rows]


def scaled_digits(folders: dict[str, str], count: float) -> works.Pair:
    images, labels = digits(folders, count)
    return (images / 255 - 0.1307) / 0.3081, labels


class Made(tud.Dataset[Any]):
    def __init__(self, count: float, make: Callable[[int], Any]) -> None:
        self.count, self.make = int(count), make

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> Any:
        return self.make(row)


class Pairs(tud.Dataset[Any]):
    def __init__(self, pair: works.Pair, transform: Callable[[Tensor], Tensor] | None = None) -> None:
        (self.x, self.y), self.transform = pair, transform

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> Any:
        return self.transform(self.x[row]) if self.transform else self.x[row], self.y[row]


class Streamed(tud.IterableDataset[Any]):
    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs

    def __iter__(self) -> Iterator[Any]:
        worker = tud.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.pairs[row] for row in range(first, len(self.pairs), step))


def jitter(image: Tensor) -> Tensor:
    return image + 0.1 * torch.randn_like(image)


def shake(image: Tensor) -> Tensor:
    """It is quick, and draws from all three global generators, which is the worst case for dtrain."""
    return image.roll(random.randint(-2, 2), 2) * np.random.uniform(0.9, 1.1) + 0.1 * torch.randn(1)


def loaders(folders: dict[str, str], size: float, kind: str, workers: int, transform: Any) -> OwnWork:
    pairs = Pairs(scaled_digits(folders, 20_000 * size), transform)
    weighted = tud.WeightedRandomSampler((1 + (pairs.y == 0)).tolist(), len(pairs))
    order: Any = {"dataset": {"shuffle": True}, "sampler": {"sampler": weighted}, "stream": {}}[kind]
    source = Streamed(pairs) if kind == "stream" else pairs
    return OwnWork(mlp, tud.DataLoader(source, BATCH, num_workers=workers, persistent_workers=workers > 0, **order))


def hub(folders: dict[str, str], size: float) -> OwnWork:
    import datasets

    images, labels = scaled_digits(folders, 20_000 * size)
    table = datasets.Dataset.from_dict({"x": images.flatten(1).numpy(), "y": labels.numpy()}).with_format("torch")
    loader = tud.DataLoader(table, BATCH, shuffle=True)
    return OwnWork(mlp, loader, lambda model, batch: classified(model, (batch["x"], batch["y"])))


def vision(folders: dict[str, str], size: float, divided: bool) -> OwnWork:
    from torchvision import datasets, transforms

    class Digits(datasets.MNIST):
        """torchvision's own class, given the arrays, as it cannot read packed files."""

        def __init__(self, images: Tensor, labels: Tensor) -> None:
            self.data, self.targets, self.target_transform = images[:, 0], labels, None
            self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.1307], [0.3081])])

    whole = Digits(*digits(folders, 20_000 * size))
    return OwnWork(mlp, tud.DataLoader(tud.random_split(whole, [0.9, 0.1])[0] if divided else whole, BATCH, True))


def costly(folders: dict[str, str], size: float) -> OwnWork:
    """Each digit is a PNG to decode."""
    from torchvision import io

    images, labels = digits(folders, 20_000 * size)
    files = [io.encode_png(image, 1) for image in images]
    dataset = Made(len(labels), lambda row: (io.decode_png(files[row]) / 255, int(labels[row])))
    held = {"dtrain-tensors": lambda: dt.data.Data((images / 255, labels), batch_size=BATCH)}
    return OwnWork(mlp, tud.DataLoader(dataset, BATCH, shuffle=True), settings={"cache": True}, data=held)


def write_photographs(folder: Path, count: int, width: int, height: int) -> None:
    """Smoothed noise, which makes files of a photograph's size. Eight are repeated."""
    generator = np.random.default_rng(0)
    for number in range(count):
        (place := folder / f"class{number % 8}").mkdir(parents=True, exist_ok=True)
        if number < 8:
            noise = Image.fromarray(generator.integers(256, size=(height // 3, width // 3, 3), dtype=np.uint8))
            noise.resize((width, height)).save(place / f"{number}.jpg", quality=90)
        else:
            (place / f"{number}.jpg").write_bytes((place / f"{number % 8}.jpg").read_bytes())


class Glance(nn.Linear):
    """Next to no model, so that the time is that of the images."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images[:, :, 112, 112])


def photographs(folders: dict[str, str], size: float, count: int, width: int, height: int) -> OwnWork:
    from torchvision import datasets, transforms

    from dtrain.data.sets.imagenet import MEAN, STD

    write_photographs(folder := Path("photographs"), int(count * size), width, height)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    theirs = datasets.ImageFolder(folder, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))
    own = {"dtrain": lambda: dt.data.ImageNet(folder, hold_out=0, batch_size=32)}
    return OwnWork(partial(Glance, 3, 8), tud.DataLoader(theirs, 32, True), settings={"cache": True}, data=own)


def graphs(folders: dict[str, str], size: float) -> OwnWork:
    import torch_geometric as pyg

    def model() -> nn.Module:
        convolutions = [layer for n in (16, 64) for layer in ((pyg.nn.GCNConv(n, 64), "x, edges -> x"), nn.ReLU())]
        pooled = pyg.nn.global_mean_pool, "x, batch -> x"
        return pyg.nn.Sequential("x, edges, batch", [*convolutions, pooled, nn.Linear(64, 2)])

    sizes = torch.randint(10, 40, (int(2000 * size),)).tolist()
    made = [pyg.data.Data(torch.randn(n, 16), torch.randint(n, (2, 3 * n)), y=torch.tensor(n % 2)) for n in sizes]
    loader = pyg.loader.DataLoader(made, BATCH, shuffle=True)
    return OwnWork(
        model, loader, lambda net, batch: F.cross_entropy(net(batch.x, batch.edge_index, batch.batch), batch.y)
    )


def sequences(folders: dict[str, str], size: float) -> OwnWork:
    def padded(samples: list[Any]) -> Any:
        words, labels = zip(*samples, strict=True)
        return pad_sequence(list(words), batch_first=True), torch.tensor(labels)

    def loss(net: Any, batch: Any) -> Tensor:
        return F.cross_entropy(net[2](net[1](net[0](batch[0]))[1][0]), batch[1])

    made: Any = [(torch.randint(1, 2000, (n,)), n % 2) for n in torch.randint(5, 30, (int(2000 * size),)).tolist()]
    return OwnWork(
        lambda: nn.ModuleList([nn.Embedding(2000, 32), nn.GRU(32, 64, batch_first=True), nn.Linear(64, 2)]),
        tud.DataLoader(made, BATCH, shuffle=True, collate_fn=padded),
        loss,
    )


def records(folders: dict[str, str], size: float) -> OwnWork:
    """Rows of numpy arrays in a dict, with codes and amounts."""

    def loss(net: Any, batch: Any) -> Tensor:
        inputs = torch.cat([net[0](batch["codes"]).flatten(1), batch["amounts"]], 1)
        return F.mse_loss(net[1](inputs)[:, 0], batch["price"])

    generator, count = np.random.default_rng(0), int(20_000 * size)
    codes, amounts = generator.integers(500, size=(count, 6)), generator.random((count, 20), np.float32)
    dataset = Made(count, lambda row: {"codes": codes[row], "amounts": amounts[row], "price": amounts[row, 0] ** 2})
    return OwnWork(
        lambda: nn.ModuleList([nn.Embedding(500, 8), nn.Sequential(nn.Linear(68, 64), nn.ReLU(), nn.Linear(64, 1))]),
        tud.DataLoader(dataset, 128, shuffle=True),
        loss,
    )


def masks(folders: dict[str, str], size: float) -> OwnWork:
    """Segmentation, with an image and its mask cropped alike inside `__getitem__`."""

    def crop(row: int) -> Any:
        top, left = random.randrange(16), random.randrange(16)
        image = images[row, :, top : top + 32, left : left + 32]
        return image / 255, (image[0] // 64).long()

    def model() -> nn.Module:
        blocks = [(nn.Conv2d(n, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for n in (3, 16)]
        return nn.Sequential(*blocks[0], *blocks[1], nn.Conv2d(16, 4, 1))

    images = torch.randint(256, (int(400 * size), 3, 48, 48), dtype=torch.uint8)
    return OwnWork(model, tud.DataLoader(Made(len(images), crop), 16, shuffle=True))


def ratings(folders: dict[str, str], size: float) -> OwnWork:
    """Matrix factorisation on Python integers, with a negative drawn by numpy for each."""

    def loss(net: Any, batch: Any) -> Tensor:
        users, liked, others = batch
        return F.softplus((net[0](users) * (net[1](others) - net[1](liked))).sum(1)).mean()

    pairs = torch.randint(2000, (int(30_000 * size), 2)).tolist()
    dataset = Made(len(pairs), lambda row: (*pairs[row], np.random.randint(2000)))
    loader = tud.DataLoader(dataset, 256, shuffle=True)
    return OwnWork(lambda: nn.ModuleList([nn.Embedding(2000, 32), nn.Embedding(2000, 32)]), loader, loss)


class Zipped:
    """The batches of a plain loop over two loaders, of which the first is the shorter and starts again."""

    def __init__(self, short: tud.DataLoader[Any], long: tud.DataLoader[Any]) -> None:
        self.short, self.long = short, long

    def __iter__(self) -> Iterator[Any]:
        return zip(chain.from_iterable(repeat(self.short)), self.long, strict=False)


def zipped(folders: dict[str, str], size: float, workers: int) -> OwnWork:
    def loss(model: nn.Module, batch: Any) -> Tensor:
        return classified(model, batch[0]) + classified(model, batch[1])

    options: Any = {"shuffle": True, "drop_last": True, "num_workers": workers, "persistent_workers": workers > 0}
    short = tud.DataLoader(Pairs(scaled_digits(folders, 2000 * size)), BATCH // 2, **options)
    long = tud.DataLoader(Pairs(scaled_digits(folders, 20_000 * size), jitter), BATCH, **options)
    return OwnWork(mlp, Zipped(short, long), loss, data={"dtrain": lambda: dt.data.Data([short, long])})


def mixed(folders: dict[str, str], size: float, workers: int) -> OwnWork:
    sources = [Pairs(scaled_digits(folders, 4000 * size)), Pairs(scaled_digits(folders, 16_000 * size), jitter)]
    weights = [1, 2]

    def draw(row: int) -> Any:
        (source,) = random.choices(sources, weights)
        return source[random.randrange(len(source))]

    def loss(model: nn.Module, batch: Any) -> Any:
        """With the output and target, so that the time includes that of each source's loss."""
        output = model(batch[0])
        return dt.Step(F.cross_entropy(output, batch[1]), output=output, target=batch[1])

    def data() -> dt.data.Data:
        loaders = [tud.DataLoader(source, BATCH, shuffle=True, **options) for source in sources]
        return dt.data.Data(dt.data.Mix(loaders, weights))

    options: Any = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = tud.DataLoader(Made(sum(map(len, sources)), draw), BATCH, **options)
    return OwnWork(mlp, loader, data={"dtrain": data}, step=loss, criterion=nn.CrossEntropyLoss())


Builder = Callable[[dict[str, str], float], OwnWork]
_PAIR = ["dtrain", "plain"]


def _larger(build: Builder) -> Builder:
    return lambda folders, size: build(folders, 10 * size)


# Each benchmark's works, with their contenders.
BENCHMARKS: dict[str, dict[str, tuple[Builder, list[str]]]] = {
    "loaders": {
        f"{kind}-{workers}{suffix}": (partial(loaders, kind=kind, workers=workers, transform=transform), _PAIR)
        for kind in ("dataset", "sampler", "stream")
        for workers in (0, 2)
        for suffix, transform in (("", None), ("-random", jitter))
    }
    | {"three-generators": (partial(loaders, kind="dataset", workers=0, transform=shake), _PAIR)},
    "mixtures": {
        f"{name}-{workers}": (partial(build, workers=workers), _PAIR)
        for name, build in (("zip", zipped), ("mix", mixed))
        for workers in (0, 2)
    },
    "datasets": {"datasets": (hub, [*_PAIR, "lightning"])},
    "torchvision": {
        "torchvision": (partial(vision, divided=False), _PAIR),
        "random-split": (partial(vision, divided=True), _PAIR),
    },
    "cache": {"png-cached": (costly, [*_PAIR, "dtrain-tensors"])},
    "photographs": {
        "500-by-375": (partial(photographs, count=768, width=500, height=375), [*_PAIR, "dtrain-imagefolder"]),
        "12-megapixel": (partial(photographs, count=64, width=4000, height=3000), [*_PAIR, "dtrain-imagefolder"]),
    },
    "untuned": {
        build.__name__ + suffix: (sized, _PAIR)
        for build in (graphs, sequences, records, masks, ratings)
        for suffix, sized in (("", build), ("-large", _larger(build)))
    },
}
WORKS = {name: entry for group in BENCHMARKS.values() for name, entry in group.items()}
