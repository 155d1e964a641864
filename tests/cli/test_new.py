import sys
from pathlib import Path

import pytest
from support.commands import start
from support.repository import ROOT

from dtrain.cli.program import main

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("apps/*.py"))])
def test_each_example_is_copied_with_its_configs(name):
    assert main(["new", name, "project"]) == 0
    for copy, source in [(f"{name}.py", f"apps/{name}.py"), (f"configs/{name}.ini",) * 2]:
        assert Path("project", copy).read_text() == (ROOT / source).read_text()


@pytest.mark.medium
def test_the_command_that_it_prints_trains(capsys):
    main(["new", "tabular", "my project"])
    assert capsys.readouterr().out.endswith("cd 'my project' && python tabular.py -c configs/tabular.ini\n")
    assert "Finished" in start("tabular.py", "-c", "configs/tabular.ini", cwd="my project").communicate()[0]


def test_an_example_comes_with_its_data_and_names_the_libraries_that_are_missing(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    main(["new", "finetune_lm", "."])
    assert "It needs: pip install peft\n" in capsys.readouterr().out
    assert Path("configs/reminders.jsonl").exists()


def test_nothing_is_written_over_and_a_slip_is_named(capsys):
    Path("mnist.py").write_text("mine")
    assert main(["new", "mnist", "."]) == main(["new", "minst", "."]) == 2
    assert (Path("mnist.py").read_text(), Path("configs").exists()) == ("mine", False)
    assert "Did you mean mnist?" in capsys.readouterr().err
