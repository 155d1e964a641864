"""Runs that the sharding tests make under torchrun: `sharded.py NAME...`, each in a folder of its name.

What a function returns on each rank, or the message of its ConfigError, is written to NAME.RANK.json.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtrain as dt
from support.estimators import Plain, points
from support.hooks import At, Once, hooked
from support.run_folders import checkpoints
from support.scenarios import coupling, equality
from support.tiny_gpt import Text


class InPlace(Plain):
    """A Linear layer's output is a view here, and the ReLU overwrites it. The step constrains a weight, too."""

    def build_model(self):
        layers = nn.Unflatten(1, (3, 2)), nn.Linear(2, 5), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(15, 4)
        return {"body": nn.Sequential(*layers).double(), "head": nn.Linear(4, 3).double()}

    def forward(self, x):
        if self.model.training:
            self.model.head.weight.data.clamp_(-0.3, 0.3)
        return F.linear(self.model.body(x), self.model.head.weight)


class PartlyCompiled(Plain):
    def build_model(self):
        inner = torch.compile(super().build_model(), backend="aot_eager", dynamic=True)
        return nn.Sequential(inner, nn.Linear(3, 3).double())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.never = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        rare = x[:, 2:3] > 1.5
        return self.usual(x) + (rare * self.rare(x) if rare.any() else 0)


class Routed(Plain):
    def build_model(self):
        return nn.Sequential(Experts(), Experts(), nn.Linear(6, 3)).double()


class Balanced(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.router = nn.Linear(6, 6), nn.Linear(6, 2)

    def forward(self, x):
        output = self.main(x).tanh()
        self.auxiliary = self.router(output).square().mean()
        return output


class Auxiliary(Plain):
    """A loss that is no block's output, a weight that is kept in a list, a tag, and a hook on a gradient."""

    def build_model(self):
        model = nn.Sequential(Balanced(), Balanced(), *(nn.Linear(6, n) for n in (6, 6, 3))).double()
        model.sparse, model[3].weight.slow = [model[2].weight], True
        model[4].weight.register_hook(lambda grad: grad * torch.arange(6, device=grad.device))
        return model

    def build_optimizer(self):
        groups = [{"params": [p], "lr": 0.01 if hasattr(p, "slow") else 0.1} for p in self.model.parameters()]
        return torch.optim.SGD(groups)

    def criterion(self, output, target):
        extra = sum(vars(block).pop("auxiliary") for block in self.model[:2]) + self.model.sparse[0].abs().mean()
        return super().criterion(output, target) + extra


class Smoothed(Plain):
    def step(self, batch):
        output = self.model(x := batch[0].clone().requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return F.cross_entropy(output, batch[1]) + slope.square().mean()

    def valid_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])


class Taught(Plain):
    def build_model(self):
        self.teacher = super().build_model().requires_grad_(False)
        return super().build_model()

    def step(self, batch):
        return F.mse_loss(self.model(batch[0]), self.teacher(batch[0]))


class Detouring(Plain):
    """From the fifth step on it runs other blocks than it has before: on all ranks, or only on `ranks`."""

    class Settings(Plain.Settings):
        blocks: list[int]
        ranks: tuple[int, ...] = (0, 1, 2)

    def build_model(self):
        return nn.Sequential(*(nn.Linear(6, 6) for _ in range(3))).double()

    def forward(self, x):
        is_late = self.progress.step >= 4 and dt.rank() in self.ctx.ranks
        for index in self.ctx.blocks if is_late else range(3):
            x = self.model[index](x).tanh()
        return x[:, :3]


class Recomputing(Plain):
    def forward(self, x):
        for layer in self.model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


class RecomputingStages(Plain):
    """One checkpoint holds two blocks, and another a layer that is in no block."""

    def build_model(self):
        stage = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        return nn.ModuleDict({"stage": stage, "head": nn.Linear(6, 3)}).double()

    def forward(self, x):
        hidden = checkpoint(self.model.stage, x, use_reentrant=False)
        return checkpoint(lambda: self.model.head(hidden).tanh(), use_reentrant=False)


NOT_SHARDED = ("lbfgs", "metrics", "class_weights", "cached_contrast", "cached_contrast_of_few", "mean_teacher")
EQUAL = {name: entry for name, entry in equality.EQUAL.items() if name not in NOT_SHARDED}
EQUAL |= {
    "text": (Text, {"accumulate": 2}),
    "on_meta": (Text, {"on_meta": True}),
    "by_length": (Text, {"by_length": True, "batch_size": 21}),
    "recomputed": (Text, {"checkpoint_activations": True, "shard_blocks": ["MultiheadAttention", "blocks.*.mlp"]}),
    "in_place": (InPlace, {}),
    "partly_compiled": (PartlyCompiled, {"max_ep": 1}),
    "routed": (Routed, {"weight_decay": 0.1}),
    "auxiliary": (Auxiliary, {}),
    "gradient_penalty": (Smoothed, {"shard_blocks": ["root"]}),
    "detour": (Detouring, {"blocks": [0, 2, 1, 2]}),
    "shortcut": (Detouring, {"blocks": [0]}),
    "own_checkpoint": (Recomputing, {}),
    "own_checkpoint_of_stages": (RecomputingStages, {}),
    "taught": (Taught, {"optim": "Adagrad"}),
}
NOISY = {"dropout": 0.2, "wide": False, "on_meta": True, "average": "ema", "max_ep": 3, "precision": "bf16"}
STEERED = {"max_ep": 3, "average": "swa", "average_start": "1 steps"}
MONITORED = {"monitor": "blocks.0.*", "monitor_steps": 2}
FROZEN = {"width": 128, "freeze": ["blocks"], "max_ep": 4, "samples": 6}


def equal(name):
    estimator, settings = EQUAL[name]
    return dt.train(estimator, **settings).valid


def unbroken():
    return dt.train(Text, **NOISY).valid


def killed():
    def die(trainer):
        trainer.cluster.all_gather(None)
        os.kill(os.getpid(), signal.SIGKILL)

    dt.train(hooked(Text, At(5, die)), model_dir="resumed", **NOISY)


def resumed():
    return dt.train(Text, **NOISY).valid


def halfway():
    dt.train(Text, average="ema", schedule=[["3 steps", "stop"]])


def moved():
    """Goes on with a run that others began."""
    dt.train(Text, average="ema")


def steered():
    def rollback(trainer):
        trainer.command("rollback", 2)

    harm = Once(3, lambda trainer: trainer.command("lr", 0.05))
    dt.train(hooked(Text, harm, Once(5, rollback)), **STEERED)


def forked():
    dt.train(Text, model_dir="parent", max_ep=2)
    dt.train(Text, fork_from="parent", fork_at="3 steps", lr_initial=0.002)
    dt.train(Text, model_dir="started", init_from="parent", on_meta=True, max_ep=1)
    return dt.Trainer(Text, model_dir="parent").validate("latest")


def frozen():
    dt.train(Text, schedule=[["3 steps", "stop"]], **FROZEN)
    dt.train(Text, **FROZEN)
    dt.train(Text, model_dir="frozen_fork", fork_from="frozen", max_ep=5)


def held():
    """The share of the weights, the gradients and the optimizer's state that this rank has, as a hook sees them."""
    shares = []

    def look(trainer):
        params = list(trainer.model.parameters())
        state = [trainer.optimizer.state[param]["exp_avg"] for param in params]
        for tensors in (params, [param.grad for param in params], state):
            own = sum((t.to_local() if hasattr(t, "to_local") else t).numel() for t in tensors)
            shares.append(own / sum(t.numel() for t in tensors))
        logits = trainer.model(torch.ones(1, 4, dtype=torch.long))
        shares.append(list(logits.shape))
        logits.sum().backward()

    dt.train(hooked(Text, At(1, look)), width=60, max_steps=2, **MONITORED)
    return shares


def handed_over(fresh_optimizer=False):
    """A sharded fit leaves the optimizer without its state."""
    torch.manual_seed(dt.rank())
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)).double()
    optimizer, data = torch.optim.Adam(model.parameters(), 0.01), points(53, dtype=torch.float64)
    with suppress(dt.ConfigError):
        dt.fit(model, data, optim="Adafactor", best_metric="odd", device="cpu", model_dir=None)
    for folder in ("handed_over", "handed_over_again"):
        result = dt.fit(model, data, data, optimizer=optimizer, max_ep=1, device="cpu", model_dir=folder)
        if fresh_optimizer:
            optimizer.state.clear()
    assert result.model is model and optimizer.param_groups[0]["params"][0] is model[0].weight
    return [model(data[0][:1]).tolist(), result.best_model(data[0][:1]).tolist()] if dt.is_chief() else None


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.05, 0.05)
        return super().forward(x)


def clamped():
    model = nn.Sequential(Clamped(6, 12), nn.Linear(12, 3))
    dt.fit(model, points(20), precision="bf16", max_ep=1, lr_initial=0, device="cpu")
    return model[0].weight.abs().max().item()


def dry_runs():
    trainer = dt.Trainer(Text, on_meta=True)
    trainer.profile(2)
    return bool(trainer.check())


def rescued():
    """An error on all ranks, in the middle of a pass, leaves the last whole step saved."""

    class Failing(Text):
        def step(self, batch):
            step = super().step(batch)
            return step if self.progress.step < 3 else 1 / 0

    try:
        dt.train(Failing)
    except ZeroDivisionError:
        saved = checkpoints("rescued")
    dt.train(Text)
    return saved


class Skipping(Plain):
    def forward(self, x):
        return self.model[2](self.model[0](x) if dt.rank() else x.repeat(1, 2))


class Penalised(Plain):
    def criterion(self, output, target):
        return super().criterion(output, target) + sum(param.square().sum() for param in self.model.parameters())


class Assigning(Plain):
    def forward(self, x):
        self.model[0].weight.data = self.model[0].weight.data * 0.9
        return self.model(x)


class Coupled(Plain):
    def criterion(self, output, target):
        return output.std(0).sum()


class Copying(dt.Hook):
    def begin(self, trainer):
        self.first = [param.detach().clone() for param in trainer.model.parameters()]


class Stale(Plain):
    def build_model(self):
        weight = (model := super().build_model())[0].weight
        self.penalty = lambda: weight.abs().sum()
        return model

    def criterion(self, output, target):
        return super().criterion(output, target) + self.penalty()


class Reentrant(Plain):
    def forward(self, x):
        return checkpoint(self.model, x.clone().requires_grad_(), use_reentrant=True)


def looking(look):
    return hooked(Plain, At(1, lambda trainer: look(trainer.model[0].weight.detach()))), {}


REFUSED = {
    "inner_backward": (Smoothed, {}),
    "stale": (Stale, {}),
    "reentrant": (Reentrant, {}),
    "rprop": (Plain, {"optim": "Rprop"}),
    "reading": looking(lambda weight: weight.norm().item()),
    "indexing": looking(lambda weight: weight[0].zero_()),
    "saving": looking(lambda weight: torch.save(weight, "weight.pt")),
    "hook_assigning": looking(lambda weight: setattr(weight, "data", weight * 2)),
    "fp16": (Plain, {"precision": "fp16"}),
    "lbfgs": (Plain, {"optim": "LBFGS"}),
    "skipping": (Skipping, {}),
    "late_skipping": (Detouring, {"blocks": [0, 2], "ranks": [1]}),
    "late_ending": (Detouring, {"blocks": [0, 1], "ranks": [1]}),
    "penalised": (Penalised, {}),
    "assigning": (Assigning, {}),
    "coupled": (Coupled, {}),
    "copying": (hooked(Plain, Copying()), {}),
    "misnamed": (Text, {"shard_blocks": ["Blok"]}),
}


def retested():
    return coupling.retested()


def chief_alone():
    dt.train(hooked(Plain, At(2, lambda trainer: dt.is_chief() and trainer.model(torch.ones(1, 6).double()))))


def unshared():
    dt.train(Plain, model_dir="chief/run")


def run(name):
    if name in REFUSED:
        return dt.train(REFUSED[name][0], **REFUSED[name][1]).state
    return equal(name) if name in EQUAL else globals()[name]()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with dt.ctx(model_dir=name, shard=True, cluster_timeout=100):
            try:
                result = run(name)
            except dt.ConfigError as error:
                result = str(error)
                if name not in (*REFUSED, "chief_alone"):
                    raise
        Path(f"{name}.{dt.rank()}.json").write_text(json.dumps(result))
