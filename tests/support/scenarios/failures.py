"""Runs in which a rank fails, diverges or drifts."""

import os
import signal

import torch

import dtrain as dt
from support.estimators import Noisy, Plain
from support.hooks import At, hooked
from support.run_folders import checkpoints
from support.waiting import wait_for


def drifting():
    try:
        dt.train(hooked(Plain, At(8, lambda t: t.model[2].bias.data.add_(dt.rank()))))
    except dt.Error as error:
        return str(error)


def diverging_on_one_rank():
    class Fragile(Plain):
        def step(self, batch):
            bad = (self.progress.step, dt.rank(), self.optimizer.param_groups[0]["lr"]) == (8, 1, 0.05)
            return super().step(batch).loss * (torch.nan if bad else 1)

    dt.train(Fragile, on_nan="rollback")


def rescued():
    """Both ranks fail in a step, and then one in validation. What each raised, and the last checkpoint after it."""

    class Faulty(Noisy):
        def step(self, batch):
            return super().step(batch).loss * (1 / (self.progress.step - 3))

    class Unscorable(Noisy):
        def valid_step(self, batch):
            return super().step(batch).loss * (1 / (dt.rank() - 1))

    class Mended(Noisy):
        def step(self, batch):
            return super().step(batch).loss * (1 / (self.progress.step - 3) if self.progress.step < 3 else 1)

    outcomes = []
    for estimator in (Faulty, Unscorable):
        try:
            dt.train(estimator)
        except (ZeroDivisionError, dt.Error) as error:
            outcomes.append([type(error).__name__, dt.Trainer(Noisy).cluster.broadcast(checkpoints("rescued")[-1:])])
    dt.train(Noisy)
    dt.train(Mended, model_dir="never_failed")
    return outcomes


def on_rank_1(trouble):
    def after_the_first_save(trainer):
        if dt.rank() == 1:
            wait_for(lambda: checkpoints(trainer.run_dir))
            trouble()

    dt.train(hooked(Noisy, At(8, after_the_first_save)), max_ep=10**6)


def raising():
    on_rank_1(lambda: 1 / 0)


def dying():
    on_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL))


def restarted():
    first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dt.rank() == 1
    dt.train(hooked(Plain, At(15, lambda _: first and os._exit(1))), model_dir=None)
