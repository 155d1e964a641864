"""How the contenders other than dtrain get their batches: as the docs show it, or as an expert would."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.works import DEVICE, VALID_BATCH, Pair, Work


class Pictures(Dataset[Any]):
    """What torchvision's MNIST and CIFAR10 do with each sample: a PIL image, then the transforms."""

    def __init__(self, work: Work, training: bool) -> None:
        from PIL import Image
        from torchvision import transforms as T

        images, labels = work.train if training else work.valid
        self.images, self.labels = images.permute(0, 2, 3, 1).squeeze(3).contiguous().numpy(), labels.tolist()
        shifts = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()] if work.augment and training else []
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
        self.x = work.scaled(F.pad(x, (4, 4, 4, 4)) if self.augment else x)
        self.batch = work.batch if training else VALID_BATCH * ranks
        self.convolutional = work.name in ("lenet", "cifar10", "resnet18")
        self.order = torch.Generator().manual_seed(0)

    def __len__(self) -> int:
        return math.ceil(len(self.y) / self.batch)

    def __iter__(self) -> Iterator[Pair]:
        rows = torch.randperm(len(self.y), generator=self.order) if self.training else torch.arange(len(self.y))
        for batch in rows.to(DEVICE).split(self.batch):
            own = batch if self.ranks == 1 else batch[self.rank :: self.ranks]
            x = self._shifted(own) if self.augment else self.x.index_select(0, own)
            yield x.to(memory_format=torch.channels_last) if self.convolutional else x, self.y.index_select(0, own)

    def _shifted(self, rows: Tensor) -> Tensor:
        down, across = torch.randint(9, (2, len(rows)), device=DEVICE)
        x = self.x.unfold(2, 32, 1).unfold(3, 32, 1)[rows, :, down, across]
        return torch.where(torch.rand(len(rows), 1, 1, 1, device=DEVICE) < 0.5, x.flip(3), x)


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
