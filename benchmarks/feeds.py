"""How the contenders other than dtrain get their batches: as the docs show it, or as an expert would."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.works import DEVICE, VALID_BATCH, Pair, Work
from dtrain.data import Crop, Draws, Flip


class Pictures(Dataset[Any]):
    """What torchvision's MNIST and CIFAR10 do with each sample: a PIL image, then the transforms."""

    def __init__(self, work: Work, training: bool) -> None:
        from PIL import Image
        from torchvision import transforms as T

        images, labels = work.train if training else work.valid
        self.images, self.labels = images.permute(0, 2, 3, 1).squeeze(3).contiguous().numpy(), labels.tolist()
        shifts = (
            [T.RandomCrop(32, 4, padding_mode="reflect"), T.RandomHorizontalFlip()] if work.augment and training else []
        )
        self.transform = T.Compose([Image.fromarray, *shifts, T.ToTensor(), T.Normalize(work.mean, work.std)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.images[index]), self.labels[index]


class Tensors:
    """The set on the device, scaled once, in channels-last, shuffled and augmented by whole-tensor operations.

    With several ranks, each takes its part of every batch.
    """

    def __init__(self, work: Work, training: bool, rank: int = 0, ranks: int = 1) -> None:
        x, self.y = (tensor.to(DEVICE) for tensor in (work.train if training else work.valid))
        self.training, self.augment, self.rank, self.ranks = training, work.augment and training, rank, ranks
        self.x = work.scaled(x)
        self.batch = work.batch if training else VALID_BATCH * ranks
        self.convolutional = work.name in ("lenet", "cifar10", "resnet18")
        self.order = torch.Generator().manual_seed(0)

    def __len__(self) -> int:
        return math.ceil(len(self.y) / self.batch)

    def __iter__(self) -> Iterator[Pair]:
        rows = torch.randperm(len(self.y), generator=self.order) if self.training else torch.arange(len(self.y))
        for batch in rows.to(DEVICE).split(self.batch):
            own = batch if self.ranks == 1 else batch[self.rank :: self.ranks]
            pair = self.x.index_select(0, own), self.y.index_select(0, own)
            if self.augment:  # dtrain's own are the fastest that we know
                draws = Draws(torch.randint(2**62, own.shape, device=DEVICE))
                pair = Crop(4)(Flip()(pair, draws), draws)
            yield pair[0].to(memory_format=torch.channels_last) if self.convolutional else pair[0], pair[1]


def feeds(work: Work, tuned: bool, rank: int = 0, ranks: int = 1) -> tuple[Any, Any]:
    """The training and the validation batches."""
    if tuned:
        return Tensors(work, True, rank, ranks), Tensors(work, False, rank, ranks)
    sets = (
        [Pictures(work, True), Pictures(work, False)]
        if work.mean
        else [TensorDataset(*work.train), TensorDataset(*work.valid)]
    )
    options: dict[str, Any] = (
        {"num_workers": 4, "pin_memory": True, "persistent_workers": True} if DEVICE.type == "cuda" else {}
    )
    return DataLoader(sets[0], work.batch // ranks, shuffle=True, **options), DataLoader(
        sets[1], VALID_BATCH, **options
    )
