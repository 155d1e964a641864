"""Small estimators and helpers that the tests share."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import dtrain as dt

ROOT = Path(__file__).parent.parent


def points(count, seed=0, dtype=torch.float32):
    """Three classes that a small model can learn."""
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return x, (x[:, 0] > 0).long() + (x[:, 1] > 0.5).long()


def jitter(batch, draws):
    return batch[0] + 0.1 * draws.normal(batch[0].shape[1]), batch[1]


class Plain(dt.ClassEstimator):
    """float64, with no randomness in the model: the result may not depend on how a batch is divided."""

    class Settings(dt.Settings):
        samples: int = 53
        valid_samples: int = 21
        batch_size: int = 10
        max_ep: int = 3
        lr_initial: float = 0.05
        device: str = "cpu"

    def build_data(self):
        train, valid = points(self.ctx.samples, 0, torch.float64), points(self.ctx.valid_samples, 1, torch.float64)
        return dt.data.Data(train, valid, augment=jitter)

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)).double()


class Noisy(Plain):
    """Shuffling, augmentation, dropout and BatchNorm: all that an exact resume has to get right."""

    def build_data(self):
        return dt.data.Data(points(self.ctx.samples), points(self.ctx.valid_samples, 1), augment=jitter)

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3), nn.Linear(12, 3))


class Wide(Plain):
    """Its middle layer is large enough for oneDNN."""

    class Settings(Plain.Settings):
        samples: int = 150
        batch_size: int = 67
        matmul: str = "onednn"

    def build_data(self):
        return dt.data.Data(points(self.ctx.samples), points(self.ctx.valid_samples, 1))

    def build_model(self):
        return nn.Sequential(nn.Linear(6, 600), nn.Tanh(), nn.Linear(600, 500), nn.Tanh(), nn.Linear(500, 3))


class Tokens(Plain):
    """Each sample has another number of tokens, and some have none."""

    def step(self, batch):
        x, y = batch
        counted = x[:, :4] > 0.3
        each = (self.model(x).sum(1, keepdim=True) * x[:, :4] - y[:, None]) ** 2
        return dt.Step((each * counted).sum() / counted.sum().clamp(min=1), counted.sum())


class Weighted(Plain):
    def build_criterion(self):
        return nn.CrossEntropyLoss(torch.tensor([1, 5, 0.2], dtype=torch.float64), ignore_index=1)


def hooked(estimator, *hooks):
    """The estimator with these hooks too."""

    class Hooked(estimator):
        def build_hooks(self):
            return [*super().build_hooks(), *hooks]

    return Hooked


class At(dt.Hook):
    """Calls a function with the trainer once so many steps are done, once only."""

    def __init__(self, step, function):
        self.step, self.function = step, function

    def post_step(self, trainer):
        if trainer.phase == "train" and trainer.step == self.step:
            self.step = None
            self.function(trainer)


class Once(At):
    """It has no state that a rollback would put back, so it does not happen again, as a user's deed does not."""

    def state_dict(self):
        return {}


def stop_at(step):
    return At(step, lambda trainer: trainer.command("stop"))


def by_hand(step, *commands):
    """Commands from outside that arrive exactly at a step."""

    def send(trainer):
        for words in commands:
            thread = threading.Thread(target=trainer.command, args=words.split())
            thread.start()
            thread.join()

    return Once(step, send)


class Interrupt(dt.Hook):
    """Sends SIGTERM during the validation at a step."""

    def __init__(self, step):
        self.step = step

    def pre_step(self, trainer):
        if (trainer.phase, trainer.step) == ("valid", self.step):
            signal.raise_signal(signal.SIGTERM)


class Rates(dt.Hook):
    """Notes the optimizer's value of a key at each step."""

    def __init__(self, key="lr"):
        self.key, self.seen = key, {}

    def post_step(self, trainer):
        if trainer.phase == "train":
            self.seen[trainer.step - 1] = trainer.optimizer.param_groups[0][self.key]


def weights(run, which="latest"):
    return torch.load(Path(getattr(run, "run_dir", run)) / f"model_{which}.pt", weights_only=True)["model_state_dict"]


def assert_same(a, b, tolerance=0.0):
    """Two runs, or state dicts, have the same weights: to the bit, unless a tolerance is given."""
    a, b = (x if isinstance(x, dict) else weights(x) for x in (a, b))
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=tolerance, check_stride=False)


def status(run):
    return json.loads((Path(getattr(run, "run_dir", run)) / "status.json").read_text())


def events(run, kind):
    from dtrain.link import journal

    return list(journal.read(Path(getattr(run, "run_dir", run)), kind))


def checkpoints(run):
    return sorted(int(p.name.split("-")[1]) for p in Path(getattr(run, "run_dir", run)).glob("checkpoints/step-*"))


def kept(run):
    """Why each checkpoint is kept, by its label."""
    from dtrain.storage import offline

    return {row["label"]: row["why"] for row in offline.listing(Path(getattr(run, "run_dir", run)))[1]}


def ctl(*words):
    """Run `dtrain ctl` in this process, and return its exit status."""
    from dtrain.cli.program import main

    return main(["ctl", *map(str, words)])


def exit_status(estimator, *words):
    """Run `dt.main` in this process."""
    try:
        dt.main(estimator, [str(word) for word in words])
    except SystemExit as exit_:
        return exit_.code


def start(script, *words, **options):
    """Run a program, with its output in one pipe."""
    environment = os.environ | options.pop("env", {})
    command = [sys.executable, str(script), *map(str, words)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def app(name):
    """The module of one of the example apps."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, ROOT / "apps" / f"{name}.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def launcher(name, size, *options):
    """The words that go before a Python program to start it so many times on this host. Without a name, once."""
    if name == "horovodrun" and not importlib.util.find_spec("horovod"):
        pytest.skip("Horovod is missing: dtrain install-horovod")
    words = {
        "": "",
        "horovodrun": f"-m horovod.runner.launch --gloo -np {size} -H localhost:{size}",
        "torchrun": f"-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={size}",
    }[name]
    return [sys.executable, *words.split(), *options, *[sys.executable] * (name == "horovodrun")]
