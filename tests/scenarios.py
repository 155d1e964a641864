"""Runs that the cluster tests make under real launchers. `scenarios.py NAME...` makes each, in a folder of its name.

What a function returns on each rank is written to NAME.RANK.json.
"""

import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import torch
from programs import Contrastive, info_nce
from torch import nn
from torch.utils.data import IterableDataset
from toys import At, Noisy, Plain, Rates, Tokens, Weighted, Wide, checkpoints, hooked, points, status, stop_at
from waiting import wait_for

import dtrain as dt
from dtrain.cluster import distributed, reducer
from dtrain.link.client import Client


class Branching(Plain):
    """One layer gets a gradient from few samples, and one never. Decay would move them if they were given zeros."""

    def build_model(self):
        return nn.ModuleDict({name: nn.Linear(6, 3).double() for name in ("never", "usual", "rare")})

    def forward(self, x):
        rare = x[:, 2:3] > 1.5
        return self.model.usual(x) + (rare * self.model.rare(x) if rare.any() else 0)


class Normed(Plain):
    """BatchNorm, and weights in the channels-last layout."""

    def build_model(self):
        layers = nn.Unflatten(1, (3, 2, 1)), nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(8, 3)).double().to(memory_format=torch.channels_last)


class NormAndTanh(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class Activated(Normed):
    def build_model(self):
        model = super().build_model()
        model[2] = NormAndTanh(4).double()
        return model


class RareHead(Plain):
    """More than a bucket of weights after a BatchNorm, and a head that in most steps some rank does not use."""

    norm = nn.BatchNorm1d

    def build_model(self):
        layers = nn.Linear(6, 8), self.norm(8), nn.Tanh(), nn.Linear(8, 1500), nn.Tanh(), nn.Linear(1500, 1500)
        parts = {"trunk": nn.Sequential(*layers), "usual": nn.Linear(1500, 3), "rare": nn.Linear(1500, 3)}
        return nn.ModuleDict(parts).double()

    def forward(self, x):
        rare, features = x[:, 2:3] > 1, self.model.trunk(x)
        return self.model.usual(features) + (rare * self.model.rare(features) if rare.any() else 0)


class Centre(nn.Identity):
    def forward(self, x):
        return x - dt.gather(x).mean(0) if self.training else x


class RareHeadAfterGather(RareHead):
    norm = Centre


class NormedHead(Plain):
    """A head with a BatchNorm takes some of the rows: at times none of a rank's, or of the whole batch."""

    def build_model(self):
        head = nn.Sequential(nn.BatchNorm1d(2), nn.Flatten())
        return nn.ModuleDict({"trunk": nn.Linear(6, 6), "usual": nn.Linear(6, 3), "head": head}).double()

    def forward(self, x):
        rare, features = (x[:, 2] > 1).nonzero()[:, 0], self.model.trunk(x)
        extra = self.model.head(features[rare].unflatten(1, (2, 3)))
        return self.model.usual(features.index_add(0, rare, extra))


class Adversarial(Plain):
    norm = nn.Identity

    def build_model(self):
        judge = nn.Sequential(nn.Linear(2, 8), self.norm(8), nn.Tanh(), nn.Linear(8, 1), nn.Linear(2, 1))
        return {"judge": judge.double(), "maker": nn.Linear(4, 2).double()}

    def build_optimizer(self):
        return {name: dt.optim.build(part, self.ctx) for name, part in self.model.items()}

    def step(self, batch, name):
        real, fake = batch[0][:, :2] + 3, self.model.maker(batch[0][:, 2:])
        assert all(
            param.requires_grad == (key == name) for key, part in self.model.items() for param in part.parameters()
        )
        on_real, on_fake = (self.model.judge[:4](x) + self.model.judge[4](x) for x in (real, fake))
        if name == "maker":
            return nn.functional.softplus(-on_fake).mean() if self.progress.step % 2 else None
        return nn.functional.softplus(-on_real).mean() + nn.functional.softplus(on_fake).mean()

    def valid_step(self, batch):
        return (self.model.maker(batch[0][:, 2:]) - 3).abs().mean()


class Sparse(Plain):
    def build_model(self):
        return nn.Embedding(20, 3, sparse=True).double()

    def forward(self, x):
        return self.model((x[:, 0] * 4 + 10).long().clamp(0, 19))


class Stream(IterableDataset):
    def __init__(self, count, first=0):
        self.count, self.first = count, first

    def __iter__(self):
        return zip(
            *(column[self.first : self.first + self.count] for column in points(200, 0, torch.float64)), strict=True
        )


class Streamed(Plain):
    def build_data(self):
        return dt.data.Data(Stream(53), Stream(21))


def spread(output, target):
    """Neither a sum nor indifferent to the order."""
    return (output[:, 0].diff() * target[1:]).median() if len(target) > 1 else 0


class Scored(Plain):
    def build_metrics(self):
        import torchmetrics  # which takes as long as torch, and few jobs need it

        objects = {
            "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
            "kappa": torchmetrics.CohenKappa("multiclass", num_classes=3),
        }
        return {"f1": "f1", "iou": "iou", "top2": "top2", "cross_entropy": "cross_entropy", "spread": spread} | objects


# However many ranks make these, the result is that of one.
EQUAL = {
    "odd_sizes": (Plain, {"batch_size": 7, "valid_samples": 101}),
    "accumulation_and_clipping": (Plain, {"accumulate": 3, "clip_norm": 0.2, "optim": "AdamW"}),
    "empty_shares": (Plain, {"samples": 9, "batch_size": 1, "valid_samples": 1}),
    "short_last_batch": (Plain, {"samples": 22}),
    "token_counts": (Tokens, {"lr_initial": 0.01, "accumulate": 2, "samples": 52}),
    "class_weights": (Weighted, {}),
    "unused_parameters": (Branching, {"weight_decay": 0.1}),
    "synchronised_batchnorm": (Normed, {"sync_bn": True, "samples": 57}),
    "batchnorm_of_few_samples": (Activated, {"samples": 57}),
    "gathered": (Contrastive, {}),
    "unused_head_and_batchnorm": (RareHead, {"samples": 40, "max_ep": 1, "lr_initial": 0.001}),
    "unused_head_and_gather": (RareHeadAfterGather, {"samples": 40, "max_ep": 1, "lr_initial": 0.001}),
    "batchnorm_of_no_rows": (NormedHead, {"samples": 60}),
    "two_optimizers": (Adversarial, {}),
    "sparse_gradients": (Sparse, {"optim": "SparseAdam"}),
    "stream": (Streamed, {}),
    "metrics": (Scored, {"valid_samples": 101, "valid_size": 8}),
    "metrics_of_few_samples": (Scored, {"valid_samples": 3, "best_metric": "loss"}),
    "averaged": (Plain, {"average": "ema", "schedule": [[1.5, "scale", 0.5]]}),
    "lbfgs": (Plain, {"optim": "LBFGS", "lr_initial": 0.01, "max_steps": 2}),
}


def equal(name):
    estimator, settings = EQUAL[name]
    return dt.train(estimator, **settings).valid


def overlap(estimator=Plain):
    """With small buckets: had the last layer's gradients left before the first layer's were made?"""
    early, cluster = [], dt.Trainer(Plain).cluster
    send, size, sent = cluster.start_sum, reducer.BUCKET_BYTES, []

    class Watch(dt.Hook):
        def begin(self, trainer):
            trainer.model[0].weight.register_hook(lambda _: early.append(sum(flat.ndim == 1 for flat in sent)))

        def pre_step(self, trainer):
            sent.clear()

    cluster.start_sum, reducer.BUCKET_BYTES = lambda tensor: sent.append(tensor) or send(tensor), 1
    try:
        dt.train(hooked(estimator, Watch()), samples=60)
    finally:
        cluster.start_sum, reducer.BUCKET_BYTES = send, size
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


def wide():
    """Shares of 33 and 34 samples, or 22 and 23, so that the ranks' products differ in shape."""
    dt.train(Wide, model_dir="wide_unbroken")
    dt.train(hooked(Wide, stop_at(4)))
    dt.train(Wide)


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


class Remembering(Noisy):
    """Its buffers differ by rank, and training depends on them."""

    def forward(self, inputs):
        return self.model(inputs) + self.model[1].running_mean[:3].clone()


def resumed():
    dt.train(Remembering, model_dir="unbroken", validate_ep=0, sync_bn=False)
    for step in (4, 6, 11):
        dt.train(hooked(Remembering, stop_at(step)), sync_bn=False)
    dt.train(Remembering)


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


def steered(pause=0.0):
    """A client sets the rate, pauses, rolls back and stops."""
    rates, acks, folder = Rates(), [], dt.get_ctx().model_dir

    def steer():
        wait_for(Path(folder, "status.json").exists)
        with Client(folder) as client:
            for words in ("lr 0.02", "profile", "pause", "validate", "scale 0.1", "resume", "save", "rollback", "save"):
                time.sleep(pause * (words == "resume"))
                acks.append(client.send(*words.split()))
            wait_for(lambda: status(folder)["step"] > acks[-1]["s"] and status(folder)["speed"])
            client.send("stop")

    if dt.is_chief():
        threading.Thread(target=steer, daemon=True).start()
    run = dt.train(hooked(Noisy, rates), max_ep=10**6, save_interval=0, validate_ep=0)
    dt.train(Noisy, replay=folder, model_dir=f"{folder}_replayed", max_steps=run.step, save_interval=0, validate_ep=0)
    return {"rates": [rates.seen[step] for step in range(run.step)], "acks": acks}


def long_pause():
    with dt.ctx(cluster_timeout=10):
        return steered(pause=12)


def signalled():
    try:
        dt.train(hooked(Noisy, At(8, lambda _: dt.rank() == 1 and signal.raise_signal(signal.SIGTERM))), max_ep=10**6)
    except KeyboardInterrupt:
        return "interrupted"


def stopped_by_one_rank():
    stop = At(6, lambda trainer: dt.rank() == 1 and trainer.command("stop"))
    return dt.train(hooked(Plain, stop), schedule=[[1, "save"]]).step


def change_then_save_on_one_rank():
    def command(trainer):
        trainer.command("set", "accumulate", 2)
        if dt.rank() == 0:
            trainer.command("save")

    dt.train(hooked(Plain, *(At(step, command) for step in (3, 4, 8, 9))))


def late_change():
    def command(trainer):
        time.sleep(0.2 * dt.is_chief())
        trainer.command("set", "max_steps", 4)

    with mock.patch.object(distributed, "MEET_SECONDS", 0):
        return dt.train(hooked(Plain, At(3, command))).step


class Retrying(dt.Hook):
    """Once, it lowers the rate on every rank, and on the chief asks to go back."""

    def __init__(self):
        self.retries = 0

    def post_step(self, trainer):
        if (trainer.phase, trainer.step, self.retries) == ("train", 8, 0):
            self.retries += 1
            trainer.command("scale", 0.5)
            if dt.is_chief():
                trainer.command("rollback", 6)


def rollback_from_one_rank():
    return dt.train(hooked(Plain, Retrying())).step


# The walk's place lies outside its hook, where no rollback puts it back.
WALK = {"draws": random.Random(), "left": 0, "steps": []}


class Walking(dt.Hook):
    """Every rank draws the same commands. A hook's change is made on all; any other command comes on some."""

    def act(self, trainer):
        draw = WALK["draws"]
        for _ in range(min(WALK["left"], draw.choice([0, 0, 0, 0, 0, 0, 0, 1, 2, 4]))):
            WALK["left"] -= 1
            changes = [
                ["set", "accumulate", draw.randint(1, 3)],
                ["set", "max_steps", trainer.step + draw.choice([1, 3, 50, 90])],
                ["set", "max_ep", 100 + draw.randint(0, 9)],
                ["scale", draw.uniform(0.9, 1.1)],
            ]
            others = [["save"], ["validate"], ["stop"], ["rollback"], ["rollback", 10**6], ["pause"], ["resume"]]
            words, outside = draw.choice(draw.choice([changes, others])), draw.random() < 0.4
            ranks = draw.sample(range(dt.size()), draw.randint(1, dt.size()))
            if dt.rank() in ranks or (words in changes and not outside):
                for each in [words, ["resume"]] if words == ["pause"] else [words]:
                    self.send(trainer, each, outside)

    pre_epoch = pre_step = post_epoch = act

    def post_step(self, trainer):
        if trainer.phase == "train":
            ctx, lr = trainer.ctx, trainer.optimizer.param_groups[0]["lr"]
            WALK["steps"].append([trainer.step, lr, ctx.accumulate, ctx.max_steps, ctx.max_ep])
        self.act(trainer)
        if not WALK["left"]:
            trainer.command("stop")

    def send(self, trainer, words, outside):
        if outside:
            (thread := threading.Thread(target=trainer.command, args=words)).start()
            thread.join()
        else:
            trainer.command(*words)


def random_commands(seed=0):
    """What each step of this rank was taken with, and where each start ended."""
    WALK.update(draws=random.Random(seed), left=100, steps=[])
    ends, settings = [], {"samples": 120, "batch_size": 12, "valid_samples": 6, "max_ep": 100}
    while WALK["left"]:
        run = dt.train(hooked(Plain, Walking()), max_steps=500 + len(ends), **settings)
        ends.append([run.state, run.step, run.model[0].weight.sum().item()])
    return {"steps": WALK["steps"], "ends": ends}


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


def ungathered():
    try:
        dt.train(type("Ungathered", (Contrastive,), {"step": lambda self, batch: info_nce(*self.model(*batch))}))
    except dt.ConfigError as error:
        return str(error)


def retested():
    """A term that sets in after step 2 on one rank is refused by all. Tests that pass or fail leave no trace."""

    class Warming(Plain):
        def step(self, batch):
            scores = self.model(batch[0])
            return super().step(batch).loss + (self.progress.step > 2 and dt.is_chief()) * info_nce(scores, scores)

    class Picky(Noisy):
        def step(self, batch):
            assert len(batch[0]) == 5 or dt.is_chief() or self.progress.step != 2
            return super().step(batch)

    with dt.ctx(batch_size=5 * dt.size(), samples=20 * dt.size(), max_ep=2):
        dt.train(Picky, model_dir="retested")
        dt.train(Picky, model_dir="untested", allow_coupling=True)
        try:
            dt.train(Warming, model_dir="warming")
        except dt.ConfigError as error:
            return str(error)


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


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with dt.ctx(model_dir=name):
            result = equal(name) if name in EQUAL else globals()[name]()
        Path(f"{name}.{dt.rank()}.json").write_text(json.dumps(result))
