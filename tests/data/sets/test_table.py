import csv
import io
import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dtrain as dt
from dtrain.data.sets import csv_file, features, table
from dtrain.data.sets.csv_file import CsvFile

CLEAN = "town,area,new,kind\nZürich,1250.5,true,flat\nBern,80,false,house\nBern,-0.25,true,flat\nZürich,,false,house\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def written(content, name="t.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(content, target="kind", **options):
    return dt.data.Csv(written(content), target, **{"valid_fraction": 0} | options)


def numbered(count):
    return "x,kind\n" + "".join(f"{i * i},{'ab'[i % 4 == 0]}\n" for i in range(count))


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "dtrain")
    return caplog


def test_numbers_gaps_and_texts_become_inputs():
    data = read(CLEAN)
    mean = (1250.5 + 80 - 0.25) / 3
    assert data.about.inputs == ["town=Bern", "town=Zürich", "area", "area is missing", "new=false", "new=true"]
    expected = [[0, 1, 1250.5, 0, 0, 1], [1, 0, 80, 0, 1, 0], [1, 0, -0.25, 0, 0, 1], [0, 1, mean, 1, 1, 0]]
    assert torch.equal(data.train.tensors[0], torch.tensor(expected))
    assert [data.classes[label] for label in data.train.tensors[1]] == ["flat", "house", "flat", "house"]
    assert json.loads(json.dumps(data.about, allow_nan=False)) == data.about


SAME = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "semicolons": EUROPEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "points between thousands": EUROPEAN.replace("1250", "1.250"),
    "spaces between thousands": EUROPEAN.replace("1250", "1\u202f250"),
    "commas between thousands": CLEAN.replace("1250.5", '"1,250.50"'),
    "title": '"Homes,\nby kind",,,\nkind\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\nBern", "\n\n,,,\n , ,,\nBern") + ",,,\n",
    "empty column": CLEAN.replace("\n", ",\n"),
    "row numbers": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "repeated header": CLEAN.replace("\nBern,80", "\ntown,area,new,kind\nBern,80"),
    "footnote": CLEAN + "Source: the land registry,,,\n",
    "capitals": CLEAN.replace("true", "TRUE").replace("kind", "Kind"),
    "other spellings": CLEAN.replace("80", "8.0E+01").replace("-0", "\u2212").replace(",,", ",#N/A,"),
    "lines of spaces": CLEAN.replace("\nBern", "\n  \n\t\nBern") + " ",
    "lines of spaces, from Windows": CLEAN.replace("\nBern", "\n\u00a0\nBern").replace("\n", "\r\n"),
    "typed by hand": CLEAN.replace("Bern,-0.25,true,flat", "BERN\u200b,-0.25,true,Flat."),
    "decomposed accent": CLEAN.replace("ü", "u\u0308", 1),
}


@pytest.mark.parametrize("name", SAME)
def test_a_spreadsheets_file_reads_as_the_clean_one(name):
    clean, saved = read(CLEAN), read(SAME[name])
    assert saved.about == clean.about
    torch.testing.assert_close(saved.train.tensors, clean.train.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_until_it_is_named(encoding):
    with pytest.raises(dt.ConfigError, match=r"not utf-8 text.*set encoding"):
        read(CLEAN.encode(encoding))
    assert read(CLEAN.encode(encoding), encoding=encoding).about == read(CLEAN).about


REFUSED = [
    *(
        (CLEAN.replace("80", cell), "row 3, column area: .* is not a number")
        for cell in ("8O", "$80", "80%", "(80)", "inf", "#DIV/0!", "2024-01-02", "8 0", "0x50")
    ),
    (CLEAN.replace("80", "1e39"), "row 3, column area: '1e39' is beyond the limit"),
    (CLEAN.replace("80", '"8,5"'), "row 3, column area: '8,5' needs a decimal mark"),
    ("Title\n\n" + CLEAN.replace("\nBern,80", "\n,,,\n\nBern,8O"), "row 7, column area"),
    (CLEAN.replace("80,", ""), "row 3: .* has 3 cells, and the header has 4"),
    ('"Two\nlines"\n' + CLEAN.replace("80,", ""), "row 4: .* has 3 cells"),
    (CLEAN.encode("cp1252"), "row 2: this is not utf-8 text"),
    (CLEAN.replace("80", "8,0"), "row 3: .* has 5 cells"),
    (CLEAN.replace("house", '"house', 1), "row 3, column kind: .* Close its quote"),
    (CLEAN.replace("Bern", '"'), "row 3, column town: .* Close its quote"),
    (CLEAN + "Total,1330.25,,flat\n", "row 6, column town: 'Total'"),
    (CLEAN.replace("new", "Area"), "2 columns are named"),
    (CLEAN.replace("kind", "kinds"), "no column is named kind.*Did you mean kinds"),
    (CLEAN.partition("\n")[2], "needs a row of column names"),
    (CLEAN.replace("house", "flat"), "two classes or more"),
    ("x,kind\n,a\n", "no row with both"),
    ("x,kind\n", "no rows"),
    ("kind\na\nb\n", "no column to learn kind from"),
    ("", "no column is named kind"),
    ("x,kind\n" + "".join(f"{i % 3},{i}.5\n" for i in range(50)), "task = regression"),
    ("x,kind\n" + "".join(f"name{i},{i % 2}\n" for i in range(50)), "column x: 'name0' is one of 50.*ignore"),
    ("x,kind\n1,a\n" + "2" * 3 * csv_file.BLOCK_BYTES + ",b\n", "over the limit"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_file_in_doubt_is_refused_with_the_place(content, message):
    with pytest.raises(dt.ConfigError, match=rf"^t\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(("cell", "as_point", "as_comma"), [("1.250", 1.25, 1250), ("1,250", 1250, 1.25)])
def test_an_ambiguous_number_needs_the_decimal_mark(cell, as_point, as_comma):
    content = f"x;kind\n{cell};a\n2;b\n"
    with pytest.raises(dt.ConfigError, match=r"row 2, column x.*Set decimal"):
        read(content)
    assert [read(content, decimal=mark).train.tensors[0][0, 0] for mark in ".,"] == [as_point, as_comma]


def test_rows_keep_their_numbers_across_blocks(monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_BYTES", 64)
    lines = ["x,y", *("" if row % 7 < 2 else f"{row},0" for row in range(2, 200))]
    block = CsvFile(written("\n".join(lines)), ["x"]).read_all()
    assert block.rows.tolist() == block.column("x").numbers().tolist() == [r for r in range(2, 200) if r % 7 > 1]


@pytest.mark.parametrize(("module", "limit"), [(table, "MAX_BYTES"), (features, "MAX_NUMBERS")])
def test_a_table_past_a_limit_is_refused(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 20)
    with pytest.raises(dt.ConfigError, match="over the limit of 20"):
        read(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "Bern,3,true,NA\n", "left out: 1, from row 6"),
        (CLEAN + "bern,3,true,FLAT\n", "column town: read 'bern' as 'Bern'"),
        ("gene,kind\nAA,x\nAa,y\n", "row 3, column gene: 'Aa' counts as another value than 'AA'"),
        (numbered(70) + "1,**a**\n", "row 72, column kind: '**a**' is a class of this row alone"),
        (CLEAN.replace("town", ""), "column 1 has no name"),
        ("id,kind\n" + "".join(f"{i},{i // 20}\n" for i in range(40)), "column id seems to count the rows"),
    ],
)
def test_what_is_left_out_or_looks_wrong_is_said(warnings, content, message):
    read(content)
    assert message in warnings.text


def test_ignore_and_categorical_name_columns():
    data = read("zip,day,kind\n10,2024-01-02,a\n9,2024-01-03,b\n", ignore=["Day"], categorical="zip, day")
    assert data.about.inputs == ["zip=9", "zip=10"]
    with pytest.raises(dt.ConfigError, match="Did you mean area"):
        read(CLEAN, ignore=["aera"])


def test_the_hold_out_is_seeded_and_plays_no_part_in_scaling():
    data, again, other = (read(numbered(100), valid_fraction=0.2, random_seed=seed) for seed in (1, 1, 2))
    train, valid = data.train.tensors[0][:, 0].double(), data.valid.tensors[0][:, 0]
    assert sorted([*train.tolist(), *valid.tolist()]) == [i * i for i in range(100)]
    assert data.valid.tensors[1].bincount().tolist() == [15, 5]
    assert data.about.mean + data.about.std == pytest.approx([train.mean().item(), train.std(correction=0).item()])
    assert again.about == data.about != other.about


def test_a_validation_file_is_read_by_the_training_files_description(warnings):
    other = written("kind;new;extra;area;town\nhouse;TRUE;x;2,5;Genf\n", "v.csv")
    data = read(CLEAN, valid_table=other, valid_fraction=0.5)
    assert data.about == read(CLEAN).about
    assert [tensor.tolist() for tensor in data.valid.tensors] == [[[0, 0, 2.5, 0, 0, 1]], [1]]
    assert "v.csv, row 2, column town: 'Genf' is in no training row" in warnings.text
    with pytest.raises(dt.ConfigError, match=r"v\.csv, row 3, column kind: 'hut' is not among"):
        read(CLEAN, valid_table=written(CLEAN.replace("house", "hut"), "v.csv"))


def test_regression_targets_keep_their_units_and_a_constant_is_not_scaled():
    data = read("x,y\n0.1,1000\n0.1,3000\n0.1,2000\n", "y", task="regression")
    assert data.train.tensors[1].tolist() == [[1000], [3000], [2000]]
    assert data.about.target == {"name": "y", "mean": 2000, "std": pytest.approx(np.std([1000, 2000, 3000]))}
    assert data.about.std == [1]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.floats(0, 0.99), st.integers(0, 9))
def test_every_class_gives_its_share_and_keeps_a_training_row(labels, fraction, seed):
    groups = np.unique(labels, return_inverse=True)[1]
    sizes, held = np.bincount(groups), np.bincount(groups, table.hold_out(groups, fraction, seed))
    assert (held < sizes).all()
    assert (abs(held - sizes * fraction) <= 1).all()


@given(st.lists(st.floats(-1e9, 1e9), max_size=8), st.sampled_from([",.", ".,", " ,", "'."]), st.sampled_from(",;\t|"))
def test_numbers_read_back_in_any_convention(values, marks, delimiter):
    texts = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in [0.5, *values]]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([["x", "y"], *([text, "a"] for text in texts)])
    found = CsvFile(written(file.getvalue()), ["x"]).read_all().column("x").numbers()
    assert found.tolist() == [float(f"{value:.2f}") for value in [0.5, *values]]


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.sampled_from(list(',;"\n\r .-1e\0\xff'))), max_size=4))
def test_a_damaged_file_gives_finite_inputs_or_a_message(edits):
    content = bytearray(CLEAN.encode())
    for place, character in edits:
        content.insert(place, ord(character))
    try:
        data = read(bytes(content))
    except dt.ConfigError as error:
        assert str(error).startswith("t.csv")
    else:
        assert data.train.peek()[0].isfinite().all()


def test_a_seldom_spelling_of_a_code_is_merged_also_in_another_file():
    valid = written("x,kind\n1,B\n2,A\n", "valid.csv")
    data = read(numbered(40) + "5,A\n", valid_table=valid)
    assert (data.classes, data.train.tensors[1][-1], data.valid.tensors[1].tolist()) == (["a", "b"], 0, [1, 0])


def column_of(values):
    return "x,other,kind\n" + "".join(f"{value},1,{'ab'[row % 2]}\n" for row, value in enumerate(values))


@pytest.mark.parametrize(("base", "unit"), [(1.7e12, 1), (-1.7e12, 8), (1.7e9, 1), (48.25, 2**-20), (5, 1)])
def test_large_numbers_that_differ_little_keep_their_differences(base, unit):
    steps = np.array([0, 7, 3, 20, 11, 12])
    data = read(column_of([*(base + unit * steps), ""]))
    expected = torch.tensor([*(steps - steps.mean()) / steps.std(), 0], dtype=torch.float32)
    torch.testing.assert_close(data.normalize(data.train.tensors[0])[:, 0], expected, atol=1e-4, rtol=0)
    # What predict does, from what the run has stored.
    again = features.encode(CsvFile("t.csv", ["x"]).read_all(), json.loads(json.dumps(data.about.columns)), set())
    assert torch.equal(torch.from_numpy(again), data.train.tensors[0])


def test_an_inputs_name_says_what_was_subtracted():
    assert read(column_of([1700000000003, 1700000000009])).about.inputs == ["x - 1700000000000", "other"]


@pytest.mark.parametrize(
    ("values", "target", "cause"),
    [
        ([1700000000003, 1700000000009], "x", "Subtract 1700000000000 from the column"),
        ([10**18 + 1, 10**18 + 2], "kind", "only after 14 digits"),
        (["1e-50", "2e-50"], "kind", "Use a smaller unit"),
    ],
)
def test_differences_that_would_be_lost_are_refused(values, target, cause):
    with pytest.raises(dt.ConfigError, match=cause):
        read(column_of(values), target, task="regression" if target == "x" else "classification")
