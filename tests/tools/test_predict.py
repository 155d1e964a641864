import csv
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.commands import exit_status
from support.estimators import Plain, points
from support.repository import ROOT
from torch import nn

import dtrain as dt
from dtrain.data.sets import csv_file
from dtrain.utils.spreadsheet import escape_csv_formula

pytestmark = pytest.mark.quick

Tabular = runpy.run_path(ROOT / "apps/tabular.py")["TabularEstimator"]
Mnist = runpy.run_path(ROOT / "apps/mnist.py")["MnistEstimator"]
PENGUINS = ROOT / "configs/penguins.csv"


def rows(path, delimiter=","):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def column(table, name, kind=str):
    return np.array([kind(row[name]) for row in table])


@pytest.fixture(scope="module")
def species(tmp_path_factory):
    """A run whose training file is gone."""
    folder = tmp_path_factory.mktemp("species")
    table = shutil.copy(PENGUINS, folder)
    dt.train(Tabular, ROOT / "configs/tabular.ini", table=table, model_dir=folder / "run", max_ep=2, valid_size=50)
    Path(table).unlink()
    return dt.Trainer(Tabular, model_dir=folder / "run")


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    trainer = dt.Trainer(Mnist, model_name="mlp", max_steps=30, lr_initial=0.05, work_dir=tmp_path_factory.mktemp("d"))
    trainer.train()
    return trainer


def test_accuracy_from_the_file_equals_validates(digits):
    found = rows(digits.predict())
    assert column(found, "index", int).tolist() == list(range(2000))
    assert (column(found, "label") == column(found, "target")).mean() == digits.validate()["top1"]


def test_a_tables_held_out_rows_give_validates_error_in_the_targets_units():
    trainer = dt.Trainer(Tabular, ROOT / "configs/tabular_regression.ini", table=PENGUINS, max_ep=2)
    trainer.train()
    found = rows(trainer.predict())
    errors = column(found, "prediction", float) - column(found, "body_mass_g", float)
    assert abs(errors).mean() == pytest.approx(trainer.validate()["mae"])
    with pytest.raises(dt.ConfigError, match="would replace the input"):
        dt.Trainer(Tabular, model_dir=trainer.run_dir, table=shutil.copy(PENGUINS, "p.csv")).predict(PENGUINS, "p.csv")


def test_a_table_keeps_its_rows_and_columns_and_needs_only_the_run(species, monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 4096)
    assert exit_status(Tabular, "predict", "--model_dir", species.run_dir, "--input", PENGUINS, "--output", "o/p") == 0
    found, source = rows("o/p"), rows(PENGUINS)
    assert [{name: row[name] for name in source[0]} for row in found] == source
    names = np.array(["Adelie", "Chinstrap", "Gentoo"])
    scores = np.stack([column(found, f"score_{name}", float) for name in names], 1)
    np.testing.assert_allclose(scores.sum(1), 1, atol=1e-6)
    assert (column(found, "label") == names[scores.argmax(1)]).all()
    assert (column(found, "score", float) == scores.max(1)).all()
    assert (column(found, "label") == column(found, "species")).mean() > 0.75


def test_a_european_file_gives_the_same_answers_in_its_own_form(species):
    Path("e.csv").write_text(PENGUINS.read_text().replace(",", ";").replace(".", ","))
    plain, european = species.predict(PENGUINS, "a.csv"), species.predict("e.csv", "b.csv")
    assert european.read_text() == plain.read_text().replace(",", ";").replace(".", ",")


def test_added_columns_do_not_clash_and_formulas_stay_text(species):
    header, first = PENGUINS.read_text().splitlines()[:2]
    Path("in.csv").write_text(f'{header},Label,=A1,change,note\n{first},@SUM(A1),-2+3,-1.5e-3," two\nlines"\n')
    (row,) = rows(species.predict("in.csv"))
    assert [row[name] for name in ("Label", "'=A1", "change", "note")] == [
        "'@SUM(A1)",
        "'-2+3",
        "-1.5e-3",
        " two\nlines",
    ]
    assert "model_label" in row and "model_score" in row and "label" not in row


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from("=+-@"), st.sampled_from(["A1", "1+1", "f()"]))
def test_numbers_stay_numbers(number, sign, formula):
    assert escape_csv_formula(str(number)) == str(number)
    assert escape_csv_formula(sign + formula) == f"'{sign}{formula}"
    assert escape_csv_formula(f"-{abs(number)}*{formula}").startswith("'")


def test_a_late_fault_leaves_the_old_output(species, monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 4096)
    Path("in.csv").write_text(PENGUINS.read_text() + "Adelie,Dream,long,1,1,1,male,2007\n")
    old = species.predict(PENGUINS, "out.csv").read_text()
    with pytest.raises(dt.ConfigError, match="row 346, column bill_length_mm"):
        species.predict("in.csv", "out.csv")
    assert Path("out.csv").read_text() == old
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("in.csv", "link.csv", "would replace the input"),
        ("in.csv", ".", "is a folder"),
        ("in.csv", "in.csv/out.csv", "Choose a folder"),
        ("absent.csv", "out.csv", "no such file"),
        ("lacking.csv", "out.csv", "no column is named island"),
        ("empty.csv", "out.csv", "no rows"),
    ],
)
def test_mistakes_are_refused(species, source, output, message):
    text = PENGUINS.read_text()
    for name, content in {"in": text, "lacking": text.replace("island", "x"), "empty": text.split()[0]}.items():
        Path(f"{name}.csv").write_text(content)
    Path("link.csv").symlink_to("in.csv")
    with pytest.raises(dt.ConfigError, match=message):
        species.predict(source, output)
    assert Path("in.csv").read_text() == text


def test_image_files_give_the_test_splits_answers(digits):
    Path("pictures").mkdir()
    for index, pixels in enumerate(dt.data.Mnist().test.tensors[0][:70]):
        Image.fromarray(pixels[0].numpy()).save(f"pictures/{index:02}.png")
    Path("pictures/list.csv").write_text("id,File\n" + "".join(f"{i},{i:02}.png\n" for i in reversed(range(70))))
    expected, folder = rows(digits.predict())[:70], rows(digits.predict("pictures"))
    assert folder[3]["path"] == "pictures/03.png"
    for found in (folder, rows(digits.predict("pictures/list.csv"))[::-1]):
        assert (column(found, "label") == column(expected, "label")).all()
        np.testing.assert_allclose(column(found, "score", float), column(expected, "score", float), atol=1e-5)
    Path("pictures/05.png").unlink()
    with pytest.raises(dt.ConfigError, match=r"row 66, column File: '05\.png' is not a file"):
        digits.predict("pictures/list.csv")


PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 5, 3), dtype=np.uint8)


def trained_on_pictures(as_input):
    """A trainer whose samples are the files 0.png to 3.png, in the form that `as_input` gives them."""
    Path("pictures").mkdir()
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"pictures/{number}.png")

    def invert(image):
        pixels = np.asarray(read_picture(image) if isinstance(image, str) else image).copy()
        return 1 - torch.from_numpy(pixels).flatten()[:20] / 255

    class Pictures(dt.Estimator):
        def build_data(self):
            samples = [(as_input(f"pictures/{number}.png"), torch.ones(1)) for number in range(4)]
            about = {"kind": "image", "shape": [3, 6, 5]}
            return dt.data.Data(samples, samples, transform=invert, valid_transform=invert, about=about)

        def build_model(self):
            return nn.Linear(20, 1)

        def build_criterion(self):
            return nn.MSELoss()

    trainer = dt.Trainer(Pictures, max_ep=1)
    trainer.train()
    return trainer


def read_picture(path):
    with Image.open(path) as image:
        return image.copy()


IMAGE_FORMS = {
    "path": str,
    "PIL": read_picture,
    "PIL of many sizes": lambda path: read_picture(path).crop((0, 0, 5, 6 - int(path[-5]))),
    "array": lambda path: np.array(read_picture(path)),
    "grey array": lambda path: np.array(read_picture(path).convert("L")),
    "tensor": lambda path: torch.from_numpy(np.array(read_picture(path))).permute(2, 0, 1),
}


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_image_files_go_through_valid_transform(form):
    trainer = trained_on_pictures(IMAGE_FORMS[form])
    predictions = [float(row["prediction"]) for row in rows(trainer.predict("pictures"))]
    assert predictions == pytest.approx(trainer.predict("valid").flatten().tolist(), abs=1e-5)


def test_image_files_are_refused_if_valid_transform_takes_floats():
    trainer = trained_on_pictures(lambda path: np.array(read_picture(path), np.float32))
    with pytest.raises(dt.ConfigError, match="valid_transform, and that takes pixels of float32"):
        trainer.predict("pictures")


@pytest.mark.parametrize("normalize", [None, dt.data.Normalize(0.5, 0.01)])
def test_image_files_are_refused_if_the_samples_were_scaled_beforehand(normalize):
    class Scaled(dt.ClassEstimator):
        def build_data(self):
            samples = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.arange(4) % 2
            return dt.data.Data(samples, normalize=normalize, about={"kind": "image", "shape": [3, 6, 5]})

        def build_model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(90, 2))

    trainer = dt.Trainer(Scaled, max_ep=1)
    trainer.train()
    Image.fromarray(PIXELS[0]).save("a.png")
    with pytest.raises(dt.ConfigError, match="pixels reach only about"):
        trainer.predict("a.png")


def test_one_logit_and_a_test_split_without_targets():
    class Binary(dt.Estimator):
        def build_data(self):
            x, y = points(40)
            return dt.data.Data((x, (y[:, None] > 0).float()), test=x[:7])

        def build_model(self):
            return nn.Linear(6, 1)

        def build_criterion(self):
            return nn.BCEWithLogitsLoss()

    trainer = dt.Trainer(Binary, max_ep=1, device="cpu")
    expected = trainer.train().model(points(40)[0][:7])[:, 0].sigmoid().detach().numpy()
    found = rows(trainer.predict(checkpoint="latest"))
    np.testing.assert_allclose(column(found, "score_1", float), expected, atol=1e-6)
    assert (column(found, "label", int) == (expected > 0.5)).all()


def test_data_with_nothing_to_predict_from_is_refused():
    trainer = dt.Trainer(Plain, max_ep=1)
    trainer.train()
    with pytest.raises(dt.ConfigError, match="no test split"):
        trainer.predict()
    with pytest.raises(dt.ConfigError, match="cannot read files"):
        trainer.predict(PENGUINS)


def test_an_output_of_several_dimensions_is_flattened_unless_it_is_large():
    def trained(*shape):
        class Forecast(dt.Estimator):
            def build_data(self):
                x, _ = points(20)
                return dt.data.Data((x, x.new_zeros(20, *shape)), test=x[:7])

            def build_model(self):
                return nn.Sequential(nn.Linear(6, shape[0] * shape[1]), nn.Unflatten(1, shape))

            def build_criterion(self):
                return nn.MSELoss()

        (trainer := dt.Trainer(Forecast, max_steps=1)).train()
        return trainer

    found = rows((trainer := trained(8, 3)).predict())
    assert len(found[0]) == 1 + 24
    np.testing.assert_allclose(column(found, "prediction_5_2", float), trainer.predict("test")[:, 5, 2], rtol=1e-6)
    with pytest.raises(dt.ConfigError, match=r'up to 1,000 numbers.*\[7, 40, 30\].*\.predict\("test"\)'):
        trained(40, 30).predict()
