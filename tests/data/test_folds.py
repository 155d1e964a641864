"""Cross-validation: what each fold trains and validates on."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.estimators import Plain, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, WeightedRandomSampler

import dtrain as dt
from dtrain.data.folds import Fold, choose_held_out, find_labels

pytestmark = pytest.mark.quick

X, Y = points(47, 0, torch.float64)


class Rows(Dataset):
    def __init__(self, x=X, y=Y):
        self.x, self.y, self.epoch = x, y, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.01 * self.epoch, int(self.y[index])


SOURCES = {
    "tensors": lambda x, y: (x, y),
    "a TensorDataset": TensorDataset,
    "a Subset": lambda x, y: Subset(TensorDataset(x.flip(0), y.flip(0)), range(len(x) - 1, -1, -1)),
    "a Dataset": Rows,
    "a list": lambda x, y: list(zip(x, y, strict=True)),
    "a DataLoader": lambda x, y: DataLoader(Rows(x, y), 10, shuffle=True),
}


def app_of(*splits, **options):
    class App(Plain):
        def build_data(self):
            return dt.data.Data(*splits, **options)

    return App


def trained(app, **settings):
    trainer = dt.Trainer(app, **{"max_ep": 2} | settings)
    return trainer.train(), trainer.estimator.data


@pytest.mark.parametrize("kind", SOURCES)
def test_folds_equal_a_loop_by_hand_over_the_same_splits(kind):
    make = SOURCES[kind]
    times_held_out = np.zeros(len(X), int)
    for fold in range(3):
        result, data = trained(app_of(make(X, Y)), folds=3, fold=fold, random_seed=fold)
        held = torch.from_numpy(data.held_out.mask)
        by_hand, _ = trained(app_of(make(X[~held], Y[~held]), make(X[held], Y[held])), random_seed=fold)
        assert_same(result, by_hand)
        assert result.valid == pytest.approx(by_hand.valid, rel=1e-12)
        assert (Y[held].bincount() - Y.bincount() / 3).abs().max() < 1
        times_held_out += held.numpy()
    assert (times_held_out == 1).all()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=5), st.integers(2, 5), st.booleans())
def test_each_sample_and_each_group_is_in_one_fold_and_no_fold_is_empty(samples, total, grouped):
    labels, groups = np.array(samples).T
    total = min(total, len(set(groups))) if grouped else total
    masks = [
        choose_held_out(Fold(n, total), len(labels), labels, groups if grouped else None).mask for n in range(total)
    ]
    assert (np.sum(masks, 0) == 1).all() and all(mask.any() for mask in masks)
    for mask in masks:
        if grouped:
            assert not set(groups[mask]) & set(groups[~mask])
        else:
            assert abs(mask.sum() - len(mask) / total) < 1
            assert (abs(np.bincount(labels[mask], minlength=4) - np.bincount(labels, minlength=4) / total) < 1).all()


def test_groups_are_spread_by_their_classes():
    groups = np.repeat(np.arange(30), 4)
    for number in range(3):
        mask = choose_held_out(Fold(number, 3), 120, groups < 3, groups).mask
        assert (mask.sum(), (groups[mask] < 3).sum()) == (40, 4)


def test_a_run_keeps_named_groups_together_and_says_how_it_divides(capsys):
    patients = [f"patient {index % 7}" for index in range(len(X))]
    _, data = trained(app_of((X, Y), groups=patients), folds=3, fold=1)
    held = data.held_out.mask
    assert not set(np.array(patients)[held]) & set(np.array(patients)[~held])
    assert "fold 1 of 3, stratified, by group" in capsys.readouterr().out
    trained(app_of((X, Y), stratify=False), folds=3)
    assert "fold 0 of 3, not stratified" in capsys.readouterr().out


def test_augmentation_inside_the_dataset_is_warned_of_and_a_transform_is_not(capsys):
    def jitter(x):
        return x + torch.rand_like(x)

    class Jittered(Rows):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return jitter(x), y

    trained(app_of(Rows(), transform=jitter), folds=3)
    assert "augmented" not in "".join(capsys.readouterr())
    trained(app_of(DataLoader(Jittered(), 10)), folds=3)
    assert "".join(capsys.readouterr()).count("validated on augmented samples") == 1


def test_labels_are_found_where_each_target_is_one_whole_number():
    for source in ({"x": X, "labels": Y}, (X.numpy(), Y.float()[:, None].numpy()), [{"y": float(y)} for y in Y]):
        assert find_labels(source).tolist() == Y.tolist()
    for source in (X, (X, X[:, 0]), (X, Y.expand(2, -1).T), [(x, "a") for x in X], [(x, x) for x in X], list(X)):
        assert find_labels(source) is None


def test_the_datas_own_validation_set_is_scored_too_and_limits_stay_within_the_fold():
    own = points(21, 1, torch.float64)
    result, data = trained(app_of((X, Y), own), folds=4, fold=3, limit_train=12, limit_valid=5)
    assert result.valid.keys() == {"loss", "top1", "valid/loss", "valid/top1"}
    held = data.held_out.mask
    assert held[data.valid.ordering(0)].tolist() == [True] * 5 and held[data.train.ordering(1)].tolist() == [False] * 12


def test_one_data_serves_fit_for_each_fold_and_then_whole():
    data = dt.data.Data((X, Y))
    model = nn.Linear(6, 3).double()
    for settings, samples in (({"folds": 2, "fold": 0}, 23), ({"folds": 2, "fold": 1}, 24), ({}, 47)):
        result = dt.fit(model, data, max_steps=1, **settings)
        assert data.train.num_total == samples and bool(result.valid) == bool(settings)


def test_a_fold_resumes_exactly_and_cannot_become_another():
    app = app_of(Rows())
    dt.train(hooked(app, stop_at(6)), folds=3, fold=1, model_dir="run", name="app")
    with pytest.raises(dt.ConfigError, match="fold = 2: the run in run has 1"):
        dt.train(app, fold=2, model_dir="run")
    assert_same(dt.train(app, model_dir="run"), dt.train(app, folds=3, fold=1))


def test_a_fork_cannot_validate_on_what_its_parent_has_trained_on():
    app = app_of((X, Y))
    parent = dt.train(app, folds=3, fold=1, max_ep=1).run_dir
    assert dt.train(app, fork_from=parent, max_ep=2).step == 6
    with pytest.raises(dt.ConfigError, match="has trained on"):
        dt.train(app, fork_from=parent, fold=2, max_ep=2)
    first = dt.train(app, folds=3, max_ep=1).run_dir
    assert dt.train(app, fork_from=first, fold=0, max_ep=2).step == 6


@pytest.mark.parametrize("kind", ["tensors", "a Dataset", "a table"])
@pytest.mark.parametrize("start", ["fork_from", "init_from"])
def test_a_fold_starts_from_a_run_on_other_data_and_not_from_one_on_all_of_its_own(kind, start):
    if kind == "a table":
        own, other = table_app(write_table("own.csv", TABLE)), table_app(write_table("other.csv", TABLE[:-1]))
    else:
        own, other = app_of(SOURCES[kind](X, Y)), app_of(SOURCES[kind](-X, Y))
    parent = dt.train(own, max_ep=1, limit_train=30).run_dir
    with pytest.raises(dt.ConfigError, match="has trained on"):
        dt.train(own, folds=3, max_ep=2, **{start: parent})
    assert dt.train(other, folds=3, max_ep=2, **{start: parent}).state == "finished"


def test_weights_from_another_fold_are_taken_only_as_a_file_and_with_a_warning(capsys):
    app = app_of((X, Y))
    parent = dt.train(app, folds=3, fold=1, max_ep=1).run_dir
    with pytest.raises(dt.ConfigError, match="has trained on"):
        dt.train(app, init_from=parent, folds=3, fold=2)
    dt.train(app, init_from=parent, folds=3, fold=1, max_ep=1)
    assert "have trained on" not in capsys.readouterr().err
    dt.train(app, init_from=parent / "model_best.pt", folds=3, fold=2, max_ep=1)
    assert "have trained on" in capsys.readouterr().err


@pytest.mark.parametrize("names", [("fold",), ("folds",), ("fold", "folds")])
def test_an_app_that_declares_these_settings_divides_its_data_itself(names):
    declared = dict.fromkeys(names, 2) | {"__annotations__": dict.fromkeys(names, int), "__module__": __name__}
    app = type("Own", (Plain,), {"Settings": type("Settings", (Plain.Settings,), declared)})
    assert_same(dt.train(app, **dict.fromkeys(names, 7)), dt.train(Plain))
    if names == ("fold",):
        with pytest.raises(dt.ConfigError, match="the app has a fold of its own"):
            dt.train(app, folds=3)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    ("app", "settings", "words"),
    [
        (Plain, {"fold": 1}, "Give folds too"),
        (Plain, {"folds": 3, "fold": 3}, "from 0 to 2"),
        (Plain, {"folds": 1}, "folds = 1"),
        (Plain, {"folds": 54}, "only 53 samples"),
        (app_of((X, Y), groups=Y), {"folds": 4}, "only 3 groups"),
        (app_of((X, Y), groups=Y[:5]), {"folds": 2}, "one value for each of the 47"),
        (app_of(Stream()), {"folds": 2}, "can be indexed"),
        (app_of(dt.data.Mix([(X, Y), (X, Y)])), {"folds": 2}, "can be indexed"),
        (app_of(DataLoader(Rows(), 5, sampler=WeightedRandomSampler([1] * 47, 47))), {"folds": 2}, "can be indexed"),
    ],
)
def test_mistakes_are_named(app, settings, words):
    with pytest.raises(dt.ConfigError, match=words):
        dt.train(app, **settings)


def write_table(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("size", "colour", "site", "kind"), *rows])
    return name


TABLE = [
    (float(x[0] * 10 + 50), "rgb"[i % 3], f"site {i % 8}", "abc"[y]) for i, (x, y) in enumerate(zip(X, Y, strict=True))
]


def table_app(table, **options):
    class App(Plain):
        def build_data(self):
            return dt.data.Csv(table, "kind", **options)

        def build_model(self):
            return nn.Linear(self.data.about.shape[0], 3)

    return App


def test_a_tables_scaling_is_fitted_on_each_folds_training_rows():
    table = write_table("all.csv", TABLE)
    for fold in range(3):
        result, data = trained(table_app(table, group_column="site"), folds=3, fold=fold)
        train, valid = (
            [row for row, held in zip(TABLE, data.held_out.mask, strict=True) if held == side] for side in (0, 1)
        )
        assert not {row[2] for row in train} & {row[2] for row in valid}
        assert data.about.mean[0] == pytest.approx(np.mean([row[0] for row in train]))
        files = {"table": write_table(f"train{fold}.csv", train), "valid_table": write_table(f"valid{fold}.csv", valid)}
        by_hand, _ = trained(table_app(**files, ignore="site"))
        assert_same(result, by_hand)
        assert result.valid == by_hand.valid


def test_a_table_holds_out_whole_groups_also_without_folds():
    data = dt.data.Csv(write_table("all.csv", TABLE), "kind", group_column="site", valid_fraction=0.25)
    sites = data.test_rows.column("site").texts.to_pylist()
    assert len(set(sites)) == 2 and len(sites) == sum(row[2] in sites for row in TABLE)


def test_a_tables_fold_resumes_exactly_and_scores_its_valid_table_too(capsys):
    app = table_app(write_table("all.csv", TABLE), valid_table=write_table("valid.csv", TABLE[:9]))
    dt.train(hooked(app, stop_at(6)), folds=3, fold=1, model_dir="run", name="app")
    resumed = dt.train(app, model_dir="run")
    assert_same(resumed, dt.train(app, folds=3, fold=1))
    assert "valid/top1" in resumed.valid and not capsys.readouterr().err
