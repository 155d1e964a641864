import subprocess
import sys

import pytest
from support.scripted_run import ScriptedRun

from dtrain import __version__
from dtrain.cli.program import main

pytestmark = pytest.mark.quick


@pytest.fixture
def dtrain(capsys):
    """Runs the program, and gives its status and everything that it printed."""

    def call(*words):
        status = main([str(word) for word in words])
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def run(tmp_path):
    with ScriptedRun(tmp_path / "live", step=40) as run:
        yield run


@pytest.mark.medium
@pytest.mark.parametrize("words", [["--help"], ["ctl", "--help"], ["runs", "--help"], ["viz", "--help"]])
def test_starts_without_the_heavy_libraries(words):
    command = [sys.executable, "-X", "importtime", "-m", "dtrain", *words]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "bokeh", "numpy"}


def test_ctl_sends_every_command(dtrain, run):
    commands = ["lr 0.01", "scale 0.5", "reset", "set momentum 0.8", "pause", "resume", "save", "validate", "stop"]
    commands += ["rollback", "rollback 20", "profile"]
    answers = [dtrain("ctl", run.folder, *command.split()) for command in commands]
    assert run.commands == commands
    assert answers[0] == (0, "lr 0.01: holds from step 40\n")
    assert {status for status, _ in answers} == {0}


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("lr -1", "finite number of 0 or more, not -1"),
        ("lr -1e-3", "finite number of 0 or more"),
        ("lr nan", "finite number of 0 or more, not nan"),
        ("lr", "lr takes one value"),
        ("pause now", "pause takes no value"),
        ("puase", "Did you mean pause?"),
        ("rollback soon", "the step of a checkpoint"),
    ],
)
def test_a_mistake_is_one_line_and_never_reaches_the_trainer(dtrain, run, words, reason):
    status, output = dtrain("ctl", run.folder, *words.split())
    assert status == 2 and reason in output and output.count("\n") == 1
    assert run.commands == []


def test_the_trainers_refusal_is_passed_on(dtrain, run):
    run.refusal = "batch_size cannot change live"
    assert dtrain("ctl", run.folder, "set", "batch_size", 8) == (
        2,
        "dtrain ctl: set batch_size 8: refused: batch_size cannot change live\n",
    )


def test_a_run_that_is_over_gives_its_status_but_takes_no_commands(dtrain, run):
    run.end("finished", best={"top1": 0.98}, best_step=30)
    status, output = dtrain("ctl", run.folder, "status")
    assert status == 0 and "finished" in output and "top1 0.98 (step 30)" in output
    status, output = dtrain("ctl", run.folder, "save")
    assert status == 2 and "finished" in output


def test_a_work_dir_is_not_a_run_but_its_live_runs_are_named(dtrain, run, tmp_path):
    status, output = dtrain("ctl", tmp_path, "stop")
    assert status == 2 and f"Live runs in it: {run.folder}" in output
    assert run.commands == []


def test_ctl_reaches_an_address_with_the_right_token_only(dtrain, run, monkeypatch):
    for token in ("", "wrong"):
        monkeypatch.setenv("DTRAIN_TOKEN", token)
        status, output = dtrain("ctl", run.server.address, "save")
        assert status == 2 and "token" in output
    monkeypatch.setenv("DTRAIN_TOKEN", run.server.token)
    assert "40 of 1,000" in dtrain("ctl", run.server.address, "status")[1]
    assert dtrain("ctl", run.server.address, "save")[0] == 0
    assert run.commands == ["save"]


def test_runs_tells_live_from_killed_from_damaged(dtrain, run, tmp_path):
    ScriptedRun(tmp_path / "killed").end()
    ScriptedRun(tmp_path / "sweep" / "done").end("finished", best={"top1": 0.98}, best_metric="top1")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "status.json").write_text("{")
    output = dtrain("runs", tmp_path)[1]
    states = dict(line.removeprefix(f"{tmp_path}/").split()[:2] for line in output.splitlines()[1:])
    assert states == {"live": "running", "killed": "dead", "sweep/done": "finished", "damaged": "unreadable"}
    assert "top1 0.98" in output


def test_a_runs_name_is_text_in_the_terminal(dtrain, tmp_path):
    ScriptedRun(tmp_path / "[bold]x\x1b[2J").end()
    assert r"[bold]x\x1b[2J" in dtrain("runs", tmp_path)[1]


@pytest.mark.parametrize("command", ["runs", "viz"])
def test_a_missing_folder_is_a_mistake(dtrain, tmp_path, command):
    status, output = dtrain(command, tmp_path / "nowhere")
    assert status == 2 and "nowhere is not a folder" in output


def test_viz_explains_what_stops_it(dtrain, run, tmp_path, monkeypatch):
    status, output = dtrain("viz", run.folder, "--port", run.server.address.split(":")[1])
    assert status == 2 and "Give another --host or --port" in output
    status, output = dtrain("viz", run.folder, "--html", tmp_path / "nowhere" / "page.html")
    assert status == 2 and "Cannot write" in output
    monkeypatch.setenv("DTRAIN_TOKEN", "wrong")
    status, output = dtrain("viz", "--connect", run.server.address)
    assert status == 2 and "token" in output


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"dtrain {__version__}\n"
