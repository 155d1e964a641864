import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dtrain as dt
from dtrain.config import ini, values

pytestmark = pytest.mark.quick


def read(content):
    Path("a.ini").write_bytes(content if isinstance(content, bytes) else content.encode())
    return dt.Trainer(dt.Estimator, "a.ini").ctx


CURVE = [["warmup", "10%"], ["*", 0.1, "500 steps", 2]]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *((f"compile = {word}", False) for word in ("False", "false", "no", "off", "0", "FALSE")),
        *((f"compile = {word}", True) for word in ("True", "yes", "on", "1")),
        ("tag = 50%", "50%"),
        ("tag = 2024", "2024"),
        ("tag = 007", "007"),
        ('tag = "a # b"', "a # b"),
        ("tag = 'a ; b'  ; why", "a ; b"),
        ("tag = it's  # isn't", "it's"),
        ("tag = a#b", "a#b"),
        ("tag = [draft] 2", "[draft] 2"),
        ("tag = 5$$", "5$"),
        ("name = no", "no"),
        ("data_dir = ~/data", Path.home() / "data"),
        (r"data_dir = C:\data\new", Path(r"C:\data\new")),
        (r'data_dir = "C:\data\new"', Path(r"C:\data\new")),
        ("lr_initial = 1e-3  # tuned", 0.001),
        ("lr_initial = .5", 0.5),
        ("batch_size = 1_024", 1024),
        ("max_steps = 1e5", 100_000),
        ("clip_norm = None", None),
        ("clip_norm =", None),
        ("precision = BF16", "bf16"),
        ("time_limit = 1:30:00", 5400),
        ("time_limit = 2h", 7200),
        ("metrics = f1, mae", ["f1", "mae"]),
        (f"lr_curve = {json.dumps(CURVE)}", CURVE),
        ("lr_curve = [[warmup, 10%], (*, .1, 500 steps, 2),]", CURVE),
        ("lr_curve = [\n  ['warmup', '10%'],  # gently\n\n  ['*', 0.1, '500 steps', 2],\n]\nkeep = 2", CURVE),
        ("lr_curve =\n  [['warmup', '10%'],\n   ['*', 0.1, '500 steps', 2]]", CURVE),
    ],
)
def test_a_value_means_what_was_typed(line, expected):
    assert read(f"[args]\n{line}\n")[line.split()[0]] == expected


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff[args]\nbatch_size = 8\ntag = x\n",
        "[args]\r\nbatch_size = 8\r\ntag = x\r\n",
        "[args]\rbatch_size = 8\rtag = x",
        "[Args]\nBatch_Size = 8\nTAG = x",
        "[ args ]  # mine\nbatch-size: 8\ntag: x",
        "; first\n[args]\n  tag = x\n      batch_size=8\t\n",
        "[args]\ntag\u00a0=\u00a0x\nbatch size = 8",
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(content):
    assert read(content) == read("[args]\nbatch_size = 8\ntag = x\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[args]\nlr_inital = 0.1", "a.ini:2: [args] lr_inital is not a setting. Did you mean lr_initial?"),
        ("[args]\nepochs = 3", "Did you mean max_ep?"),
        ("[args]\nlr_initial = 0,01", "lr_initial = 0,01: the comma is ambiguous"),
        ("[args]\nkeep = 1\nKeep = 2", "keep is set on line 2 too"),
        ("keep = 1", "before any section header"),
        ("[arg]\nkeep = 1", "Did you mean [args]?"),
        ("[DEFAULT]\nkeep = 1", "Did you mean [args]?"),
        ("[args]\ntag = caf\xe9".encode("latin-1"), "not UTF-8"),
        ("[args]\nkeep = 1".encode("utf-16"), "not UTF-8"),
        ("[args]\ndata_dir = $HOME/data", "$HOME/data: $ starts a ${key}"),
        ("[args]\ntag = ${nothing}", "${nothing} names no setting"),
        ("[args]\ntag = ${name}\nname = ${tag}", "refers to itself"),
        ("[args]\nlr_initial = nan", "lr_initial = nan: it should be a finite number"),
        ("[args]\nbatch_size = 0", "batch_size = 0: it should be greater than or equal to 1"),
        ("[args]\nbatch_size = yes", "should be a number"),
        ("[args]\nprecision = half", "'tf32', 'bf16' or 'fp16'"),
        ('[args]\nlr_curve = [["x", 0.1, 1, 1]]', "'x' is not one of * / + - = linear"),
        ('[args]\nlr_curve = [["hold", 0]]', "the length must be above 0"),
        ('[args]\nlr_curve = [["hold", 1]\nkeep = 2', "a comma or ] is missing"),
        ("[args]\ntag = \u201cx\u201d", "typographic quotes"),
        ('[args]\ndata_dir = "C:\\new"', "backslash"),
        ("[args]\njust words", "neither `key = value` nor a [section]"),
        ("[debug]\nlevl = INFO", "Did you mean debug.level?"),
        ("[optim]\nname = Adam", "optim is a setting"),
        pytest.param("[args]\nlr_curve = " + "[" * 5000, "nested more than 20 deep", id="deep"),
        pytest.param("[args]\n" + "#" * ini.MAX_BYTES, "over the limit", id="long"),
        pytest.param(
            "[a]\nk0 = 0123456789\n" + "".join(f"k{i + 1} = {f'${{k{i}}}' * 10}\n" for i in range(12)),
            "grows past",
            id="swelling",
        ),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(content, cause):
    with pytest.raises(dt.ConfigError, match=re.escape(cause)) as caught:
        read(content)
    assert str(caught.value).startswith("a.ini")


def test_a_missing_file_is_never_a_run_on_defaults():
    with pytest.raises(dt.ConfigError, match=r"absent\.ini: cannot read"):
        dt.Trainer(dt.Estimator, "absent.ini")


def test_other_sections_are_the_apps_and_values_interpolate():
    ctx = read("[args]\nname = 'net'\ntag = ${name}-${model:depth}\n[Model]\nDepth = 20\nwide = [${depth}, yes]")
    assert ctx.tag == "net-20"
    assert ctx.model == {"depth": 20, "wide": [20, True]}
    assert dt.Trainer(dt.Estimator, "a.ini", name="other").ctx.tag == "other-20"


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
json_values = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=8)


@pytest.mark.medium
@given(st.dictionaries(st.text(min_size=1), json_values, min_size=1, max_size=3))
def test_what_is_written_reads_back(section):
    assert read(ini.write({"own": section})).own == section


@pytest.mark.medium
@given(st.text("[]{}(),:\"'\\ \n#$=a1.-%", max_size=30))
def test_any_text_is_read_or_refused(text):
    with suppress(ValueError):
        assert values.parse(json.dumps(value := values.parse(text))) == value
    with suppress(dt.ConfigError):
        assert read(f"[args]\nkeep = 2\n[own]\nkey = {text}").keep == 2


def test_a_value_is_replaced_in_its_own_section_only():
    def text(top, inner):
        return ini.write({"args": {"size": top}, "model": {"depth": 1, "size": inner}, "other": {"size": 1}})

    assert ini.replace_value(text(1, 1), "model.size", 1, 2) == text(1, 2)
    assert ini.replace_value(text(1, 1), "size", 1, 2) == text(2, 1)
    assert ini.replace_value(text(1, 10), "model.size", 1, 2) == text(1, 10)
