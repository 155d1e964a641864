"""The dtrain program and studies, on a machine that has never seen the runs."""

import json
from pathlib import Path

import pytest
from support.commands import ctl
from support.estimators import Noisy, Plain
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, weights

import dtrain as dt
from dtrain.cli.program import main
from dtrain.config.paths import run_path
from dtrain.remote.lease import Lease
from dtrain.remote.manifest import Manifest
from dtrain.remote.store import Store
from dtrain.storage import remote_runs
from dtrain.viz.runs.index import RunIndex

pytestmark = pytest.mark.quick

ROOT = "memory://bucket/runs"


def listed(capsys, root=ROOT):
    capsys.readouterr()
    assert main(["runs", root, "--json"]) == 0
    return {row["run"]: (row["state"], row["step"], row["score"]) for row in json.loads(capsys.readouterr().out)}


def test_runs_lists_what_the_store_has_and_fetches_no_tensor(machine, capsys):
    finished = dt.train(Plain, model_dir=f"{ROOT}/a")
    stopped = dt.train(hooked(Plain, stop_at(7)), model_dir=f"{ROOT}/deeper/b")
    cache = machine("reader")
    assert listed(capsys) == {
        f"{ROOT}/a": ("finished", 18, finished.best["top1"]),
        f"{ROOT}/deeper/b": ("stopped", 7, stopped.best["top1"]),
    }
    assert not [file for file in cache.rglob("*.pt") if file.exists()]
    Store(ROOT)._fs.rm(f"{ROOT}/a", recursive=True)
    assert list(listed(capsys)) == [f"{ROOT}/deeper/b"]
    assert main(["runs", f"{ROOT}-none"]) == 2
    assert "holds no run" in capsys.readouterr().err


def test_a_run_is_live_for_as_long_as_its_lease(machine, capsys, request):
    dt.train(hooked(Plain, stop_at(7)), model_dir=f"{ROOT}/a")
    lease = Lease(Store(f"{ROOT}/a"), lambda manifest: False, Manifest)
    status = lease.manifest.files["status.json"]
    content = status.parts[0].content.replace(b"stopped", b"running").replace(b"step-00000007", b"step-00000006")
    status.parts = [status.parts[0].model_copy(update={"content": content})]
    lease.commit()
    lease.release(tell_store=False)
    machine("reader")
    assert listed(capsys)[f"{ROOT}/a"][0] == "running"
    assert ctl(f"{ROOT}/a", "status") == 0
    assert "step-00000007" in capsys.readouterr().out  # which the store has, although that status is older
    assert ctl(f"{ROOT}/a", "stop") == 2
    assert "on another machine" in capsys.readouterr().err
    request.getfixturevalue("leases_run_out")
    assert listed(capsys)[f"{ROOT}/a"][0] == "dead"


def test_the_dashboard_follows_a_run_that_another_machine_trains(machine):
    dt.train(hooked(Plain, stop_at(7)), model_dir=f"{ROOT}/a")
    machine("reader")
    index = RunIndex([remote_runs.open_root(ROOT)])
    index.catch_up()
    assert (index.title, index.by_name["a"].timeline().step) == (ROOT, 7)
    machine("first")
    dt.train(Plain, model_dir=f"{ROOT}/a")
    machine("reader")
    remote_runs.refresh_below(run_path(ROOT))
    index.catch_up()
    assert (index.by_name["a"].state, index.by_name["a"].timeline().step) == ("finished", 18)
    assert main(["viz", ROOT, "--html", "page.html"]) == 0
    assert Path("page.html").stat().st_size


def test_a_stopped_run_is_rolled_back_from_any_machine(machine, capsys):
    tables = []
    for folder in (f"{ROOT}/a", "local"):
        machine("first")
        dt.train(hooked(Noisy, stop_at(14)), model_dir=folder)
        machine("second")
        capsys.readouterr()
        assert ctl(folder, "checkpoints") == 0
        tables.append([line.split()[:2] for line in capsys.readouterr().out.splitlines()])
        assert ctl(folder, "rollback", 6) == 0
    assert tables[0] == tables[1]
    machine("third")
    assert_same(*(dt.train(Noisy, model_dir=folder, lr_initial=0.01) for folder in (f"{ROOT}/a", "local")))


def test_fetch_gives_plain_files_that_resume(machine, capsys):
    stopped = dt.train(hooked(Noisy, stop_at(14)), model_dir=f"{ROOT}/a")
    machine("reader")
    assert main(["fetch", f"{ROOT}/a/model_best.pt"]) == 0
    assert_same(weights(".", "best"), weights(stopped, "best"))
    assert_same(dt.read_weights(dt.find_checkpoint(f"{ROOT}/a", "latest")), weights(stopped))
    assert main(["fetch", f"{ROOT}/a"]) == 0
    assert_same(dt.train(Noisy, model_dir="a"), dt.train(Noisy))
    assert main(["fetch", f"{ROOT}/a"]) == main(["fetch", f"{ROOT}/a/none.pt"]) == 2


@pytest.mark.medium
@pytest.mark.parametrize("search", [{}, {"trials": 3, "prune": True}])
def test_a_study_goes_on_on_a_bare_machine(machine, search):
    """Workers are processes, so the store is one that they share."""

    def table(study):
        return [(row["lr_initial"], row["state"], row["score"]) for row in study.table]

    url = f"file://{Path('store').absolute()}"
    space = {"lr_initial": {"log": [0.001, 0.1]} if search else [0.01, 0.1]}
    first = dt.sweep(Plain, space, model_dir=url, jobs=1, **search)
    assert table(first) == table(dt.sweep(Plain, space, model_dir="local", jobs=1, **search))
    cache = machine("second")
    again = dt.sweep(Plain, space, model_dir=url, jobs=1, **search)
    assert table(again) == table(first)
    assert (again.folder / "best.ini").read_text() == (first.folder / "best.ini").read_text()
    journals = [journal.read_text().count('"t":"start"') for journal in sorted(cache.rglob("events.jsonl"))]
    assert journals == [path.read_text().count('"t":"start"') for path in sorted(first.folder.rglob("events.jsonl"))]
