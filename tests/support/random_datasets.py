"""Datasets whose samples are random draws."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset

from support.split_reading import read


def in_secret():
    with torch.random.fork_rng([]):
        return torch.rand(()).item()


def much_in_secret():
    state, number = random.getstate(), sum(random.random() for _ in range(20))
    random.setstate(state)
    return number


DRAWS = {
    "python": random.random,
    "python's normal": random.gauss,
    "much of python's": lambda: sum(random.random() for _ in range(20)),
    "numpy": np.random.rand,
    "numpy's normal": np.random.randn,
    "much of numpy's": lambda: np.random.rand(20).sum(),
    "torch": lambda: torch.rand(()).item(),
}
SECRET = {"secret": in_secret, "much in secret": much_in_secret}


class Drawing(Dataset):
    """Each kind of draw begins at a row of its own."""

    def __init__(self, starts):
        self.starts = starts

    def __len__(self):
        return 30

    def __getitem__(self, row):
        return row + sum(((DRAWS | SECRET)[name]() for name, start in self.starts.items() if row >= start), 0.0)


class Calling(Dataset):
    def __init__(self, draw, count=30):
        self.draw, self.count = draw, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.draw()


def drawn(data, ranks=1, **options):
    steps = zip(*(read(data, rank, ranks, **options) for rank in range(ranks)), strict=True)
    return torch.cat([inputs for shares in steps for share in shares for inputs, _ in share.passes])
