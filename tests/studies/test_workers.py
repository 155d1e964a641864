import math
import os
from pathlib import Path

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
