"""Runs on several ranks that are stopped and resumed, or forked."""

import dtrain as dt
from support.estimators import Noisy, Plain, Wide
from support.hooks import hooked, stop_at
from support.scenarios.equality import Stream


def wide():
    """Shares of 33 and 34 samples, or 22 and 23, so that the ranks' products differ in shape."""
    dt.train(Wide, model_dir="wide_unbroken")
    dt.train(hooked(Wide, stop_at(4)))
    dt.train(Wide)


class Remembering(Noisy):
    """Its buffers differ by rank, and training depends on them."""

    def forward(self, inputs):
        return self.model(inputs) + self.model[1].running_mean[:3].clone()


def resumed():
    dt.train(Remembering, model_dir="unbroken", validate_ep=0, sync_bn=False)
    for step in (4, 6, 11):
        dt.train(hooked(Remembering, stop_at(step)), sync_bn=False)
    dt.train(Remembering)


class Seen(dt.Hook):
    """The first feature of each sample that this rank trains on."""

    transient = ("note",)

    def __init__(self, seen):
        self.note = seen.extend

    def post_step(self, trainer):
        if trainer.phase == "train" and trainer.batch is not None:
            self.note(trainer.batch[0][:, 0].tolist())


def sharded_stream():
    seen = []

    class Sharded(hooked(Plain, Seen(seen))):
        def build_data(self):
            return dt.data.Data(Stream(*[(90, 0), (7, 90), (0, 0)][dt.rank()]), Stream(5 * dt.rank() + 1))

    step = dt.train(Sharded, max_ep=1).step
    dt.train(hooked(Sharded, stop_at(11)), max_ep=1, model_dir="sharded_again")
    dt.train(Sharded, model_dir="sharded_again")
    return {"seen": seen[: len(seen) // 2], "step": step}


def forked():
    dt.train(Noisy, model_dir="forked_parent", keep=1)
    dt.train(Noisy, fork_from="forked_parent", fork_at="8 steps")


def travelling():
    """Trains until a stop, and notes the samples that this rank has seen."""
    seen = []
    dt.train(
        hooked(Plain, Seen(seen)), schedule=[["4 steps", "stop"], ["13 steps", "stop"]], optim="AdamW", clip_norm=0.5
    )
    return seen
