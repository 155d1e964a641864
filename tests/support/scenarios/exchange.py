"""Runs that show how ranks exchange gradients and statistics."""

import os
import time
from pathlib import Path

import torch
from torch import nn

import dtrain as dt
from dtrain.cluster import reducer
from support.compiling import counting
from support.estimators import Noisy, Plain, Tokens
from support.hooks import At, hooked, stop_at
from support.scenarios.equality import Adversarial, Normed


def overlap(estimator=Plain):
    """With small buckets: had the last layer's gradients left before the first layer's were made?"""
    early, cluster = [], dt.Trainer(Plain).cluster
    send, size, sent = cluster.start_all_reduce, reducer.BUCKET_BYTES, []

    class Watch(dt.Hook):
        def begin(self, trainer):
            trainer.model[0].weight.register_hook(lambda _: early.append(sum(flat.ndim == 1 for flat in sent)))

        def pre_step(self, trainer):
            sent.clear()

    cluster.start_all_reduce, reducer.BUCKET_BYTES = lambda tensor: sent.append(tensor) or send(tensor), 1
    try:
        dt.train(hooked(estimator, Watch()), samples=60)
    finally:
        cluster.start_all_reduce, reducer.BUCKET_BYTES = send, size
    return early


def overlap_after_gather():
    class Gathering(Plain):
        def step(self, batch):
            return self.criterion(dt.gather(self.model(batch[0])), dt.gather(batch[1]))

    return overlap(Gathering)


def different_batchnorms():
    class Routed(Plain):
        def build_model(self):
            return nn.ModuleList(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)) for _ in range(2)).double()

        def forward(self, x):
            return self.model[min(dt.rank(), 1)](x)

    try:
        dt.train(Routed, samples=60, max_ep=6)
    except dt.ConfigError as error:
        return str(error)


def scheduling():
    """Linux's policy for this thread, and whether the engine's threads have the one that does not preempt."""
    dt.Trainer(Plain)
    policies = {os.sched_getscheduler(int(thread.name)) for thread in Path("/proc/self/task").iterdir()}
    return [os.sched_getscheduler(0) == os.SCHED_OTHER, os.SCHED_BATCH in policies]


def straggling():
    class Straggling(Plain):
        def step(self, batch):
            time.sleep(0.3 * (dt.rank() == 1 and self.progress.step >= 5))
            return super().step(batch)

    return str(dt.Trainer(Straggling).profile(2))


def left_behind():
    """The attributes that a run with shared statistics adds to a BatchNorm layer."""
    return sorted(vars(dt.train(Normed, sync_bn=True, samples=57).model[2]).keys() - vars(nn.BatchNorm2d(1)).keys())


def noisy():
    class Own(Noisy):
        def build_model(self):
            torch.manual_seed(dt.rank())
            return super().build_model()

    seen = {}
    note = At(1, lambda t: seen.update(draw=torch.rand(()).item(), weight=t.model[0].weight.sum().item()))
    return seen | {"valid": dt.train(hooked(Own, note)).valid, "place": [dt.rank(), dt.size(), dt.is_chief()]}


def scaled():
    dt.train(Plain, batch_scaling="linear", batch_size=5, lr_initial=0.01, schedule=[[1, "stop"]])


def half_exchange():
    dt.train(Plain, fp16_allreduce=True)


def overflow_on_one_rank():
    class Overflowing(Noisy):
        def step(self, batch):
            return super().step(batch).loss * (1e9 if (self.progress.step, dt.rank()) == (2, 1) else 1)

    sums = []

    class Note(dt.Hook):
        def post_step(self, trainer):
            sums.append(trainer.model[0].weight.sum().item())

    dt.train(hooked(Overflowing, Note()), precision="fp16", max_steps=6, clip_norm=1)
    return sums[:6]


def gan_with_batchnorm():
    estimator = type("Gan", (Adversarial,), {"norm": nn.BatchNorm1d})
    run = dt.train(estimator, samples=200, batch_size=20, max_ep=8, optim="Adam", beta1=0.5, lr_initial=0.06)
    return [row["valid"]["loss"] for row in run.history]


def compiled():
    """Each rank's passes are compiled, for shapes of its own, and a resume goes on with them."""
    with counting() as counts, dt.ctx(compile=True, samples=50, lr_initial=0.01):
        dt.train(hooked(Tokens, stop_at(7)))
        dt.train(Tokens)
    return counts.calls
