"""Exceptions, odd file systems, users' files, and starts that mean another run."""

import errno
import fcntl
import io
import json
import os
import random
import shutil
import signal
import stat
import sys
from pathlib import Path

import pytest
import torch
from pydantic import SecretStr
from torch import nn
from toys import (
    At,
    Noisy,
    Plain,
    Rates,
    assert_same,
    by_hand,
    checkpoints,
    exit_status,
    hooked,
    points,
    start,
    status,
    stop_at,
    weights,
)

import dtrain as dt
from dtrain.cli.program import main
from dtrain.link import status as statuses


def failing(place, step):
    """Noisy, with a NameError at a place once so many steps are done."""

    def check(here, done):
        if (here, done) == (place, step):
            raise NameError("typo")

    class Typo(dt.Hook):
        def pre_epoch(self, trainer):
            check(f"{trainer.phase} pre_epoch", trainer.step)

        def pre_step(self, trainer):
            check("pre_step", trainer.step)

        def post_step(self, trainer):
            check("post_step", trainer.step)

        def post_epoch(self, trainer):
            check(f"{trainer.phase} post_epoch", trainer.step)

    class Failing(Noisy):
        def step(self, batch):
            result = super().step(batch)
            check("step", self.progress.step)
            return result

    return hooked(Failing, Typo())


PLACES = [("pre_step", 8), ("step", 8), ("step", 6), ("post_step", 8), ("post_step", 12), ("train pre_epoch", 12)]


@pytest.mark.parametrize(("place", "step"), [*PLACES, ("train post_epoch", 12), ("valid post_epoch", 12)])
def test_after_an_exception_the_last_whole_step_is_saved_and_resumes_exactly(place, step):
    with pytest.raises(NameError, match="typo"):
        dt.train(failing(place, step), model_dir="run", save_interval=0, accumulate=2)
    assert (checkpoints("run")[-1], status("run")["state"]) == (step, "failed")
    resumed, unbroken = dt.train(Noisy, model_dir="run"), dt.train(Noisy, accumulate=2)
    assert_same(resumed, unbroken)
    assert [row["valid"] for row in resumed.history] == [row["valid"] for row in unbroken.history]


def test_after_an_exception_in_the_data_the_steps_before_it_are_saved():
    class Broken(Noisy):
        def build_data(self):
            return dt.data.Data(points(53), transform=lambda x: 1 / 0 if self.progress.step == 4 else x)

    with pytest.raises(ZeroDivisionError):
        dt.train(Broken, model_dir="run")
    assert checkpoints("run") == [4]


def test_a_step_that_cannot_be_taken_back_is_not_saved(capsys):
    class Drawing(Noisy):
        def step(self, batch):
            return super().step(batch).loss * random.random() * (1 / (self.progress.step - 8))

    with pytest.raises(ZeroDivisionError):
        dt.train(Drawing, model_dir="run")
    assert checkpoints("run") == [6]
    assert "stays at its last checkpoint" in capsys.readouterr().err


def test_a_hangup_saves_and_stops_unless_it_is_ignored():
    app = hooked(Noisy, At(8, lambda _: signal.raise_signal(signal.SIGHUP)))
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert (exit_status(app, "--model_dir=run"), checkpoints("run")[-1]) == (75, 8)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert dt.train(hooked(Noisy, At(8, lambda _: signal.raise_signal(signal.SIGHUP)))).state == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_run_whose_terminal_is_gone_finishes():
    Path("app.py").write_text(
        "import signal, dtrain, toys\nsignal.signal(signal.SIGHUP, signal.SIG_IGN)\ndtrain.main(toys.Noisy)"
    )
    ours, theirs = os.openpty()
    app = start(
        "app.py",
        "--model_dir=run",
        "--max_ep=60",
        env={"TERM": "xterm"},
        preexec_fn=lambda: [os.dup2(theirs, n) for n in (1, 2)],
    )
    os.close(theirs)
    os.read(ours, 1)
    os.close(ours)
    assert (app.wait(), status("run")["state"]) == (0, "finished")


def test_a_line_that_the_terminals_encoding_lacks_is_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert dt.train(hooked(Noisy, At(2, lambda _: dt.log.train.info("β is 1")))).state == "finished"
    assert b"\\u03b2 is 1" in screen.buffer.getvalue()


def refusing(number, real=None, only_if=lambda *_: True):
    def refuse(*args, **options):
        if only_if(*args):
            raise OSError(number, os.strerror(number))
        return real(*args, **options)

    return refuse


def test_a_file_system_without_links_locks_or_syncing_of_folders(monkeypatch):
    unbroken, seen = dt.train(Noisy), []
    monkeypatch.setattr(os, "symlink", refusing(errno.EPERM))
    monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL, os.fsync, lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode)))
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))

    def look(_):
        seen.append(statuses.read_status(Path("run"))["state"])
        with pytest.raises(dt.ConfigError, match="Another process is training"):
            dt.train(Noisy, model_dir="run")

    dt.train(hooked(Noisy, At(7, look), stop_at(8)), model_dir="run")
    run = dt.train(Noisy, model_dir="run")
    assert (seen, statuses.is_live(Path("run"))) == (["running"], False)
    for which in ("latest", "best"):
        assert_same(weights(run, which), weights(unbroken, which))
    assert dt.Trainer(Noisy, model_dir="run").validate("run/model_best.pt") == run.best


def test_a_holder_on_another_host_is_live_until_it_falls_silent():
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    (lock := Path("run/.lock")).write_text(json.dumps({"dtrain": ["elsewhere", 1, Path("run/.lock").stat().st_ino]}))
    shutil.copytree("run", "copy")
    assert (statuses.is_live(Path("run")), statuses.is_live(Path("copy"))) == (True, False)
    os.utime(lock, (0, 0))
    assert dt.train(Noisy, model_dir="run").state == "finished"


@pytest.mark.parametrize("name", ["optimizer_best.pt", "status.json", "events.jsonl", "link.json", "log.txt", ".lock"])
def test_a_folder_with_a_users_file_of_one_of_our_names_is_refused(name):
    Path("mine").mkdir()
    Path("mine/.lock").touch()
    Path("mine", name).write_text("mine")
    with pytest.raises(dt.ConfigError, match="would be lost"):
        dt.train(Noisy, model_dir="mine")
    assert Path("mine", name).read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "name"), [("tune", "a.ini"), ("find-lr", "a.html"), ("export", "a.pt2"), ("predict", "a.csv")]
)
def test_a_tool_replaces_its_own_output_and_no_other_file(command, name, capsys, monkeypatch):
    class Tested(Noisy):
        def build_data(self):
            return dt.data.Data(points(53), points(21, 1), points(5, 2))

    monkeypatch.setattr("dtrain.tools.tune.candidates", lambda _: [])
    monkeypatch.setattr("dtrain.tools.dry_run.TIMED_SECONDS", 0.01)
    dt.train(Tested, model_dir="run")
    words = command, "--model_dir=run", "--output", name
    assert exit_status(Tested, *words) == exit_status(Tested, *words) == 0
    Path(name).write_text("[args]\nmax_ep = 3\n")
    assert (exit_status(Tested, *words), Path(name).read_text()) == (2, "[args]\nmax_ep = 3\n")
    assert "would be lost" in capsys.readouterr().err


def test_an_edit_of_the_runs_config_is_obeyed_or_refused():
    def edit(old, new):
        Path("run/config.ini").write_text(Path("run/config.ini").read_text().replace(old, new))

    dt.train(Plain, model_dir="run", lr_initial=0.04)
    edit("max_ep = 3", "max_ep = 4")
    edit("lr_initial = 0.04", "lr_initial = 1e-2  # lower")
    with pytest.raises(dt.ConfigError, match="lr_initial has been edited, and keyword: lr_initial gives another"):
        dt.train(Plain, model_dir="run", lr_initial=0.04)
    assert (dt.train(hooked(Plain, rates := Rates()), model_dir="run").step, rates.seen[18]) == (24, 0.01)
    edit("batch_size = 10", "batch_size = 5")
    with pytest.raises(dt.ConfigError, match=r"config\.ini:\d+: \[args\] batch_size = 5: the run in run has 10"):
        dt.train(Plain, model_dir="run")


def fit(activation=nn.ReLU, train=0, valid=1, **settings):
    model = nn.Sequential(nn.Linear(6, 4), activation(), nn.Linear(4, 3))
    return dt.fit(model, points(40, train), points(20, valid), model_dir="run", **{"max_ep": 2} | settings)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"activation": nn.Tanh}, "Tanh in place of ReLU"),
        ({"train": 5, "max_ep": 4}, "training set holds other samples"),
        ({"valid": 5, "max_ep": 4}, "validation set holds other samples"),
        ({"activation": lambda: nn.ReLU(True)}, "other options in its layers"),
        ({"label_smoothing": 0.1}, "the run is finished, with 0.0"),
    ],
)
def test_another_model_other_data_or_a_changed_finished_run_is_refused_with_the_ways_on(change, cause):
    first = fit()
    with pytest.raises(dt.ConfigError, match=f"{cause}.*another model_dir.*fork_from = run"):
        fit(**change)
    assert fit(keep=5, num_workers=1).best == first.best


def test_a_schedule_entry_at_the_step_of_resume_applies_and_one_in_the_past_is_refused():
    dt.train(Plain, model_dir="run", max_ep=2, schedule=[[2, "scale", 0.5]])
    with pytest.raises(dt.ConfigError, match=r"`scale 0\.1` falls at step 6, and the run is at 12"):
        dt.train(Plain, model_dir="run", max_ep=4, schedule=[[1, "scale", 0.1]])
    settings = {"max_ep": 4, "schedule": [[2, "scale", 0.1], [2, "scale", 0.5]]}
    run = dt.train(hooked(Plain, by_hand(15, "rollback 12")), model_dir="run", **settings)
    assert_same(run, dt.train(Plain, "run/config.ini"))


def test_a_run_restored_from_its_checkpoints_alone_keeps_its_old_and_new_changes():
    def crash(_):
        raise SystemExit

    dt.train(Noisy, model_dir="first", max_ep=1)
    dt.train(hooked(Noisy, by_hand(8, "lr 0.01")), model_dir="first", max_ep=2)
    shutil.copytree("first/checkpoints", "run/checkpoints")
    with pytest.raises(SystemExit):
        dt.train(hooked(Noisy, by_hand(14, "scale 0.5"), At(16, crash)), model_dir="run", max_ep=3)
    expected = dt.train(Noisy, schedule=[["8 steps", "lr", 0.01], ["14 steps", "scale", 0.5]])
    assert_same(dt.train(Noisy, model_dir="run"), expected)


class FromFiles(Plain):
    def build_data(self):
        return dt.data.Data(torch.load(self.ctx.data_dir / "points.pt"))


@pytest.mark.parametrize("moved", ["nothing", "the project", "the run"])
def test_a_relative_path_keeps_its_meaning_from_another_working_folder(moved, monkeypatch):
    top = Path.cwd()
    for folder, seed in [("project", 0), ("elsewhere", 1)]:
        (top / folder / "data").mkdir(parents=True)
        torch.save(points(53, seed, torch.float64), top / folder / "data/points.pt")
    monkeypatch.chdir("project")
    expected = weights(dt.train(FromFiles, data_dir="data"))
    dt.train(hooked(FromFiles, stop_at(8)), data_dir="data", model_dir="runs/a")
    monkeypatch.chdir(top / "elsewhere")
    run = {
        "nothing": lambda: top / "project/runs/a",
        "the project": lambda: (top / "project").rename(top / "renamed") / "runs/a",
        "the run": lambda: (top / "project/runs/a").rename(top / "archived"),
    }[moved]()
    dt.train(hooked(FromFiles, stop_at(10)), model_dir=run)
    assert_same(dt.train(FromFiles, model_dir=run), expected)


def test_a_hook_may_change_the_working_folder():
    Path("other").mkdir()
    seen, top = [], Path.cwd()
    hooks = At(2, lambda _: os.chdir("other")), At(3, lambda trainer: seen.append(trainer.ctx.data_dir))
    run = dt.train(hooked(Noisy, *hooks, by_hand(9, "rollback 6")), model_dir="run", data_dir="data")
    assert (run.run_dir, seen[0], len(run.history)) == (top / "run", top / "data", 3)
    assert not list(Path().iterdir())


class Secretive(Noisy):
    class Settings(Noisy.Settings):
        hf_token: str = ""
        pad_token: str = "<pad>"
        login: SecretStr | None = None
        url: str = ""

    def step(self, batch):
        if self.progress.step == 8 and not self.ctx.url:
            raise PermissionError(f"{self.ctx.hf_token} and {self.ctx.login.get_secret_value()} were refused")
        return super().step(batch)


@pytest.mark.parametrize(
    ("key", "value", "stored"),
    [("wandb_key", "abcd", False), ("hfToken", "abcd", False), ("api_keys", ["abcd"], False),
     ("db", "pg://u:abcd@h", False), ("sort_key", "abcd", True), ("special_tokens", ["abcd"], True),
     ("eos_token", "abcd", True)],
)  # fmt: skip
def test_what_counts_as_a_secret(key, value, stored):
    assert ("abcd" in dt.Trainer(Plain, own={key: value}).config.to_ini()) == stored


def test_secrets_are_never_stored_or_shown_and_a_resume_asks_for_them(capsys):
    Path("a.ini").write_text("[args]\nurl = https://x/?t=${hf_token}\n[db]\npassword = s3cret-three\n")
    words = "--model_dir=run", "--hf_token", "s3cret-one", "--login=s3cret-two"
    with pytest.raises(PermissionError):
        exit_status(hooked(Secretive, by_hand(2, "set hf_token s3cret-four")), *words)
    with pytest.raises(dt.ConfigError, match="hf_token is a secret, so the run has not stored it"):
        dt.train(Secretive, model_dir="run")
    assert (
        exit_status(Secretive, *words, "-c", "a.ini", "--explain") == exit_status(Secretive, *words, "-c", "a.ini") == 0
    )
    assert main(["viz", "run", "--html", "run/page.html"]) == 0
    assert "s3cret" not in "".join(capsys.readouterr())
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert 'pad_token = "<pad>"' in Path("run/config.ini").read_text()
