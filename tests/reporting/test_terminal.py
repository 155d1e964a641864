"""A run does not depend on its terminal."""

import io
import os
import sys
from pathlib import Path

import pytest
from support.commands import start
from support.estimators import Noisy
from support.hooks import At, hooked
from support.run_folders import status

import dtrain as dt


@pytest.mark.slow
def test_a_run_whose_terminal_is_gone_finishes():
    Path("app.py").write_text(
        "import signal, dtrain\nfrom support.estimators import Noisy\n"
        "signal.signal(signal.SIGHUP, signal.SIG_IGN)\ndtrain.main(Noisy)"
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
