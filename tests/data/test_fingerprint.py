import random

import numpy as np
import pytest
import torch
from PIL import Image
from reading import read
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from toys import jitter, points

import dtrain as dt
from dtrain import seeding
from dtrain.data import fingerprint


def of(source, **options):
    return dt.data.Data(source, **options).train.fingerprint()


class Rows(Dataset):
    def __init__(self, x, y, transform=lambda x: x):
        self.x, self.y, self.transform = x, y, transform

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.transform(self.x[row]), self.y[row]


class InOrder(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


KINDS = {"tensors": lambda *pair: pair, "Dataset": Rows, "stream": InOrder}


@pytest.mark.parametrize("kind", KINDS)
def test_other_data_of_the_same_size_has_another_fingerprint(kind):
    (x, y), make = points(100), KINDS[kind]
    found = [of(make(x, y)), of(make(points(100, 1)[0], y)), of(make(x, y.flip(0))), of(make(2 * x, y))]
    assert all(found)
    assert len(set(found)) == 4


@pytest.mark.parametrize("kind", KINDS)
def test_it_does_not_depend_on_how_the_data_is_read_and_draws_nothing(kind):
    source, before = KINDS[kind](*points(100)), seeding.get_state()
    data = dt.data.Data(source, augment=jitter, transform=lambda x: x + torch.rand(()))
    read(data, rank=1, size=3, batch=7, accumulate=2)
    assert data.train.fingerprint() == of(source)
    assert fingerprint.digest(seeding.get_state()) == fingerprint.digest(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_one_row_of_many_tensors_counts(dtype):
    x = (torch.rand(20_000, 50, generator=torch.Generator().manual_seed(0)) * 200).to(dtype)
    for row in (0, 12_345, 19_999):
        other = x.clone()
        other[row] = x[row - 1]
        assert of(other) != of(x)


def test_rounding_does_not_count():
    for seed in range(30):
        x = points(2000, seed)[0] * 10 + 2000
        x[5, 2] = torch.nan
        single, double = (((x.to(t) - x.to(t).nanmean(0)) / 10).float() for t in (torch.float32, torch.float64))
        assert not single.nan_to_num().equal(double.nan_to_num())
        assert of(single) == of(double)


def test_a_large_tensor_is_sampled(monkeypatch):
    monkeypatch.setattr(fingerprint, "WHOLE", 100)
    monkeypatch.setattr(fingerprint, "PART", 60)
    assert of(points(100)) == of(points(100)) != of(points(100, 1))


def test_a_sets_own_transform_does_not_count_and_its_subset_does():
    x, y = points(100)
    assert of(Rows(x, y, lambda x: x + random.random())) == of(DataLoader(Rows(x, y), 5)) == of(Rows(x, y))
    for whole in (Rows(x, y), TensorDataset(x, y)):
        assert of(Subset(whole, range(50))) != of(Subset(whole, range(50, 100)))


def test_it_is_empty_where_samples_vary_or_cannot_be_read():
    class Noisy(Rows):
        def __getitem__(self, row):
            return self.x[row] + np.random.rand(), self.y[row]

    class Seldom(Rows):
        def __getitem__(self, row):
            return self.x[row] * (self.generator.random() > 1e-3), self.y[row]

    class Shuffled(InOrder):
        def __iter__(self):
            return iter(random.sample(list(super().__iter__()), 100))

    x, y = points(100)
    (seldom := Seldom(x, y)).generator = np.random.default_rng()
    assert [of(source) for source in (Noisy(x, y), seldom, Shuffled(x, y), Rows(x[:5], y))] == [""] * 4


@pytest.mark.parametrize("make", [lambda path: dt.data.ImageNet(path, 8), lambda path: dt.data.Data(ImageFolder(path))])
def test_a_folder_of_images_may_move_but_not_be_sorted_otherwise(tmp_path, make):
    for number in range(8):
        (place := tmp_path / "a" / str(number // 4)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(place / f"{number}.png")
    before, moved = make(tmp_path / "a").train.fingerprint(), (tmp_path / "a").rename(tmp_path / "b")
    assert make(moved).train.fingerprint() == before != ""
    (moved / "0").rename(moved / "2")
    assert make(moved).train.fingerprint() != before
