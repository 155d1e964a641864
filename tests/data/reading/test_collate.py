"""Batches that are more than tensors in tuples and dicts."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, default_collate
from torch_geometric.data import Data as Graph
from torch_geometric.loader import DataLoader as GraphLoader

import dtrain as dt
from dtrain.data.placement import Placement
from dtrain.utils import nests

pytestmark = pytest.mark.quick

META = Placement(device=torch.device("meta"))


@dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    name: str


def graphs():
    return [Graph(x=torch.ones(n, 2), edge_index=torch.zeros(2, n, dtype=torch.long)) for n in range(3, 10)]


def photographs(boxes=lambda row: row % 3 + 1):
    return [
        (torch.ones(3, 8, 8), {"boxes": torch.ones(boxes(row), 4), "labels": torch.ones(boxes(row))})
        for row in range(7)
    ]


def zipped(samples):
    return tuple(zip(*samples, strict=True))


def packed(samples):
    return pack_sequence(samples, enforce_sorted=False)


LOADERS = {
    "dataclass": lambda: DataLoader(range(7), 4, collate_fn=lambda rows: Pair(torch.tensor(rows), "a")),
    "graphs": lambda: GraphLoader(graphs(), 4),
    "packed": lambda: DataLoader([torch.ones(n) for n in range(1, 8)], 4, collate_fn=packed),
    "detection": lambda: DataLoader(photographs(), 4, collate_fn=zipped),
    "detection of one box": lambda: DataLoader(photographs(lambda _: 1), 4, collate_fn=zipped),
    "a dict for each image": lambda: DataLoader([{"x": x, **y} for x, y in photographs()], 4, collate_fn=list),
    "two inputs": lambda: DataLoader([((torch.ones(2), torch.ones(5)), 1)] * 7, 4),
}


@pytest.mark.parametrize("ready", [False, True], ids=["loader", "ready batches"])
@pytest.mark.parametrize("name", LOADERS)
def test_a_batch_arrives_on_the_device_in_its_own_form_and_its_samples_are_counted(name, ready):
    loader = LOADERS[name]()
    data = dt.data.Data(dt.data.Batches(loader) if ready else loader)
    data.connect(META, 4, 4)
    steps = list(data.train.read())
    assert [(step.samples, step.passes[0][1]) for step in steps] == [(4, 4), (3, 3)]
    batch = steps[0].passes[0][0]
    assert type(batch) is type(next(iter(loader)))
    assert {tensor.device.type for tensor in nests.tensors(batch.to_dict() if name == "graphs" else batch)} == {"meta"}
    if name == "packed":
        assert batch.batch_sizes.tolist() == [4, 3, 2, 1]


def test_an_apple_gpu_gets_float32_for_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    batch = torch.ones(2, dtype=torch.float64), torch.ones(2, dtype=torch.int64)
    assert [t.dtype for t in Placement(device=torch.device("mps")).to_device(batch)] == [torch.float32, torch.int64]
    assert META.to_device(batch)[0].dtype == torch.float64


def varied(row):
    return {
        "numbers": (row, row / 3, row > 2, [row, row + 0.5 if row else 1], 2**63 - 1),
        "numpy": (np.arange(3, dtype=np.uint8) + row, np.float64(row), np.float32(row) if row else np.float64(1)),
        "tensors": (torch.tensor(row).bfloat16(), torch.ones(0, 2), torch.ones(3) > row, torch.ones(70_000) * row),
    }


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ready", [False, True], ids=["loader", "ready batches"])
def test_batches_are_those_of_torchs_own_collate_also_from_workers(ready, workers):
    class Own(DataLoader):
        def __iter__(self):
            return super().__iter__()

    samples = [varied(row) for row in range(90)]
    data = dt.data.Data((Own if ready else DataLoader)(samples, 4, num_workers=workers))
    try:
        expected = [default_collate(samples[start : start + 4]) for start in range(0, 90, 4)]
        torch.testing.assert_close(list(data.train), expected, rtol=0, atol=0)
    finally:
        data.close()
