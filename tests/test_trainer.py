"""A trainer's calls, and how it shares the process."""

import logging
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import exit_status
from support.estimators import Noisy, Plain, Poisoned
from support.hooks import At, hooked
from support.run_folders import assert_same
from support.waiting import wait_for

import dtrain as dt

pytestmark = pytest.mark.quick


def test_trainers_leave_the_process_as_they_found_it():
    import multiprocessing

    import psutil

    def snapshot():
        handlers = [
            signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
        ]
        logger = logging.getLogger("dtrain")
        streams = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        switches = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        files = [file.path for file in psutil.Process().open_files()]  # the position in pytest's own log may move
        running = set(threading.enumerate()), multiprocessing.active_children(), files
        return handlers, list(logger.handlers), logger.propagate, dt.get_ctx(), streams, switches, running

    wait_for(lambda: not any("Feeder" in thread.name for thread in threading.enumerate()))  # of earlier loaders
    before = snapshot()
    dt.train(Plain, threads=2, deterministic=True)
    with pytest.raises(dt.Diverged):
        dt.train(Poisoned)
    assert snapshot() == before


def test_a_trainer_works_off_the_main_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(dt.train(Plain)))
    thread.start()
    thread.join()
    assert_same(results[0], dt.train(Plain))


def test_validate_scores_the_chosen_checkpoint_and_changes_nothing(capsys):
    result = dt.train(Noisy, model_dir="run", best_metric="top1", best_mode="min")
    files = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    trainer = dt.Trainer(Noisy, model_dir="run")
    assert trainer.validate() == result.best != result.valid
    assert trainer.validate("latest") == trainer.validate(18) == trainer.validate("run/model_latest.pt") == result.valid
    assert exit_status(Noisy, "--valid_only", "--model_dir", "run") == 0
    assert f"valid loss {result.best['loss']:.4f}" in capsys.readouterr().out.splitlines()[-1]
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == files


def test_a_second_trainer_in_another_thread_is_refused_and_the_first_is_unaffected():
    refusals = []

    def second():
        with pytest.raises(dt.ConfigError, match="Another thread") as caught:
            dt.train(Noisy)
        refusals.append(caught.value)

    def intrude(_):
        (thread := threading.Thread(target=second)).start()
        thread.join()

    assert_same(dt.train(hooked(Noisy, At(3, intrude))), dt.train(Noisy))
    assert len(refusals) == 1
