"""`make gpu` on a machine that has none."""

import subprocess
import sys

from support.repository import ROOT


def test_make_gpu_fails_without_a_gpu_and_says_so_in_its_report(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    words = ["make", "-C", ROOT, "gpu", f"PYTHON={sys.executable}", f"REPORT={tmp_path / 'report'}"]
    assert subprocess.run(words, capture_output=True).returncode
    assert "sees no GPU" in (tmp_path / "report").read_text()
