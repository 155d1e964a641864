import os
import random
import shutil
import socket
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.estimators import Noisy, jitter, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same
from support.split_reading import as_rank
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import dtrain as dt
from dtrain.data.placement import Placement
from dtrain.data.sets.imagenet import MEAN, STD
from dtrain.state import digest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/dtrain/samples"


def epochs(data, cache, numbers=(0, 1), workers=0):
    data.connect(Placement(3, 2, workers, cluster=as_rank(0, 1)), 10, 10)
    data.use_cache(cache)
    try:
        return [[step.passes for split in data.splits() for step in split.read(epoch)] for epoch in numbers]
    finally:
        data.close()


class Costly(Dataset):
    def __init__(self, transform=None, form=lambda x, y: (x, int(y))):
        (self.x, self.y), self.transform, self.form, self.reads = points(53), transform, form, Counter()

    def __len__(self):
        return 53

    def __getitem__(self, row):
        self.reads[row] += 1
        return self.form(self.transform(self.x[row]) if self.transform else self.x[row], self.y[row])


def noise(x):
    return x + torch.rand(()) + random.random()


SETS = {
    "fixed": lambda: (Costly(), {}),
    "with text": lambda: (Costly(form=lambda x, y: {"x": x, "name": str(y)}), {}),
    "own random steps": lambda: (Costly(T.Compose([torch.sin, noise]), lambda x, y: {"x": x}), {}),
    "random steps of Data": lambda: (Costly(torch.cos), {"transform": T.Compose([torch.sin, noise])}),
    "both": lambda: (Costly(noise), {"transform": noise, "augment": jitter}),
    "collated": lambda: (Costly(form=lambda x, y: x[: y + 1]), {"collate": torch.cat}),
}


@pytest.mark.parametrize("name", SETS)
def test_the_batches_are_the_same_and_the_second_epoch_reads_one_sample(name, caplog):
    dataset, options = SETS[name]()
    data = dt.data.Data(Subset(dataset, range(52, 0, -1)), **options)
    expected = digest.of_object(epochs(data, False))
    assert digest.of_object(epochs(data, True, workers=2)) == expected
    counts = []
    for numbers in ([0], [0, 1]):
        dataset.reads.clear()
        found = epochs(data, True, numbers)
        counts.append(dataset.reads.total())
    assert digest.of_object(found) == expected
    assert counts[1] - counts[0] == 1
    assert not caplog.text


@pytest.mark.quick
@pytest.mark.parametrize("form", [lambda x, y: x, lambda x, y: (x, "text")], ids=["tensors", "other"])
def test_a_sample_that_alone_is_random_stays_so(form):
    class Seldom(Costly):
        def __getitem__(self, row):
            return form(noise(self.x[row]) if row == 3 else self.x[row], None)

    data = dt.data.Data(Seldom())
    assert digest.of_object(epochs(data, True)) == digest.of_object(epochs(data, False))


def test_a_transform_with_a_generator_of_its_own_stays_random():
    class Seldom:
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __call__(self, x):
            return x + (self.generator.random() < 0.05)

    data = dt.data.Data(DataLoader(Costly(T.Compose([torch.sin, Seldom()])), 10))
    found = list(map(digest.of_object, epochs(data, True, range(4))))
    assert found == list(map(digest.of_object, epochs(data, False, range(4))))
    assert len(set(found)) == 4


@pytest.mark.quick
def test_what_cannot_be_cached_is_named(caplog):
    data = dt.data.Data(Costly(form=lambda x, y: noise(x)), iter_only := {1, 2})
    assert digest.of_object(epochs(data, True)) == digest.of_object(epochs(data, False))
    assert "no effect on the train split: its __getitem__ is random" in caplog.text
    assert "no effect on the valid split, which is a stream" in caplog.text
    assert "cache" not in data.speed_advice() + dt.data.Data(iter_only).speed_advice()


@pytest.mark.quick
@pytest.mark.parametrize("change", [{"transform": torch.cos}, {"x": torch.ones(53, 6)}])
def test_a_set_that_changes_during_a_run_is_read_anew(change, caplog):
    data = dt.data.Data(valid=(dataset := Costly(torch.sin)), valid_size=53)
    data.use_cache(True)
    list(data.valid)
    vars(dataset).update(change)
    assert next(iter(data.valid))[0].equal(dataset.transform(dataset.x))
    assert "has changed during the run" in caplog.text


def test_what_the_set_itself_draws_rarely_from_its_own_generator_does_not_freeze():
    class Seldom(Costly):
        def __getitem__(self, row):
            return self.x[row] + (row == 5 and generator.random())

    generator, data = np.random.default_rng(), dt.data.Data(Seldom())
    assert digest.of_object(epochs(data, True)) == digest.of_object(epochs(data, False))


@pytest.mark.parametrize("place", ["the set's", "Data's"])
def test_a_step_of_the_users_is_called_in_each_epoch(place):
    calls = []
    transform = T.Compose([torch.flatten, lambda x: calls.append(x) or x])
    data = dt.data.Data(Costly(transform)) if place == "the set's" else dt.data.Data(Costly(), transform=transform)
    epochs(data, True, range(3))
    assert len(calls) >= 3 * 53


EDITS = {
    "in place": lambda dataset: dataset.y.numpy().put(7, 9),
    "anew": lambda dataset: setattr(dataset, "y", dataset.y.index_fill(0, torch.tensor(7), 9)),
    "in a dict": lambda dataset: dataset.mended.update({7: 9}),
    "a number": lambda dataset: setattr(dataset, "mended_row", 7),
}


@pytest.mark.quick
@pytest.mark.parametrize("transform", [None, torch.sin])
@pytest.mark.parametrize("edit", EDITS)
def test_one_new_label_arrives(edit, transform):
    class Mended(Costly):
        mended_row = None

        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x, 9 if row == self.mended_row else self.mended.get(row, y)

    (dataset := Mended(transform)).mended = {}
    data = dt.data.Data(valid=dataset, valid_size=53)
    data.use_cache(True)
    assert next(iter(data.valid))[1][7] != 9
    EDITS[edit](dataset)
    assert next(iter(data.valid))[1][7] == 9


def test_an_edit_to_one_of_many_small_tensors_arrives():
    samples = [torch.zeros(3) for _ in range(53)]
    data = dt.data.Data(valid=samples, valid_size=53)
    data.use_cache(True)
    list(data.valid)
    samples[7].numpy()[1] = 1
    assert next(iter(data.valid)).sum() == 1


@pytest.mark.quick
def test_a_memo_is_no_change(caplog):
    class Remembering(Costly):
        def __getitem__(self, row):
            return self.memo.setdefault(row, super().__getitem__(row))

    (dataset := Remembering()).memo = {}
    epochs(dt.data.Data(dataset), True, range(3))
    assert not caplog.text


@pytest.mark.quick
def test_a_later_run_sees_a_change_of_one_sample():
    data = dt.data.Data(valid=(dataset := Costly()))
    epochs(data, True)
    dataset.x[3] = 5
    assert epochs(data, True)[0][0][0][0][0][3].tolist() == [5] * 6


def test_a_run_resumes_exactly_with_or_without_it_and_advice_names_it():
    class Loaded(Noisy):
        def build_data(self):
            return dt.data.Data(Costly(), Costly(), augment=jitter)

    dt.train(hooked(Loaded, stop_at(8)), model_dir="run", cache=True, num_workers=1)
    assert_same(dt.train(Loaded, model_dir="run"), dt.train(Loaded))
    data = dt.data.Data(Costly())
    assert data.speed_advice().startswith("Set cache = true")
    assert data.tuning_candidates() == [{"cache": True}, {"num_workers": 1}]
    assert dt.data.Data(points(9)).speed_advice() == ""


def paint(path, seed, size=(24, 18)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(path)


@pytest.fixture
def opened(monkeypatch):
    """A folder of 40 images, and the names of those that get decoded."""
    for number in range(40):
        paint(Path(f"images/{number % 2}/{number}.png"), number)
    names, original = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: names.append(getattr(file, "name", file)) or original(file))
    return names


FOLDERS = {
    "ImageNet": lambda size=16: dt.data.ImageNet("images", size, hold_out=0.5),
    "torchvision": lambda size=16: dt.data.Data(
        ImageFolder("images", T.Compose([T.RandomResizedCrop((size, 13)), T.ToTensor(), T.Normalize(MEAN, STD)])),
        ImageFolder("images", T.Compose([T.Resize((size, size)), T.ToTensor()])),
    ),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_later_runs_share_a_folders_cache_and_see_every_change(name, opened, cache_folder):
    def decoded(size=16):
        expected = digest.of_object(epochs(FOLDERS[name](size), False, [0]))
        data = FOLDERS[name](size)
        data.connect(Placement(3, 2), 10, 10)
        data.use_cache(True)
        opened.clear()
        assert digest.of_object([[step.passes for split in data.splits() for step in split.read()]]) == expected
        return {Path(name).name for name in opened}

    assert len(decoded()) == 40
    assert decoded() == set()
    before = (path := Path("images/1/3.png")).stat()
    paint(path, 99)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert decoded() == {"3.png"}
    paint(Path("images/0/00.png"), 98)
    assert "00.png" in decoded()
    assert len(list(cache_folder.iterdir())) == 2
    assert len(decoded(size=14)) == 41


@pytest.mark.quick
def test_a_folders_new_labels_arrive(opened):
    folder = ImageFolder("images", T.Compose([T.RandomCrop(4), T.ToTensor()]))
    data = dt.data.Data(valid=folder, valid_size=40)
    data.use_cache(True)
    list(data.valid)
    folder.samples = [(path, 9 if row == 7 else label) for row, (path, label) in enumerate(folder.samples)]
    assert next(iter(data.valid))[1].tolist() == [label for _, label in folder.samples]


@pytest.mark.parametrize("name", FOLDERS)
def test_damage_to_any_page_is_found(name, opened, cache_folder, caplog):
    expected = digest.of_object(epochs(FOLDERS[name](), True, [0]))
    for path in cache_folder.iterdir():
        content = path.read_bytes()
        written = [start for start in range(0, len(content), 4096) if any(content[start : start + 4096])]
        for start in written[:3] + written[-2:]:
            path.write_bytes(content[:start] + bytes(4096) + content[start + 4096 :])
            assert digest.of_object(epochs(FOLDERS[name](), True, [0])) == expected
    assert "The cache's file is damaged" in caplog.text


def test_each_host_has_a_file_of_its_own(opened, cache_folder, monkeypatch):
    for host in ("a", "b", "a"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        epochs(FOLDERS["torchvision"](), True, [0])
    assert len(list(cache_folder.iterdir())) == 4


def test_it_says_what_it_takes_and_that_it_stores_images_smaller(opened, caplog, monkeypatch):
    caplog.set_level("INFO", "dtrain")
    sizes, choose = [], T.RandomResizedCrop.get_params
    data = dt.data.Data(ImageFolder("images", T.Compose([T.RandomResizedCrop(6), T.ToTensor()])))
    noting = staticmethod(lambda image, *others: sizes.append(image.size) or choose(image, *others))
    monkeypatch.setattr(T.RandomResizedCrop, "get_params", noting)
    epochs(data, True)
    assert sizes[-1] == (16, 12)
    assert "The cache of 40 samples takes about 1 MB in" in caplog.text
    assert "stores images of over 192 pixels smaller" in caplog.text
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(100, 0, 100))
    with pytest.raises(dt.ConfigError, match=r"would take about .* Set TMPDIR"):
        epochs(dt.data.Data(Costly()), True)
