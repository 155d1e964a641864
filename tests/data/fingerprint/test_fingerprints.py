"""Other data is another run, the same data is the same run, and what cannot be told is said."""

import itertools
import random
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support.estimators import jitter, points
from support.run_folders import assert_same
from support.split_reading import read
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import dtrain as dt
from dtrain.data.fingerprint import fingerprints
from dtrain.state import digest
from dtrain.utils import seeding

pytestmark = pytest.mark.quick


def of(source, **options):
    return dt.data.Data(source, **options).train.fingerprint()


def same(first, second):
    return fingerprints.compare(of(first), of(second)).same


class Rows(Dataset):
    def __init__(self, x, y, transform=lambda x: x):
        self.x, self.y, self.transform = x, y, transform

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.transform(self.x[row]), self.y[row]


class Noisy(Rows):
    def __getitem__(self, row):
        return self.x[row] + np.random.rand(), self.y[row]


class Remembering(Rows):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.memo, self.slots, self.order, self.reads = {}, [None] * len(y), [], 0

    def __getitem__(self, row):
        self.reads += 1
        self.order.append(self.x[row])
        self.slots[row] = self.memo.setdefault(row, 2 * self.x[row])
        return self.slots[row], self.y[row]


class Framed(Rows):
    def __init__(self, x, y):
        self.y = pd.DataFrame({"x": x[:, 0].numpy(), "y": y.numpy().astype(str)})

    def __getitem__(self, row):
        return self.y["x"][row], self.y["y"][row]


class Calling(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 100

    def __getitem__(self, row):
        return self.make(row)


class InOrder(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


class Shuffled(InOrder):
    def __iter__(self):
        return iter(random.sample(list(super().__iter__()), 100))


KINDS = {
    "tensors": lambda *pair: pair,
    "arrays": lambda x, y: (x.double().numpy(), y.numpy()),
    "samples": lambda x, y: [(row, int(label)) for row, label in zip(x, y, strict=True)],
    "records": lambda x, y: [{"x": row.tolist(), "y": str(label)} for row, label in zip(x, y, strict=True)],
    "Dataset": Rows,
    "augmenting": Noisy,
    "with memos": Remembering,
    "joined": lambda x, y: ConcatDataset([Rows(x[:30], y[:30]), Subset(Noisy(x, y), range(30, 100))]),
    "closure": lambda x, y: Calling(lambda row: (x[row], y[row])),
    "pandas": Framed,
    "Hugging Face": lambda x, y: datasets.Dataset.from_dict({"x": x.numpy(), "y": y.numpy()}),
    "stream": InOrder,
    "shuffled stream": Shuffled,
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_other_label_or_number_is_other_data(kind):
    (x, y), make = points(100), KINDS[kind]
    other_x, other_y = x.clone(), y.clone()
    other_x[37, 0] += 1
    other_y[37] += 1
    found = [same(make(x, y), make(*pair)) for pair in (points(100), (other_x, y), (x, other_y), (x, y.flip(0)))]
    assert found == [True, False, False, False]


@pytest.mark.parametrize("kind", KINDS)
def test_it_does_not_depend_on_how_the_data_is_read_or_has_been_and_draws_nothing(kind):
    source, before = KINDS[kind](*points(100)), seeding.get_state()
    first = of(source)
    data = dt.data.Data(source, collate=list, transform=lambda x: [x, torch.rand(())])
    for ranks in (3, 1):
        read(data, size=ranks, batch=7, accumulate=2)
        assert fingerprints.compare(first, data.train.fingerprint()).same
    assert digest.of_object(seeding.get_state()) == digest.of_object(before)


def test_a_memo_that_was_filled_beforehand_is_no_difference():
    filled = Remembering(*points(100))
    list(DataLoader(filled))
    assert same(filled, Remembering(*points(100))) and same(Remembering(*points(100)), filled)


def test_it_tells_of_the_data_as_the_run_found_it():
    x, y = points(100)
    split = dt.data.Data((x, y), augment=jitter).train
    first = split.fingerprint()
    y.add_(1)
    assert split.fingerprint() == first == of(points(100))


@pytest.mark.parametrize("kind", ["tensors", "samples", "Dataset"])
def test_rounding_is_not_refused_and_is_said(kind):
    for seed in range(10):
        x, y = points(2000, seed)
        x = x * 10 + 2000
        x[5, 2] = torch.nan
        single, double = (((x.to(t) - x.to(t).nanmean(0)) / 10).float() for t in (torch.float32, torch.float64))
        verdict = fingerprints.compare(of(KINDS[kind](single, y)), of(KINDS[kind](double, y)))
        assert verdict.same is None and "rounding" in verdict.reason


def test_a_sets_own_transform_does_not_count_and_its_subset_does():
    x, y = points(100)
    assert same(Rows(x, y, lambda x: x + random.random()), DataLoader(Rows(x, y), 5))
    for whole in (Rows(x, y), TensorDataset(x, y)):
        assert same(Subset(whole, range(50)), Subset(whole, [*range(10), 60, *range(11, 50)])) is False


def test_what_cannot_be_told_is_named():
    (endless := Rows(*points(100))).turns = (turn for turn in itertools.count())
    x, y = points(100)
    sources = {
        "data.train keeps its samples in no array": Calling(float),
        "data.train.turns is an iterator": endless,
        "reading a sample of data.train raised IndexError": Rows(x[:5], y),
    }
    for reason, source in sources.items():
        verdict = fingerprints.compare(of(source), of(source))
        assert verdict.same is None and reason in verdict.reason
    assert same(Calling(float), Calling(lambda row: 2.0 * row)) is False
    assert fingerprints.compare("0123456789abcdef", of((x, y))).same is None


@pytest.mark.parametrize("form", [str, Path])
def test_files_may_move_together_but_not_to_another_class(tmp_path, form):
    def listed(folder, moved=None):
        paths = [tmp_path / folder / str(int(row < 50 or row == moved)) / f"{row}.txt" for row in range(100)]
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        paths[0].touch()
        paths = list(map(form, paths))
        return Calling(lambda row: int(Path(paths[row]).parent.name))

    assert [same(listed("a"), other) for other in (listed("b/c"), listed("a", 60))] == [None, False]


@pytest.mark.parametrize("make", [lambda path: dt.data.ImageNet(path, 8), lambda path: dt.data.Data(ImageFolder(path))])
def test_a_folder_of_images_may_move_but_not_be_sorted_otherwise(tmp_path, make):
    for number in range(8):
        (place := tmp_path / "a" / str(number // 4)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(place / f"{number}.png")
    before, moved = make(tmp_path / "a").train.fingerprint(), (tmp_path / "a").rename(tmp_path / "b")
    assert fingerprints.compare(before, make(moved).train.fingerprint()).same
    (moved / "0").rename(moved / "2")
    assert fingerprints.compare(before, make(moved).train.fingerprint()).same is False


def fit(source, **settings):
    torch.manual_seed(0)
    return dt.fit(torch.nn.Linear(6, 3), source, **{"model_dir": "run", "max_ep": 1} | settings)


def test_a_run_refuses_a_few_mended_labels_and_names_them():
    x, y = points(1024)
    fit(Noisy(x, y))
    y[100:159] = (y[100:159] + 1) % 3
    with pytest.raises(dt.ConfigError, match=r"other samples .* \(data.train.y differs\)"):
        fit(Noisy(x, y))


def test_the_objects_that_a_run_has_changed_may_be_given_again():
    class Relabel(dt.Hook):
        def post_epoch(self, trainer):
            dataset.y[:9] = (dataset.y[:9] + 1) % 3

    dataset = Remembering(*points(100))
    unbroken = fit(dataset, hooks=[Relabel()], max_ep=4, model_dir="unbroken")
    dataset = Remembering(*points(100))
    for epochs in (1, 2, 4):
        result = fit(dataset, hooks=[Relabel()], max_ep=epochs)
    assert_same(result, unbroken)


def test_a_resume_says_once_what_it_cannot_tell(capsys):
    for epochs in (1, 2):
        fit(Calling(lambda row: (torch.ones(6) * row, row % 3)), max_ep=epochs)
    assert capsys.readouterr().out.count("Whether the data is still the run's cannot be told: data.train keeps") == 1
