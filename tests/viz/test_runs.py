import shutil
import weakref
from pathlib import Path

import pytest
from support.scripted_run import ScriptedRun
from support.waiting import wait_for

from dtrain.link.address import Link
from dtrain.link.messages import Command
from dtrain.viz.parts import panels
from dtrain.viz.parts.forks import describe_fork
from dtrain.viz.runs.index import DEFAULT_RUN_COUNT, RunIndex
from dtrain.viz.runs.sources import RemoteRun

pytestmark = pytest.mark.quick


def losses(run):
    while run.read():
        pass
    series = run.timeline().series.get(("tb", "loss"))
    return series.points[1].tolist() if series else []


def test_a_torn_line_loses_only_itself(tmp_path):
    with ScriptedRun(tmp_path) as killed:
        killed.train([1])
        killed.journal.append(b'{"t":"tb","v":1,"s":2,"lo')
    index = RunIndex([tmp_path])
    assert losses(*index.by_name.values()) == [1]
    with ScriptedRun(tmp_path, step=1) as resumed:
        resumed.train([2])
    assert losses(*index.by_name.values()) == [1, 2]


def test_a_new_run_in_an_old_folder_starts_afresh(tmp_path):
    with ScriptedRun(tmp_path / "a") as old:
        old.train([1])
    index = RunIndex([tmp_path])
    assert losses(*index.by_name.values()) == [1]
    shutil.rmtree(old.folder)
    with ScriptedRun(old.folder, name="new") as new:
        new.train([7, 8, 9])
    assert losses(*index.by_name.values()) == [7, 8, 9]


def test_runs_come_and_go_and_are_named_by_their_paths(tmp_path):
    index = RunIndex([tmp_path])
    for sweep in "ab":
        ScriptedRun(tmp_path / sweep / "run").end()
    (tmp_path / "a/latest").symlink_to("run")
    index.scan()
    assert list(index.by_name) == ["a/run", "b/run"]
    shutil.rmtree(tmp_path / "a")
    index.scan()
    assert list(index.by_name) == ["b/run"]


def test_an_old_run_is_in_memory_only_while_somebody_looks(tmp_path):
    for index in range(DEFAULT_RUN_COUNT + 1):
        with ScriptedRun(tmp_path / str(index)) as run:
            run.train([index])
    oldest = RunIndex([tmp_path]).by_name["0"]
    for _ in range(2):
        timeline = oldest.timeline()
        assert losses(oldest) == [0]
        timeline = weakref.ref(timeline)
        assert timeline() is None


def test_a_remote_run_has_its_timeline_once_across_a_restart(tmp_path):
    def state():
        remote.read()
        return remote.state

    with ScriptedRun(tmp_path) as first:
        first.train([1, 2])
        remote = RemoteRun(Link.load(tmp_path))
        wait_for(lambda: losses(remote) == [1, 2])
    try:
        wait_for(lambda: state() == "unreachable")
        with ScriptedRun(tmp_path, step=2) as second:
            second.train([3])
            wait_for(lambda: losses(remote) == [1, 2, 3])
            assert remote.send(Command(a="save"))["ok"]
            second.end("finished")
        wait_for(lambda: state() == "finished")
        assert not remote.timeline().series["tb", "loss"].abandoned
    finally:
        remote.close()


def test_folders_are_named_as_their_user_gives_them(tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    assert RunIndex([Path("runs"), tmp_path / "runs", Path()]).title == f"runs, runs, {tmp_path}"


def test_a_setting_from_a_file_named_default_is_listed_before_those_at_their_defaults(tmp_path):
    origins = {"momentum": "default", "optim": "configs/default.ini:3"}
    ScriptedRun(tmp_path / "a", settings={"momentum": 0.9, "optim": "Adam"}, origins=origins).end("finished")
    table = panels.render_settings(RunIndex([tmp_path]).by_name["a"].summary, 0, "", served=True)
    assert table.index("optim") < table.index("momentum")


def test_a_fork_that_extends_its_parents_schedule_shows_only_the_new_entries(tmp_path):
    inherited = [["10 steps", "scale", 2]]
    added = [["20 steps", "scale", 1 / 3], [2, "set", "momentum", 0.5]]
    parent = {"run": str(tmp_path / "a"), "step": 20}
    ScriptedRun(tmp_path / "a", settings={"schedule": inherited}).end("finished")
    for name, schedule in (("longer", inherited + added), ("none", [])):
        ScriptedRun(tmp_path / name, step=20, parent=parent, settings={"schedule": schedule}).end("finished")
    runs = RunIndex([tmp_path]).by_name
    assert describe_fork(runs["longer"], runs["a"]).changes == [
        "scale 0.333333 at 20 steps",
        "set momentum 0.5 at epoch 2",
    ]
    assert describe_fork(runs["none"], runs["a"]).changes == ["schedule []"]
