"""A signal saves and stops the run, which can then be resumed."""

import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.commands import exit_status, start
from support.estimators import Loaded, Noisy, points
from support.hooks import At, Interrupt, hooked
from support.run_folders import assert_same, checkpoints, events, status
from support.waiting import wait_for

import dtrain as dt
from dtrain.link import journal
from dtrain.viz.runs.timeline import Timeline

pytestmark = pytest.mark.quick


def test_a_signal_in_mid_validation_neither_loses_nor_repeats_it():
    with pytest.raises(KeyboardInterrupt):
        dt.train(hooked(Loaded, Interrupt(12)), model_dir="run", valid_size=2)
    assert [m["s"] for m in events("run", "tm")] == [6]
    assert_same(dt.train(Loaded, model_dir="run"), dt.train(Loaded, valid_size=2))
    assert [m["s"] for m in events("run", "tm")] == [6, 12, 18]
    assert checkpoints("run") == [6, 12, 18]


def test_ctrl_c_saves_and_then_ends_a_sweep():
    reached = []
    with pytest.raises(KeyboardInterrupt):
        for rate in (0.1, 0.2):
            reached.append(rate)
            dt.train(hooked(Noisy, At(8, lambda _: signal.raise_signal(signal.SIGINT))), model_dir="run")
    assert (reached, checkpoints("run")[-1], status("run")["state"]) == ([0.1], 8, "stopped")


def test_the_time_for_which_a_run_was_suspended_is_no_training_time(monkeypatch):
    def suspend_for_an_hour(_):
        monkeypatch.setattr("dtrain.link.messages.time", SimpleNamespace(time=lambda: time.time() + 3600))
        signal.raise_signal(signal.SIGCONT)

    run = dt.train(hooked(Noisy, At(8, suspend_for_an_hour)))
    (timeline := Timeline()).add(journal.read(run.run_dir))
    assert 0 < timeline.seconds_at(run.step) < 3600


def test_a_second_ctrl_c_ends_at_once():
    twice = At(8, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert exit_status(hooked(Noisy, twice), "--model_dir", "run") == 75
    assert checkpoints("run") == [6]


APP = """
import dtrain as dt
from support.estimators import Noisy, points
class App(Noisy):
    def build_data(self):
        return dt.data.Data(list(zip(*points(53))), points(21, 1))
dt.main(App)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_to_the_whole_process_group_leaves_a_run_that_resumes(number):
    Path("app.py").write_text(APP)
    app = start("app.py", "--model_dir=run", "--max_ep=100000", "--num_workers=2", start_new_session=True)
    wait_for(lambda: len(checkpoints("run")) > 1)
    workers = wait_for(lambda: len(children := psutil.Process(app.pid).children()) == 2 and children)
    os.killpg(app.pid, number)
    output = app.communicate()[0]
    if number != signal.SIGKILL:
        assert (app.returncode, checkpoints("run")[-1]) == (75, status("run")["step"]), output
        assert f"{sys.executable} app.py --model_dir run" in output
        assert "Traceback" not in output
        assert not any(worker.is_running() for worker in workers)

    class App(Noisy):
        def build_data(self):
            return dt.data.Data(list(zip(*points(53), strict=True)), points(21, 1))

    steps = checkpoints("run")[-1] + 7
    assert_same(dt.train(App, model_dir="run", max_steps=steps, num_workers=0), dt.train(App, max_steps=steps))


def test_a_hangup_saves_and_stops_unless_it_is_ignored():
    app = hooked(Noisy, At(8, lambda _: signal.raise_signal(signal.SIGHUP)))
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert (exit_status(app, "--model_dir=run"), checkpoints("run")[-1]) == (75, 8)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert dt.train(hooked(Noisy, At(8, lambda _: signal.raise_signal(signal.SIGHUP)))).state == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)
