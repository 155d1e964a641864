"""format1/ was written by version 0.1.0, and is never rewritten. Every later version must resume and display it.

It is `App` below with SETTINGS, steered by hand with `lr 0.02` at step 8, and stopped at step 14.
"""

import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from support.commands import ctl
from support.old_formats import ROUNDING, SETTINGS, App
from support.run_folders import assert_same, events, kept, weights

import dtrain as dt
from dtrain.cli.program import main

EXPECTED = [0.25263458422015284, 0.10512087039930634, -0.6912545751049745]  # from the same run, unbroken


@pytest.fixture
def run():
    return shutil.copytree(Path(__file__).with_name("format1"), "run", symlinks=True)


def test_it_resumes_to_the_weights_that_its_own_version_reached(run):
    result = dt.train(App, model_dir=run)
    assert [row["step"] for row in result.history] == [5, 10, 15, 20]
    assert weights(run)["0.weight"][0].tolist() == pytest.approx(EXPECTED, abs=ROUNDING)
    assert [message["s"] for message in events(run, "start")] == [0, 14]


def test_a_default_that_it_did_not_have_is_no_difference(run, capsys):
    dt.train(App, model_dir="new", max_ep=1, on_spike="rollback")
    capsys.readouterr()
    assert main(["runs", run, "new", "--csv"]) == 0
    columns = capsys.readouterr().out.splitlines()[0].split(",")
    assert "on_spike" in columns and not {"shard", "cache", "loggers"} & {*columns}


def test_it_is_listed_and_displayed(run, capsys):
    assert main(["runs", run]) == main(["viz", run, "--html", "run.html"]) == 0
    assert "stopped" in capsys.readouterr().out
    assert "lr 0.02" in Path("run.html").read_text()


def test_it_is_rolled_back_to_before_its_change_and_returned_to(run, capsys):
    assert kept(run) == {"5": ["best up to 8"], "8": ["before lr 0.02"], "10": ["best"], "14": ["latest"]}
    assert ctl(run, "rollback") == 0
    assert "went back from step 14 to 8; `rollback 14` undoes that" in capsys.readouterr().out
    undone = dt.train(App, model_dir=run)
    assert_same(undone, dt.train(App, **SETTINGS), ROUNDING)
    assert [row["step"] for row in undone.history] == [5, 10, 15, 20]
    assert ctl(run, "rollback", 14) == 0
    assert [row["step"] for row in dt.train(App, model_dir=run).history] == [5, 10, 15, 20]
    assert weights(run)["0.weight"][0].tolist() == pytest.approx(EXPECTED, abs=ROUNDING)


@pytest.mark.parametrize("at", ["latest", "best", "12 steps"])
def test_it_is_forked(run, at):
    fork = dt.train(App, fork_from=run, fork_at=at)
    assert weights(fork)["0.weight"][0].tolist() == pytest.approx(EXPECTED, abs=ROUNDING)
    assert [row["step"] for row in fork.history] == [5, 10, 15, 20]


def test_a_kill_at_any_write_of_its_first_start_does_it_no_harm(monkeypatch):
    class Killed(BaseException):
        pass

    def killing(source, target):
        if next(left) < 1:
            raise Killed
        return Path(source).rename(target)

    for writes in range(9):
        run, left = (
            shutil.copytree(Path(__file__).with_name("format1"), f"run{writes}", symlinks=True),
            count(writes, -1),
        )
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(os, "replace", killing)
            dt.train(App, model_dir=run)
        assert [row["step"] for row in dt.train(App, model_dir=run).history] == [5, 10, 15, 20]
        assert weights(run)["0.weight"][0].tolist() == pytest.approx(EXPECTED, abs=ROUNDING)
