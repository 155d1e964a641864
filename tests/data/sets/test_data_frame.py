"""A DataFrame is read as the CSV file that it would be saved as."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support.run_folders import assert_same
from torch import nn

import dtrain as dt


def guests(count=40, seed=0):
    draw = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Nights ": draw.integers(1, 9, count),
            "paid": draw.normal(100, 30, count).astype(np.float32),
            "share": draw.random(count) / 1e5,
            "room": pd.Categorical(draw.choice(["single", "suite, large", None], count)),
            "floor": pd.array(draw.choice([1, 2, None], count), "Int64"),
            "pets": draw.random(count) > 0.5,
            3: draw.choice(np.array(["a", " A", "NA", 5, None], object), count),
            "back": draw.choice([0.0, 1.0], count),
        },
        index=draw.permutation(count) + 100,
    )
    frame.loc[frame.index[3], ["paid", "back"]] = np.nan
    return frame


def saved(frame, name):
    frame.to_csv(name, index=False)
    return name


def app(table, **options):
    class App(dt.ClassEstimator):
        def build_data(self):
            return dt.data.Csv(table, "back", **options)

        def build_model(self):
            return nn.Linear(len(self.data.about.inputs), 2)

    return App


@pytest.mark.parametrize("options", [{}, {"task": "regression"}, {"categorical": "floor", "ignore": "3"}])
def test_its_samples_are_those_of_its_file(options):
    ours, theirs = (dt.data.Csv(table, "back", **options) for table in (guests(), saved(guests(), "t.csv")))
    assert ours.about == {**theirs.about, "name": "DataFrame"}
    for split in ("train", "valid", "test"):
        torch.testing.assert_close(list(getattr(ours, split)), list(getattr(theirs, split)), rtol=0, atol=0)


def test_training_validation_and_predictions_are_those_of_the_files():
    frames = [guests(seed=seed) for seed in range(4)]
    files = [saved(frame, f"{number}.csv") for number, frame in enumerate(frames)]
    outcomes = []
    for train, valid, test, new in (frames, files):
        trainer = dt.Trainer(app(train, valid_table=valid, test_table=test), max_ep=2)
        result = trainer.train()
        outcomes.append((result, result.valid, trainer.predict().read_text(), trainer.predict(new).read_text()))
    assert_same(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1:] == outcomes[1][1:]


def test_a_run_is_resumed_on_the_same_content_only():
    dt.train(app(guests()), model_dir="run", max_ep=1)
    assert dt.train(app(guests().reset_index(drop=True)), model_dir="run", max_ep=2).state == "finished"
    assert dt.train(app(saved(guests(), "t.csv")), model_dir="run", max_ep=3).state == "finished"
    changed = guests()
    changed.iloc[20, 0] += 1
    with pytest.raises(dt.ConfigError, match="holds other samples"):
        dt.train(app(changed), model_dir="run", max_ep=4)


def test_numbers_of_the_dtype_category_are_codes_and_not_amounts():
    frame = pd.DataFrame({"zip": pd.Categorical([10115, 80331, None] * 2), "age": range(6), "back": ["a", "b"] * 3})
    assert dt.data.Csv(frame, "back", valid_fraction=0).about.inputs == ["zip=10115", "zip=80331", "age"]


def test_floats_keep_their_value_beside_text_with_a_decimal_comma():
    frame = pd.DataFrame({"float": [1.234, 2.5], "text": ["1,5", "2,5"], "back": ["a", "b"]})
    data = dt.data.Csv(frame, "back", decimal=",", valid_fraction=0)
    assert data.about.mean == pytest.approx([1.867, 2])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pd.DataFrame({"x": [1, "2 kg", 3], "back": [0, 1, 0]}, list("abc")), "table, row b, column x: '2 kg' is not"),
        (guests().set_index("back"), "no column is named back.*reset_index"),
        (guests().rename(columns={"pets": "BACK"}), "2 columns are named back"),
        (guests().head(0), "has no rows"),
        (guests()["paid"], "table is a Series"),
    ],
)
def test_a_mistake_is_named(table, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.data.Csv(table, "back", valid_fraction=0)


def test_as_a_split_it_is_pointed_to_csv():
    with pytest.raises(dt.ConfigError, match=r"use dt\.data\.Csv"):
        dt.fit(nn.Linear(2, 2), guests())
    assert not list(Path().glob("runs/*/checkpoints/step-*"))
