"""A tool writes over its own output only."""

from pathlib import Path

import pytest
from support.commands import exit_status
from support.estimators import Noisy, points

import dtrain as dt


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
