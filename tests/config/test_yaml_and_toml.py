"""YAML and TOML files mean what the same ini file means, however people save and type them."""

import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.repository import ROOT

import dtrain as dt
from dtrain.config import ini

pytestmark = pytest.mark.quick


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return dt.Trainer(dt.Estimator, name).ctx


def refusal(name, content):
    with pytest.raises(dt.ConfigError) as caught:
        read(name, content)
    return str(caught.value)


def test_the_manuals_three_files_say_the_same():
    page = (ROOT / "docs/configuration.md").read_text()
    ini_file, yaml_file, toml_file = (
        re.findall(rf"^```{kind}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[-1] for kind in ("ini", "yaml", "toml")
    )
    assert read("a.ini", ini_file) == read("a.yaml", yaml_file) == read("a.toml", toml_file)
    assert read("a.yml", yaml_file).tag == "resnet-20"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.yaml", "lr_initial: 1e-3", 0.001),
        ("a.yaml", "lr_initial: '1e-3'", 0.001),
        ("a.yaml", "lr_initial: !!float 1e-3", 0.001),
        ("a.yaml", "max_steps: 1e5", 100_000),
        ("a.yaml", "batch_size: 010", 10),
        ("a.yaml", "name: no", "no"),
        ("a.yaml", "compile: Off", False),
        ("a.yaml", "tag: 1.10", "1.10"),
        ("a.yaml", "tag: 2024-01-02", "2024-01-02"),
        ("a.yaml", "tag: 'a # b' # why", "a # b"),
        ("a.yaml", "tag: >-\n  two\n  lines", "two lines"),
        ("a.yaml", "time_limit: 1:30:00", 5400),
        ("a.yaml", "patience: ~", None),
        ("a.yaml", "patience: None", None),
        ("a.yaml", "patience:", None),
        ("a.yaml", "data_dir: ~/data", Path.home() / "data"),
        ("a.yaml", r"data_dir: C:\data\new", Path(r"C:\data\new")),
        ("a.yaml", "metrics: f1, mae", ["f1", "mae"]),
        ("a.yaml", "lr_groups:\n  Head: 1e1", {"Head": 10}),
        ("a.yaml", "mix: {web: 3, books: 1}", {"web": 3, "books": 1}),
        ("a.yaml", "own:\n  items:\n  - a, b\n  - '1'\n  - 1e-3\n  -", {"items": ["a, b", "1", 0.001, None]}),
        ("a.yaml", "own:\n  a: 2\n  b:\n  - ${a}", {"a": 2, "b": [2]}),
        ("a.yaml", "own:\n  a: &a {x: 1, y: 2}\n  b: {y: 3, <<: *a}", {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}),
        ("a.toml", "lr_initial = 1e-3", 0.001),
        ("a.toml", "tag = 1.10", "1.10"),
        ("a.toml", 'compile = "no"', False),
        ("a.toml", "time_limit = 01:30:00", 5400),
        ("a.toml", "own.Depth = 0x10", {"depth": 16}),
        ("a.toml", "own = {'Depth' = 'no'}", {"Depth": "no"}),
        ("a.toml", "lr_groups = {Head = 10}", {"Head": 10}),
        ("a.toml", "own.a = '''\n[x] # '\n'''\nown.b = [\n 1, # ]\n]", {"a": "[x] # '\n", "b": [1]}),
    ],
)
def test_a_value_is_what_was_meant(name, content, expected):
    assert read(name, content)[re.match(r"\w+", content)[0]] == expected


def test_tables_of_toml_can_be_values():
    layers = "[[own.layers]]\nsize = 1\n[own.layers.act]\nk = 1\n[[own.layers]]\nsize = 2\n[own.layers.act]\nk = 2\n"
    ctx = read("a.toml", f"[lr_groups]\nfc = 10\n{layers}")
    assert ctx.lr_groups == {"fc": 10}
    assert ctx.own.layers == [{"size": 1, "act": {"k": 1}}, {"size": 2, "act": {"k": 2}}]


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n", "args:\ndebug:\n"])
def test_an_empty_file_sets_nothing(content):
    assert read("a.yaml", content) == dt.Trainer(dt.Estimator).ctx


@pytest.mark.parametrize(
    ("section", "pairs"),
    [
        ("args", [("lr_inital", "0.1")]),
        ("args", [("epochs", "3")]),
        ("args", [("keep", "1"), ("keep", "2")]),
        ("args", [("keep", "1"), ("Keep", "2")]),
        ("args", [("keep", "1"), ("batch_size", "0")]),
        ("args", [("batch_size", "true")]),
        ("args", [("lr_initial", "nan")]),
        ("args", [("precision", '"half"')]),
        ("args", [("lr_curve", '[["hold", 0]]')]),
        ("args", [("data_dir", '"$HOME/data"')]),
        ("args", [("data_dir", r'"C:\new"')]),
        ("args", [("tag", '"${nothing}"')]),
        ("arg", [("keep", "1")]),
        ("debug", [("levl", '"INFO"')]),
        ("own", [("depth", "1"), ("depth", "2")]),
    ],
)
def test_a_mistake_gets_the_error_that_it_gets_in_ini(section, pairs):
    like_ini = f"[{section}]\n" + "".join(f"{key} = {value}\n" for key, value in pairs)
    like_yaml = f"{section}:\n" + "".join(f"  {key}: {value}\n" for key, value in pairs)
    expected = refusal("a.ini", like_ini)
    assert refusal("a.toml", like_ini) == expected.replace("a.ini", "a.toml")
    assert refusal("a.yaml", like_yaml) == expected.replace("a.ini", "a.yaml")


SWELLING = "k0: &k0 [0]\n" + "".join(f"k{i + 1}: &k{i + 1} [{f'*k{i}, ' * 10}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("name", "content", "start", "cause"),
    [
        ("a.yaml", "keep: 1\nargs:\n  keep: 2", "a.yaml:3", "keep is set on line 1 too"),
        ("a.yaml", "lr_groups:\n  fc: 1\n  fc: 2", "a.yaml:3", "fc is set on line 2 too"),
        ("a.yaml", "lr_group:\n  fc: 1", "a.yaml:1", "Did you mean lr_groups?"),
        ("a.yaml", "lr_initial: 0,01", "a.yaml:1", "the comma is ambiguous"),
        ("a.yaml", "tag: \u201cx\u201d", "a.yaml:1", "typographic quotes"),
        ("a.yaml", "keep:\u00a01\ntag: x", "a.yaml:2", "no-break space"),
        ("a.toml", "keep =\u00a01", "a.toml:1", "no-break space"),
        ("a.yaml", "keep = 1", "a.yaml:1", "Write `key: value`"),
        ("a.yaml", "keep: 1\nmax_ep:2\ntag: x", "a.yaml:3", "from line 2 on"),
        ("a.yaml", "own:\n\tdepth: 1", "a.yaml:2", "indent with spaces"),
        ("a.yaml", "keep: 1\n---\nkeep: 2", "a.yaml:2", "single document"),
        ("a.yaml", "own: !include b.yaml", "a.yaml:1", "the tag !include is not read"),
        ("a.yaml", "tag: {{name}}", "a.yaml:1", "a key must be a name"),
        ("a.yaml", "own: &a [*a]", "a.yaml:1", "nested more than 20 deep"),
        ("a.yaml", "keep: 1\ntag: \x07", "a.yaml:2", "does not allow the character"),
        ("a.yaml", "keep: 1".encode("utf-16"), "a.yaml", "not UTF-8"),
        pytest.param("a.yaml", SWELLING, "a.yaml", "grow past", id="swelling", marks=pytest.mark.medium),
        pytest.param("a.yaml", "own: " + "[" * 1000, "a.yaml", "nested more than 20 deep", id="deep yaml"),
        pytest.param("a.toml", "own = " + "[" * 1000, "a.toml", "nested more than 20 deep", id="deep toml"),
        ("a.toml", "keep = 1\ncompile = no", "a.toml:2", "true or false"),
        ("a.toml", "keep = 1\noptim = AdamW", "a.toml:2", "text in quotes"),
        ("a.toml", 'data_dir = "C:\\data"', "a.toml:1", "a path in single ones"),
        ("a.toml", "keep = 1\nlr_curve = [\n['hold', 1],\n", "a.toml:2", "this is not TOML"),
        ("a.toml", "[own]\na = 1\n[own]\nb = 1", "a.toml:3", "twice"),
    ],
)
def test_a_mistake_names_its_line_and_its_cause(name, content, start, cause):
    message = refusal(name, content)
    assert message.startswith(start)
    assert cause in message


def test_the_last_file_wins_whatever_its_kind():
    Path("a.toml").write_text("keep = 1\nmax_ep = 2")
    Path("b.yaml").write_text("keep: 3")
    trainer = dt.Trainer(dt.Estimator, ["a.toml", "b.yaml"])
    assert (trainer.ctx.keep, trainer.ctx.max_ep) == (3, 2)
    assert trainer.config.origin("max_ep") == "a.toml:2"


@pytest.mark.parametrize("call", [dt.train, dt.Trainer, dt.sweep])
def test_a_dict_as_the_config_is_told_where_it_goes(call):
    with pytest.raises(dt.ConfigError, match=re.escape("dt.train(App, **config)")):
        call(dt.Estimator, config={"max_ep": 1})


# A setting, its value, and ways to type that in YAML and in TOML.
TYPED = [
    ("lr_initial", 0.001, ["1e-3", "1E-3", "0.001", ".001", "1.0e-3", '"1e-3"'], ["1e-3", "1E-3", "0.001", '"1e-3"']),
    ("compile", False, ["no", "No", "off", "false", "False", "0"], ["false", '"no"', "0"]),
    ("name", "no", ["no", "'no'", '"no"'], ["'no'", '"no"']),
    ("batch_size", 1024, ["1024", "1_024", "+1024", "1024.0"], ["1024", "1_024", "+1024", "0x400"]),
    ("metrics", ["f1"], ["f1", "[f1]", '["f1",]', "\n  - f1"], ['"f1"', "['f1']", '[\n  "f1",\n]']),
]


@pytest.mark.medium
@given(st.data(), st.sampled_from(["yaml", "toml"]), st.lists(st.sampled_from(TYPED), min_size=1, max_size=4))
def test_a_file_as_people_type_and_save_it_gives_what_was_meant_or_names_a_repeated_key(data, kind, typed):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    lines = [one_of("", "# réglages", "---" if kind == "yaml" else "[args]")]
    for key, _, in_yaml, in_toml in typed:
        spelling = one_of(key, key.upper(), key.replace("_", "-"))
        value = one_of(": ", " :  ") + one_of(*in_yaml) if kind == "yaml" else one_of("=", " = ") + one_of(*in_toml)
        lines.append(spelling + value + one_of("", "  ", " # it's [tuned", "\n"))
    content = one_of("", "\ufeff") + "\n".join(lines).replace("\n", one_of("\n", "\r\n", "\r")) + one_of("", "\n")
    meant = {key: value for key, value, _, _ in typed}
    if len(meant) < len(typed):
        assert re.fullmatch(
            r"a\.\w+:\d+: \[args\] \S+ is set on line \d+ too. Keep one.", refusal(f"a.{kind}", content)
        )
    else:
        assert read(f"a.{kind}", content) == dt.Trainer(dt.Estimator, **meant).ctx


def as_toml(value):
    if isinstance(value, dict):
        return f"{{{', '.join(f'{as_toml(key)} = {as_toml(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return "[\n" + ",\n".join(map(as_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


texts = st.text("ab1 \n\\\"'#[]{},:=é", max_size=8)
scalars = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
nests = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8)


@pytest.mark.medium
@given(nests, st.booleans())
def test_any_value_reads_as_it_does_in_ini(value, flow):
    expected = read("a.ini", ini.write({"own": {"key": value}})).own
    assert read("a.toml", f"[own]\nkey = {as_toml(value)}").own == expected
    assert read("a.yaml", yaml.safe_dump({"own": {"key": value}}, default_flow_style=flow)).own == expected


@pytest.mark.medium
@given(st.text("[]{},:\"'\\ \n#$=a1.-%&*!<|", max_size=30))
def test_any_text_is_read_or_refused(text):
    with suppress(dt.ConfigError):
        assert read("a.yaml", f"keep: 2\nown:\n  key: {text}").keep == 2
    with suppress(dt.ConfigError):
        assert read("a.toml", f"keep = 2\n[own]\nkey = {text}").keep == 2
