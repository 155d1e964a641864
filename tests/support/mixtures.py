"""Estimators over a Zip or a Mix of every kind of source."""

import torch
import torch.nn.functional as F
from torch.utils import data as tud

import dtrain as dt
from support.estimators import Plain, jitter, points


def noise(x):
    return x + 0.1 * torch.randn(6, dtype=x.dtype)


class Points(tud.Dataset):
    def __init__(self, count, seed):
        self.x, self.y = points(count, seed, torch.float64)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return noise(self.x[row]), self.y[row]


class Shuffled(tud.IterableDataset):
    """A stream of unknown length, which loader workers divide."""

    def __init__(self, count, seed):
        self.points = Points(count, seed)

    def __iter__(self):
        worker = tud.get_worker_info()
        rows = torch.arange(len(self.points))
        if worker:
            rows = rows[worker.id :: worker.num_workers]
        return (self.points[row] for row in rows[torch.randperm(len(rows))])


class Seekable(tud.IterableDataset):
    def __init__(self, count, seed):
        self.points, self.at = Points(count, seed), 0

    def __iter__(self):
        while self.at < len(self.points):
            self.at += 1
            yield self.points[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def indexed():
    weighted = tud.WeightedRandomSampler(torch.arange(1.0, 10), 9)
    return {
        "tensors": dt.data.Data(points(7, 2, torch.float64), batch_size=4, augment=jitter),
        "dataset": Points(45, 3),
        "sampled": tud.DataLoader(Points(9, 4), 12, sampler=weighted),
    }


def streamed():
    return {
        "stream": dt.data.Data(Shuffled(11, 2), batch_size=4, transform=noise),
        "seekable": tud.DataLoader(Seekable(41, 3), 8),
        "dataset": Points(13, 4),
    }


def own_collate(samples):
    x, y = tud.default_collate(samples)
    return x, y


SOURCES = {"indexed": indexed, "streamed": streamed}


class Mixed(Plain):
    class Settings(Plain.Settings):
        sources: str = "indexed"
        batch_size: int = 8
        collated: bool = False

    def build_data(self):
        sources = SOURCES[self.ctx.sources]()
        if self.ctx.collated:
            sources["tensors"] = points(7, 2, torch.float64)
        mix = dt.data.Mix(sources, [1, 2, 1])
        return dt.data.Data(mix, points(21, 1, torch.float64), collate=own_collate if self.ctx.collated else None)


class Zipped(Mixed):
    def build_data(self):
        return dt.data.Data(dt.data.Zip(SOURCES[self.ctx.sources]()))

    def step(self, batch):
        return sum(weight * F.cross_entropy(self.model(x), y) for weight, (x, y) in enumerate(batch.values(), 1))


CASES = {
    "zip": (Zipped, {}),
    "zip-streams": (Zipped, {"sources": "streamed"}),
    "mix": (Mixed, {"schedule": [["5 steps", "set", "mix", [3, 0, 1]]]}),
    "mix-streams": (Mixed, {"sources": "streamed", "schedule": [["12 steps", "set", "mix", [3, 1, 0]]]}),
    "mix-collated": (Mixed, {"collated": True}),
}


def train(case, folder, *, wrap=lambda estimator: estimator, **settings):
    estimator, own = CASES[case]
    return dt.train(wrap(estimator), model_dir=folder, **own | settings)
