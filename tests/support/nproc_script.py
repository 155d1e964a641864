"""A script with no `__main__` guard, whose classes no other process can import. It writes what it finds as JSON."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import torch
from torch import nn

import dtrain as dt
from support import waiting
from support.estimators import Plain, points

with Path("started").open("a") as file:
    file.write("once\n")
torch.set_default_dtype(torch.float64)
found = {}
waiting.DELAY = 2  # which a new import of that module would not have


class Net(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))


def halve(x):
    return x / waiting.DELAY


class Watch(dt.Hook):
    transient = ("seen",)

    def begin(self, trainer):
        assert torch.ones(1).dtype == torch.float64 and dt.get_ctx().get("colour", "red") == "red"
        processes = [psutil.Process(), *psutil.Process().children()]
        sockets = [one for process in processes for one in process.net_connections() if one.status == "LISTEN"]
        found["place"] = [dt.rank(), dt.size()]
        found["listening"] = sorted({one.laddr.ip for one in sockets})

    def post_step(self, trainer):
        self.function = halve  # state that is saved by its name


def fit(**settings):
    model, data = Net(), points(53, dtype=torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    options = {"loss": lambda output, target: halve(output[:, 0] - target).square().mean(), "hooks": [Watch()]}
    result = dt.fit(
        model, data, data, scheduler=scheduler, batch_size=10, max_ep=3, device="cpu", **options, **settings
    )
    assert result.model is model
    return result


class Failing(Plain):
    def step(self, batch):
        if self.progress.step == 8 and dt.rank() == 1:
            if self.ctx.tag == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            return 1 / 0
        return super().step(batch)


def failure(**settings):
    try:
        dt.train(Failing, nproc=2, allow_coupling=True, **settings)
    except dt.Error as error:
        return str(error)


environment = dict(os.environ)
fit(model_dir="alone")
with dt.ctx(colour="red"):
    found["stopped"] = fit(model_dir="moved", nproc=2, schedule=[["8 steps", "stop"]]).step
result = fit(model_dir="moved", nproc=3, shard=True, schedule=[["8 steps", "stop"]])
found["weights"] = result.model[0].weight.tolist()
found["raised"] = failure(model_dir="raised")
found["killed"] = failure(model_dir="killed", tag="killed", shard=True)
found["afterwards"] = [dt.size(), len(psutil.Process().children()), sys.excepthook is sys.__excepthook__]
found["environment"] = sorted({key for key, _ in environment.items() ^ os.environ.items() if "INDUCTOR" not in key})
Path("found.json").write_text(json.dumps(found))
