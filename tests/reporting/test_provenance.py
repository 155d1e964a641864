"""What a run was made with."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.estimators import Plain
from support.run_folders import events

import dtrain as dt

pytestmark = pytest.mark.quick


def test_a_run_records_what_it_was_made_with_and_a_resume_says_what_has_changed(monkeypatch, capsys):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout.strip()

    def train(max_ep):
        run = dt.train(type("App", (Plain,), {"__module__": "project"}), model_dir="run", max_ep=max_ep)
        said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Changed")]
        return events(run, "start")[-1]["provenance"], "".join(said)

    module = type(sys)("project")
    module.__file__, module.__version__ = "project.py", "1.0"
    monkeypatch.setitem(sys.modules, "project", module)
    monkeypatch.setattr(sys, "argv", ["project.py", "--hf-token", "abc", "--api_key=def", "--size", "3"])
    for name in ("project.py", "helper.py"):
        Path(name).write_text("# one")
    git("init"), git("add", "."), git("commit", "-m", "One")
    first, said = train(1)
    assert first["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": False, "diff": None} and not said
    assert first["packages"]["torch"] == torch.__version__ and first["machine"]["host"]
    assert first["command"] == ["project.py", "--hf-token", "*" * 10, f"--api_key={'*' * 10}", "--size", "3"]
    assert not train(2)[1]
    Path("helper.py").write_text("# two")
    module.__version__ = "1.1"
    third, said = train(3)
    assert third["git"]["dirty"] and said.endswith("start: the uncommitted changes; project, from 1.0 to 1.1.")
    Path("project.py").write_text("# two")
    git("commit", "-am", "Two")
    assert train(4)[1].endswith(f"from {first['git']['commit'][:9]} to {git('rev-parse', 'HEAD')[:9]}; project.py.")
