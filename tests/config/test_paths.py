"""A URL stands for a working copy, or is refused. It never becomes a local folder of its name."""

import os
from pathlib import Path

import pytest
from support.commands import exit_status
from support.estimators import Plain

import dtrain as dt
from dtrain.cli.program import main
from dtrain.config.paths import address_of, run_path

pytestmark = pytest.mark.quick

URL = "memory://bucket/run"


@pytest.fixture(autouse=True)
def nothing_is_made():
    yield
    assert not list(Path().iterdir())


@pytest.mark.parametrize("url", [URL, "s3://bucket/a b/c.1", "file:///runs/a", "sftp://me@host.test:22/a@b"])
def test_a_url_stands_for_its_working_copy(url):
    assert address_of(run_path(url)) == address_of(run_path(Path(url))) == url
    assert run_path(f"{url}/") == run_path(url) != run_path(f"{url}2")
    assert address_of(run_path("runs/12:30")) == "runs/12:30"


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("memory://me:hunter2@bucket/run", "no password"),
        ("memory://me:hun/ter2@bucket/run", "no password"),
        ("memory://bucket/run?sig=hunter2", "no query"),
        (f"simplecache::{URL}", "chained"),
        ("memory://bucket/../run", "in full"),
        ("memory://", "in full"),
    ],
)
def test_a_url_that_cannot_be_stored_is_refused(url, why):
    with pytest.raises(dt.ConfigError, match=why) as raised:
        dt.train(Plain, model_dir=url)
    assert "ter2" not in str(raised.value)


@pytest.mark.parametrize("key", ["data_dir"])
@pytest.mark.parametrize("url", [URL, Path(URL), f"simplecache::{URL}", "file:///run"])
def test_as_a_setting(key, url):
    with pytest.raises(dt.ConfigError, match=f"{key} = .*it is a URL.*Mount"):
        dt.train(Plain, **{key: url})
    with pytest.raises(dt.ConfigError, match="it is a URL"):
        dt.sweep(Plain, {"momentum": [0.5]}, **{key: url})
    assert exit_status(Plain, f"--{key}", url) == 2


def test_a_folder_whose_name_is_not_utf8_is_refused_before_anything_is_written(monkeypatch):
    folder = Path(os.fsdecode(b"caf\xe9"))
    with pytest.raises(dt.ConfigError, match=r"caf.*is not UTF-8"):
        dt.train(Plain, model_dir=folder)
    folder.mkdir()
    monkeypatch.chdir(folder)
    with pytest.raises(dt.ConfigError, match=r"caf.*is not UTF-8"):
        dt.train(Plain)
    assert not list(Path().iterdir())


def test_an_apps_own_path_is_not_mangled():
    class App(Plain):
        class Settings(Plain.Settings):
            source: Path | None = None
            shards: list[Path] = dt.setting([])
            either: Path | str = ""

    for settings in ({"source": URL}, {"shards": ["a", URL]}):
        with pytest.raises(dt.ConfigError, match="declare the setting as str"):
            dt.Trainer(App, **settings)
    ctx = dt.Trainer(App, either=URL, source="runs/12:30/a", model_dir="at-12:30").ctx
    assert (ctx.either, ctx.source, ctx.model_dir) == (URL, Path("runs/12:30/a"), Path("at-12:30"))


@pytest.mark.parametrize(
    "words",
    ["validate --checkpoint", "predict --output", "predict --input", "export --output", "profile --output",
     "tune --output", "find-lr --output", "-c"],
)  # fmt: skip
def test_as_an_option_of_an_app(words, capsys):
    assert exit_status(Plain, *words.split(), f"{URL}.html") == 2
    assert "is a URL (memory://...)" in capsys.readouterr().err


@pytest.mark.parametrize("words", ["viz . --html {}", "new mnist {}", "fetch {0} {0}"])
def test_to_the_dtrain_program(words, capsys):
    assert main(words.format(URL).split()) == 2
    assert "is a URL (memory://...)" in capsys.readouterr().err


@pytest.mark.parametrize("read", [lambda: dt.data.Mnist(data_dir=URL), lambda: dt.data.Csv(URL, "y")])
def test_to_a_data_set(read):
    with pytest.raises(dt.ConfigError, match="is a URL"):
        read()
