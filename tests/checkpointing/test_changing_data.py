"""What a hook or a step does to the data reaches the next epoch, and is resumed and rolled back."""

import numpy as np
import pytest
import torch
from support.estimators import Plain, points
from support.hooks import by_hand, hooked, stop_at
from support.run_folders import assert_same
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler

import dtrain as dt

INPUTS, LABELS = points(60, 0, torch.float64)


class Levels(Dataset):
    def __init__(self):
        self.level, self.count, self.labels, self.opened = 1, 40, LABELS.numpy().copy(), {}

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.opened.setdefault(row, INPUTS[row]) * self.level, self.labels[row]

    def damp(self):
        self.opened.update({row: sample / 2 for row, sample in self.opened.items()})


def subset():
    return Subset(TensorDataset(INPUTS, LABELS.clone()), range(40))


CHANGES = {
    "a level": (Levels, lambda data: setattr(data, "level", data.level + 1)),
    "the length": (Levels, lambda data: setattr(data, "count", data.count + 10)),
    "pseudo-labels": (Levels, lambda data: np.put(data.labels, range(9), (data.labels[:9] + 1) % 3)),
    "a Subset's indices": (subset, lambda data: setattr(data, "indices", [row + 5 for row in data.indices][:-10])),
    "a tensor in a Subset": (subset, lambda data: data.dataset.tensors[1].add_(1).remainder_(3)),
}


def changing(make, change, seen):
    class Change(dt.Hook):
        def pre_epoch(self, trainer):
            if trainer.epoch:
                change(trainer.estimator.set)

        def post_step(self, trainer):
            seen.setdefault(trainer.epoch, set()).update(
                zip(trainer.batch[0][:, 0].tolist(), trainer.batch[1].tolist(), strict=True)
            )

    class Changing(hooked(Plain, Change())):
        def build_data(self):
            self.set = make()
            return dt.data.Data(self.set)

    return Changing


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", CHANGES)
def test_each_epoch_reads_the_set_as_a_hook_has_left_it(kind, workers):
    (make, change), seen = CHANGES[kind], {}
    unbroken, data = dt.train(changing(make, change, seen), num_workers=workers), make()
    for epoch in range(3):
        assert seen[epoch] == {(float(data[row][0][0]), int(data[row][1])) for row in range(len(data))}
        change(data)
    app = changing(make, change, {})
    dt.train(hooked(app, stop_at(6)), model_dir="run", num_workers=workers)
    assert_same(dt.train(app, model_dir="run"), unbroken)
    assert_same(dt.train(hooked(app, by_hand(2, "save"), by_hand(6, "rollback 2")), keep=9), unbroken)


@pytest.mark.parametrize("edit", [lambda data: data.opened.update(enumerate(-INPUTS)), lambda data: data.damp()])
def test_a_hooks_edit_to_a_cache_is_resumed(edit):
    app = changing(Levels, edit, {})
    dt.train(hooked(app, stop_at(6)), model_dir="run")
    assert_same(dt.train(app, model_dir="run"), dt.train(app))


def test_what_reading_leaves_in_a_set_is_not_state():
    report = dt.Trainer(changing(*CHANGES["a level"], {})).check()
    assert "It restores data.train.level." in str(report)


class Mining(Plain):
    def build_data(self):
        self.hardness = torch.ones(60, dtype=torch.float64)
        rows = TensorDataset(INPUTS, LABELS, torch.arange(60))
        return dt.data.Data(DataLoader(rows, 10, sampler=WeightedRandomSampler(self.hardness, 60)))

    def step(self, batch):
        losses = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1], reduction="none")
        self.hardness[batch[2].cpu()] = losses.detach().cpu() ** 4
        return losses.mean()


def test_a_resumed_epoch_keeps_its_order_though_steps_have_changed_the_sampler():
    dt.train(hooked(Mining, stop_at(9)), model_dir="run")
    assert_same(dt.train(Mining, model_dir="run"), dt.train(Mining))
