"""Sets that are read a batch at a time give the values of their samples."""

import random
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from support.random_datasets import DRAWS, Calling, Drawing, drawn
from support.split_reading import read
from torch.utils.data import DataLoader, Subset, default_collate, random_split
from torchvision import transforms as T
from torchvision.datasets import CIFAR10, MNIST, SVHN
from torchvision.transforms import v2

import dtrain as dt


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
    assert [count for count in asked if count > 1] == [20, 10]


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
    assert (dt.data.Data(dataset, **options).tuning_candidates() == []) == whole


FIXED = {
    "normalised": T.Compose([T.ToTensor(), T.Normalize([0.13], [0.31])]),
    "v2": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.13], [0.31])]),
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


def rarely(generator):
    return T.Lambda(lambda x: x + (generator.random() < 0.03))


class Inverting(T.Normalize):
    def forward(self, image):
        return image.max() - image


def hooked_step():
    (step := T.Normalize([0], [1])).register_forward_hook(lambda _, __, image: image / image.sum())
    return step


@pytest.mark.parametrize("step", [T.Lambda(lambda x: x.view(-1)), Inverting([0], [1]), hooked_step()], ids=repr)
def test_a_step_that_is_not_known_exactly_is_called_on_each_sample(step):
    assert_as_the_loader_gives(pictures(MNIST, T.Compose([T.ToTensor(), T.Normalize([0.1], [2]), step])), whole=False)


def test_a_step_that_draws_rarely_has_the_draws_that_it_has_on_any_set():
    class Plain(MNIST):
        def __getitem__(self, row):
            return super().__getitem__(row)

    def images(kind, epoch):
        dataset = pictures(MNIST, T.Compose([T.ToTensor(), rarely(np.random.default_rng())]), 200)
        dataset.__class__ = kind
        return torch.cat([step.passes[0][0][0] for step in read(dt.data.Data(dataset), epoch=epoch)])

    for epoch in range(3):
        assert images(MNIST, epoch).equal(expected := images(Plain, epoch))
        assert expected.max() > 1


def test_a_subclass_is_read_by_its_own_methods():
    class Digits(MNIST):
        def __getitems__(self, rows):
            return [(self[row][0], -1) for row in rows]

    class Table(datasets.Dataset):
        def __getitems__(self, rows):
            return [{"y": -sample["y"]} for sample in super().__getitems__(rows)]

    digits, table = pictures(MNIST, T.ToTensor()), datasets.Dataset.from_dict({"y": range(50)}).with_format("torch")
    digits.__class__, table.__class__ = Digits, Table
    assert_as_the_loader_gives(digits, whole=False)
    assert_as_the_loader_gives(Subset(table, range(40)), whole=False)


def test_getitems_that_draws_is_still_what_gives_the_samples(caplog):
    class Negative(Calling):
        def __getitems__(self, rows):
            return [-random.random() for _ in rows]

    class Ready(Calling):
        def __getitems__(self, rows):
            return -torch.rand(len(rows))

    data = dt.data.Data(Negative(lambda: 1.0))
    assert drawn(data).equal(numbers := drawn(data, ranks=2)) and numbers.max() < 0
    assert not caplog.text
    data = dt.data.Data(Ready(lambda: 1.0), collate=lambda batch: batch)
    assert drawn(data).equal(numbers := drawn(data)) and numbers.max() < 0 and len(numbers.unique()) == 30
    assert "draws random numbers for a whole batch" in caplog.text


def test_few_samples_are_read_again():
    class Counted(Calling):
        def __getitem__(self, row):
            reads[row] += 1
            return self.draw()

    reads = Counter()
    split = dt.data.Data(Counted(lambda: sum(draw() for draw in DRAWS.values()), 128)).train
    split.fingerprint()
    assert reads.total() == 8
    list(iter(split))
    assert reads.total() == 8 + 12 + 128
    list(split.read(1))
    assert reads.total() == 8 + 12 + 2 * 128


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
