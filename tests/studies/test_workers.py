import math
import os
import signal
from pathlib import Path

import pytest
from support.estimators import Plain
from support.hooks import At

import dtrain as dt


def test_a_worker_takes_no_trial_after_an_error_that_may_have_ruined_its_device():
    def use_device(trainer):
        broken = Path(f"broken-{os.getpid()}")  # as a failed assert breaks CUDA for the whole process
        if trainer.ctx.momentum == 0.1:
            broken.touch()
        if broken.exists():
            raise RuntimeError("CUDA error: device-side assert triggered")
        Path(f"used-{os.getpid()}").touch()

    class App(Plain):
        def build_hooks(self):
            return [At(1, use_device)]

        def step(self, batch):
            return super().step(batch).loss * (math.nan if self.ctx.momentum == 0.2 else 1)

    study = dt.sweep(App, {"momentum": [0.1, 0.2, 0.3, 0.4]}, jobs=1, max_steps=2)
    assert sorted(row["momentum"] for row in study.table if row["state"] == "finished") == [0.3, 0.4]
    assert len(list(Path().glob("used-*"))) == 1  # a loss that diverges harms no process


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_signal_without_a_name_fails_only_the_trial_that_it_kills():
    number = signal.SIGRTMIN + 1

    class Killed(Plain):
        def build_model(self):
            if self.ctx.lr_initial == 0.01:
                os.kill(os.getpid(), number)
            return super().build_model()

    finished, failed = dt.sweep(Killed, {"lr_initial": [0.01, 0.1]}, max_ep=1, jobs=1).table
    assert (finished["state"], failed["reason"]) == ("finished", f"Its process was killed by signal {number}.")
