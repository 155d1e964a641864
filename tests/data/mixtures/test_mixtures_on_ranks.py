"""Two ranks train on a Zip or a Mix as one does."""

import subprocess

import pytest
from support import mixtures
from support.commands import launcher
from support.hooks import hooked, stop_at
from support.repository import ROOT
from support.run_folders import assert_same


def test_two_ranks_equal_one(tmp_path):
    for case in mixtures.CASES:
        mixtures.train(case, tmp_path / f"{case}-joined", wrap=lambda estimator: hooked(estimator, stop_at(10)))
    command = [*launcher("torchrun", 2), ROOT / "tests/support/scenarios/mixtures.py"]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    assert "not tested" not in done.stdout
    for case in mixtures.CASES:
        alone = mixtures.train(case, tmp_path / case)
        assert_same(alone, tmp_path / f"{case}-ranks", 1e-12)
        assert_same(alone, tmp_path / f"{case}-joined", 1e-12)
        for name, value in mixtures.train(case, tmp_path / f"{case}-ranks").history[-1]["train"].items():
            assert value == pytest.approx(alone.history[-1]["train"][name], rel=1e-5)
