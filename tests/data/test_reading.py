"""Reading a Dataset: the draws of each sample, and the quick ways to the same batches."""

import random

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reading import read
from torch.utils.data import DataLoader, Dataset, Subset, default_collate, random_split
from torchvision import transforms as T
from torchvision.datasets import CIFAR10, MNIST, SVHN
from torchvision.transforms import v2

import dtrain as dt
from dtrain import seeding


def in_secret():
    with torch.random.fork_rng([]):
        return torch.rand(()).item()


DRAWS = {
    "python": random.random,
    "numpy": np.random.randn,
    "torch": lambda: torch.rand(()).item(),
    "secret": in_secret,
}


class Drawing(Dataset):
    """Each kind of draw begins at a row of its own."""

    def __init__(self, starts):
        self.starts = starts

    def __len__(self):
        return 30

    def __getitem__(self, row):
        return row + sum((DRAWS[name]() for name, start in self.starts.items() if row >= start), 0.0)


class DrawingAtOnce(Drawing):
    __getitem__ = Drawing.__getitem__

    def __getitems__(self, rows):
        return [self[row] for row in rows]


@given(
    st.sampled_from([Drawing, DrawingAtOnce]),
    st.dictionaries(st.sampled_from(["python", "numpy", "torch"]), st.integers(0, 29)) | st.just({"secret": 0}),
    st.integers(1, 12),
    st.booleans(),
)
def test_each_sample_draws_as_if_all_generators_were_seeded_for_it_and_training_is_not_disturbed(
    kind, starts, batch, spare_normal
):
    dataset, expected = kind(starts), []
    for row in range(30):
        seeding.seed(seeding.derive(seeding.derive(3, "evaluation"), row))
        expected.append(dataset[row])

    def next_draws(between):
        seeding.seed(0)
        np.random.randn(1 + spare_normal)
        return between(), [draw() for draw in DRAWS.values()]

    steps, after = next_draws(lambda: read(dt.data.Data(valid=dataset), batch=batch, split="valid"))
    assert torch.cat([step.passes[0][0] for step in steps]).tolist() == expected
    assert after == next_draws(list)[1]


def test_a_set_is_asked_for_whole_batches_unless_a_subclass_has_its_own_samples():
    asked = []

    class AtOnce(Drawing):
        def __getitems__(self, rows):
            asked.append(len(rows))
            return [float(row) for row in rows]

    class Doubled(AtOnce):
        def __getitem__(self, row):
            return 2.0 * row

    assert torch.cat(list(dt.data.Data(valid=AtOnce({}), valid_size=20).valid)).tolist() == list(range(30))
    assert next(iter(dt.data.Data(valid=Subset(Doubled({}), [4, 5])).valid)).tolist() == [8, 10]
    assert asked == [20, 10]


def pictures(kind, transform, count=50):
    """torchvision's class, on made-up images."""
    dataset, generator = kind.__new__(kind), np.random.default_rng(0)
    shape = {MNIST: (12, 12), CIFAR10: (12, 12, 3), SVHN: (3, 12, 12)}[kind]
    data, labels = generator.integers(256, size=(count, *shape), dtype=np.uint8), generator.integers(10, size=count)
    dataset.data = torch.from_numpy(data) if kind is MNIST else data
    dataset.targets = dataset.labels = torch.from_numpy(labels) if kind is MNIST else labels.tolist()
    dataset.transform, dataset.target_transform = transform, None
    return dataset


def assert_as_the_loader_gives(dataset, whole, **options):
    data = dt.data.Data(valid=dataset, valid_size=16, **options)
    for ours, theirs in zip(data.valid, DataLoader(dataset, 16, collate_fn=options.get("collate")), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert type(ours) is type(theirs)
    assert (dt.data.Data(dataset, **options).speed_choices() == []) == whole


FIXED = {
    "normalised": T.Compose([T.ToTensor(), T.Normalize([0.13], [0.31])]),
    "v2": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.13], [0.31])]),
    "flat": T.Compose([T.ToTensor(), T.Lambda(lambda x: x.view(-1))]),
    "resized": T.Compose([T.Resize(16), T.Grayscale(3), T.PILToTensor()]),
}


@pytest.mark.parametrize("transform", FIXED)
@pytest.mark.parametrize("kind", [MNIST, CIFAR10, SVHN])
def test_torchvisions_sets_are_batched_whole_with_their_own_values(kind, transform):
    dataset = pictures(kind, FIXED[transform])
    assert_as_the_loader_gives(dataset, whole=True)
    assert_as_the_loader_gives(Subset(random_split(dataset, [40, 10])[0], range(5, 38)), whole=True)


def test_a_torchvision_set_stays_random_and_follows_changes():
    data = dt.data.Data(dataset := pictures(MNIST, T.ToTensor()))
    read(data)
    dataset.targets[:] = 7
    assert read(data)[0].passes[0][0][1].unique().tolist() == [7]
    dataset.transform = T.Compose([T.ToTensor(), T.Lambda(lambda x: x * 0 + random.random())])
    assert len(read(data)[0].passes[0][0][0].unique()) == 10
    dataset.transform, dataset.target_transform = T.ToTensor(), float
    assert_as_the_loader_gives(dataset, whole=False)


def test_a_hugging_face_set_of_numbers_is_batched_whole_with_its_own_values():
    rows = {"x": np.random.default_rng(0).random((50, 2, 3)), "y": range(50), "ragged": [[1] * n for n in range(50)]}
    table = datasets.Dataset.from_dict(rows).shuffle(0)
    numbers = table.with_format("torch", ["x", "y"])
    assert_as_the_loader_gives(numbers, whole=True)
    assert_as_the_loader_gives(Subset(numbers, range(40, 3, -1)), whole=True)
    assert_as_the_loader_gives(numbers, whole=False, collate=lambda rows: list(default_collate(rows).values()))
    assert_as_the_loader_gives(table.select_columns(["x", "y"]), whole=False)
    assert_as_the_loader_gives(
        table.with_format("torch"), whole=False, collate=lambda rows: torch.cat([row["ragged"] for row in rows])
    )
