"""State is whatever changes in what the estimator, the hooks, the criterion and the data can reach."""

import argparse
import copy
import io
import random
from collections import deque
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from support.devices import DEVICE
from support.estimators import Noisy, Plain, points
from support.hooks import At, Once, by_hand, hooked, stop_at
from support.object_graphs import THINGS, Attrs, Box, Pair, Slotted, content
from support.run_folders import assert_same, weights
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import Dataset

import dtrain as dt


def assert_exact(make_app, **settings):
    """A resume, a fork, and a rollback to before and after step 7 all end where the unbroken run does."""
    unbroken = dt.train(make_app(), keep=9, **settings)
    dt.train(hooked(make_app(), stop_at(9)), model_dir="run", **settings)
    assert_same(dt.train(make_app(), model_dir="run"), unbroken)
    assert_same(dt.train(make_app(), fork_from=unbroken.run_dir, fork_at=2), unbroken)
    steering = by_hand(3, "save"), by_hand(10, "validate"), by_hand(14, "rollback 3"), by_hand(16, "rollback 12")
    assert_same(dt.train(hooked(make_app(), *steering), keep=9, **settings), unbroken)
    return unbroken


# Random graphs.

HOLDERS = [
    (lambda parts: parts, lambda holder, i: holder[i]),
    (tuple, lambda holder, i: holder[i]),
    (deque, lambda holder, i: holder[i]),
    (lambda parts: {f"k{i}": part for i, part in enumerate(parts)}, lambda holder, i: holder[f"k{i}"]),
    (lambda parts: Slotted(b=parts), lambda holder, i: holder.b[i]),
    (lambda parts: Attrs(Pair(0, parts)), lambda holder, i: holder.a.b[i]),
    (lambda parts: argparse.Namespace(parts=parts), lambda holder, i: holder.parts[i]),
]
UNSAVABLE = {"generator": (lambda: (n for n in range(9)), next)}
LEAVES = {name: thing for name, thing in THINGS.items() if name != "modules"} | UNSAVABLE
LEAVES["module"] = lambda: nn.BatchNorm1d(2, affine=False), lambda it: it.running_mean.add_(1)


def random_graph(rng, depth, made):
    """With a function for each leaf that finds its kind and its holder's way to it, from the graph."""
    if not depth or rng.random() < 0.2:
        kind = rng.choice(sorted(LEAVES))
        shared = [leaf for leaf in made if leaf[0] == kind]
        made.append(shared[0] if shared else (kind, LEAVES[kind][0]()))
        return made[-1][1], [(kind, lambda it: it)]
    hold, get = rng.choice(HOLDERS)
    parts, ways = zip(*(random_graph(rng, depth - 1, made) for _ in range(rng.randint(1, 3))), strict=True)
    holder = hold([*parts, cycle := []])
    cycle.append(holder)
    return holder, [(k, lambda it, i=i, way=way: way(get(it, i))) for i, own in enumerate(ways) for k, way in own]


class Rows(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, row):
        return torch.full([6], row / 20, dtype=torch.float64), row % 3


class Criterion:
    def __call__(self, output, target):
        return F.cross_entropy(output, target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48))
def test_a_change_anywhere_in_a_random_graph_is_restored_or_named(seed, capsys):
    def start(steps):
        rng = random.Random(seed)
        graph, ways = random_graph(rng, 3, [])
        kind, way = rng.choice([way for way in ways if "iterator" not in way[0]] or [("list", None)])
        graph, way = (graph, way) if way else (Box(it=[]), lambda box: box.it)
        hook, criterion, rows = At(3, None), Criterion(), Rows()

        class App(hooked(Plain, hook)):
            def build_data(self):
                return dt.data.Data(rows)

            def build_criterion(self):
                owner = [self, hook, criterion, rows][seed % 4]
                owner.graph, hook.function = graph, lambda _: LEAVES[kind][1](way(owner.graph))
                return criterion

        dt.train(App, model_dir="run", max_steps=steps)
        return kind, None if kind in UNSAVABLE else content(way(graph))

    kind, changed = start(4)
    if kind in UNSAVABLE:
        assert "holds an iterator, which cannot be saved" in capsys.readouterr().err
    assert start(5) == (kind, changed)


# Modules.


def at_step_7(change):
    class Change(dt.Hook):
        def post_step(self, trainer):
            if (trainer.phase, trainer.step) == ("train", 7):
                change(trainer)

    return lambda: hooked(Noisy, Change())


def swap_activation(trainer):
    trainer.model[2] = nn.PReLU(device=DEVICE).requires_grad_(False)


def swap_head(trainer):
    old, trainer.model[4] = trainer.model[4], nn.Sequential(nn.Linear(12, 5), nn.Linear(5, 3)).to(DEVICE)
    group = trainer.optimizer.param_groups[0]
    kept = [param for param in group["params"] if all(param is not own for own in old.parameters())]
    group["params"] = [*kept, *trainer.model[4].parameters()]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def halved(gradient):
    return gradient / 2


CHANGES = {
    "another class": lambda trainer: setattr(trainer.model[0], "__class__", Doubled),
    "a parametrization": lambda trainer: parametrizations.spectral_norm(trainer.model[0]),
    "a gradient's hook": lambda trainer: trainer.model[0].weight.register_hook(halved),
    "a swapped layer": swap_activation,
    "a swapped layer that is trained": swap_head,
    "pruning": lambda trainer: prune.l1_unstructured(trainer.model[0], "weight", 0.5),
    "a layer put in eval mode": lambda trainer: trainer.model[1].eval(),
    "a layer frozen": lambda trainer: trainer.model[1].requires_grad_(False),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_hooks_change_to_the_model_is_exact_and_can_be_scored(kind):
    unbroken = assert_exact(at_step_7(CHANGES[kind]))
    assert dt.Trainer(Noisy, model_dir=unbroken.run_dir).validate("latest") == unbroken.valid
    assert_same(dt.train(at_step_7(CHANGES[kind])(), model_dir="run").model.state_dict(), weights(unbroken))


def test_pruning_in_begin_resumes():
    class Sparse(dt.Hook):
        def begin(self, trainer):
            prune.l1_unstructured(trainer.model[0], "weight", 0.5)

    assert_exact(lambda: hooked(Noisy, Sparse()))


def test_a_teacher_and_a_generator_that_are_made_in_mid_run():
    class Jitter(nn.Module):
        def forward(self, x):
            self.rng = getattr(self, "rng", None) or np.random.default_rng(0)
            return x + self.rng.normal() * self.training

    class Distilled(Noisy):
        def build_model(self):
            return nn.Sequential(Jitter(), super().build_model())

        def step(self, batch):
            if self.progress.step == 7 and self.model.training:
                self.teacher = copy.deepcopy(self.model).requires_grad_(False).eval()
            step = super().step(batch)
            return step.loss + (F.mse_loss(step.output, self.teacher(batch[0])) if hasattr(self, "teacher") else 0)

    assert_exact(lambda: Distilled)


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training():
    from torch.ao import quantization

    class Quantized(Noisy):
        def build_model(self):
            model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
            model.qconfig = quantization.get_default_qat_qconfig("x86")
            return quantization.prepare_qat(model)

    assert_exact(lambda: Quantized)


def test_an_anchor_that_begin_takes_stays_the_first_starts():
    class Anchored(dt.Hook):
        def begin(self, trainer):
            self.anchor = [param.detach().clone() for param in trainer.model.parameters()]

        @torch.no_grad()
        def post_step(self, trainer):
            for param, anchor in zip(trainer.model.parameters(), self.anchor, strict=True):
                param.lerp_(anchor, 0.1 * (trainer.phase == "train"))

    assert_exact(lambda: hooked(Noisy, Anchored()))


@pytest.mark.parametrize(
    "hold", [lambda m: [("digit", m)], lambda m: {"a": 1, "b": [0, m]}, lambda m: Box(head=m), Slotted]
)
def test_a_module_is_trained_and_saved_wherever_it_is_kept(hold):
    class Headed(Noisy):
        def build_model(self):
            model = super().build_model()
            self.holder, heads[:] = hold(head := nn.Linear(3, 3)), [head, copy.deepcopy(head)]
            self.inner = Box(layer=model[0])
            return model

        def forward(self, inputs):
            return heads[0](self.model(inputs))

    heads = []
    result = assert_exact(lambda: Headed)
    assert not heads[0].weight.cpu().equal(heads[1].weight.cpu())
    assert len(result.modules) == 3


def test_a_transient_attribute_is_neither_saved_nor_named_nor_rolled_back(capsys):
    class Logging(Noisy):
        transient = "log", "model.last", "numbers"

        def build_model(self):
            self.log, self.numbers, self.bank = [], (n for n in range(99)), torch.zeros(1000, 500)
            return super().build_model()

        def step(self, batch):
            self.log += [self.progress.step] * self.model.training
            self.model.last = batch
            self.bank[0] += 1
            return super().step(batch)

    (trainer := dt.Trainer(hooked(Logging, by_hand(8, "rollback 6")))).train()
    assert len(trainer.estimator.log) == 20
    printed = capsys.readouterr()
    assert printed.out.count("holds weights 588 bytes, optimizer 588 bytes, self.bank 2.0 MB.\n") == 1
    assert "cannot" not in printed.err


@pytest.mark.parametrize(("names", "saved"), [((), True), (["data.train"], False), (["data.train.count"], False)])
def test_data_may_be_transient(names, saved, capsys):
    rows = Rows()

    class Counting(hooked(Plain, Once(1, lambda _: setattr(rows, "count", 1)))):
        transient = names

        def build_data(self):
            return dt.data.Data(rows)

    rows.count = 0
    dt.train(Counting, max_ep=1)
    assert ("count" in capsys.readouterr().out.partition("holds")[2].partition("\n")[0]) == saved


def test_an_app_may_have_a_transient_of_its_own():
    class Own(Noisy):
        def transient(self):
            return 1

    assert dt.train(Own, max_ep=1).state == "finished"


def test_a_metric_object_may_be_an_attribute(capsys):
    class Scored(Noisy):
        def build_model(self):
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            return super().build_model()

        def valid_step(self, batch):
            self.accuracy.update(self.model(batch[0]), batch[1])
            return self.step(batch)

    assert_exact(lambda: Scored)
    assert "cannot" not in capsys.readouterr().err


def test_an_optimizers_own_attributes():
    class Langevin(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params, 0.05)
            self.count, self.noise = 0, torch.Generator().manual_seed(0)

        def step(self):
            super().step()
            self.count += 1
            for param in self.param_groups[0]["params"]:
                param.data += torch.randn(param.shape, generator=self.noise).to(DEVICE) / 100 / self.count

    class Sampling(Noisy):
        def build_optimizer(self):
            return Langevin(self.model.parameters())

    assert_exact(lambda: Sampling)


# Hooks and data.


def test_a_resume_names_what_a_hook_had_opened(capsys):
    class Writing(dt.Hook):
        def pre_epoch(self, trainer):
            self.file = io.StringIO()

    dt.train(hooked(Plain, Writing(), stop_at(8)), model_dir="run")
    assert not capsys.readouterr().err
    dt.train(hooked(Plain, Writing()), model_dir="run")
    assert "Writing.file was a StringIO, which a checkpoint cannot hold" in capsys.readouterr().err


@pytest.mark.parametrize("lazy", [False, True])
def test_a_hooks_edit_to_a_table_is_exact_though_reading_loads_or_caches(lazy):
    x, y = points(53)

    class Table(Dataset):
        def __init__(self):
            self.since, self.table = pd.Timestamp("2020-01-01"), None if lazy else self.load()

        def load(self):
            return pd.DataFrame({"label": y.tolist(), "day": pd.date_range("2020-01-01", periods=53)})

        def __len__(self):
            return 53

        def __getitem__(self, row):
            self.table = self.load() if self.table is None else self.table
            return x[row], int(self.table.iloc[row]["label"])

    class Relabel(dt.Hook):
        def post_epoch(self, trainer):
            if trainer.phase == "train":
                trainer.estimator.set.table.loc[trainer.epoch :: 3, "label"] = 0

    class Tabled(hooked(Noisy, Relabel())):
        def build_data(self):
            self.set = Table()
            return dt.data.Data(self.set, points(9))

    assert_exact(lambda: Tabled)


def test_a_new_argument_wins_only_in_the_attribute_that_it_sets():
    class Warm(dt.Hook):
        def __init__(self, warmup):
            self.left, self.steps = warmup, 0

        def post_step(self, trainer):
            self.left, self.steps = self.left - 1, self.steps + 1

    for warmup, steps in ((100, 3), (0, 5)):
        dt.fit(
            nn.Linear(6, 3), points(99), hooks=[hook := Warm(warmup)], model_dir="run", max_steps=steps, batch_size=9
        )
    assert (hook.left, hook.steps) == (-2, 5)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_hooks_edit_to_the_samples_is_exact(as_list):
    def app():
        x, y = points(53)

        class Relabel(dt.Hook):
            def post_epoch(self, trainer):
                if trainer.phase == "train":
                    y.data[trainer.epoch :: 3] = trainer.epoch % 3

        class Relabelled(hooked(Noisy, Relabel())):
            def build_data(self):
                return dt.data.Data(list(zip(x, y, strict=True)) if as_list else (x, y), points(9))

        return Relabelled

    assert_exact(app)


def test_a_memo_and_a_lazy_corpus_are_no_state(capsys):
    class Lazy:
        def __init__(self):
            self.corpus, self.memo = None, {}

        def __len__(self):
            return 200

        def __getitem__(self, row):
            self.corpus = torch.randn(200, 6000).double() if self.corpus is None else self.corpus
            return self.memo.setdefault(row, self.corpus[row].clone())[:6], row % 3

    class Reading(hooked(Plain, At(-1, None))):
        def build_data(self):
            self.set = Lazy()
            return dt.data.Data(self.set)

    dt.train(Reading, model_dir="run")
    assert sum(file.stat().st_size for file in Path("run/checkpoints").rglob("*.pt")) < 200_000
    assert "data.train.memo, which reading a sample changes" in capsys.readouterr().out


def test_a_rollback_to_before_a_large_array_changed():
    class Banked(Noisy):
        def build_model(self):
            self.bank = np.arange(5e6)
            return super().build_model()

        def step(self, batch):
            self.bank[-1] += self.progress.step > 6 and self.model.training
            return super().step(batch).loss * (self.bank[-1] - 5e6 + 2)

    steered = dt.train(hooked(Banked, by_hand(9, "rollback 6")), lr_initial=0.01)
    assert_same(steered, dt.train(Banked, lr_initial=0.01))


def test_a_secret_that_is_copied_into_state_is_in_no_file():
    class Declaring(dt.Hook):
        def state_dict(self):
            return {"url": "https://a.example/?key=CANARY0001"}

    class Fetching(hooked(Noisy, Declaring())):
        class Settings(Noisy.Settings):
            api_token: str = ""

        def step(self, batch):
            self.headers = getattr(self, "headers", {"Authorization": f"Bearer {self.ctx.api_token}"})
            return super().step(batch)

    dt.train(Fetching, model_dir="run", api_token="CANARY0001", max_ep=1)
    assert not [file for file in Path("run").rglob("*") if file.is_file() and b"CANARY0001" in file.read_bytes()]
    assert "settings" not in torch.load("run/model_best.pt")["model_params"]
    (trainer := dt.Trainer(Fetching, model_dir="run", api_token="CANARY0001", max_ep=2)).train()
    assert trainer.estimator.headers == {"Authorization": "Bearer CANARY0001"}


def test_the_contents_of_a_checkpoint_include_the_average(capsys):
    dt.fit(nn.Linear(4, 1), (torch.ones(8, 4), torch.ones(8, 1)), loss=nn.MSELoss(), average="ema", max_ep=1)
    assert "holds weights 20 bytes, optimizer 20 bytes, average 20 bytes.\n" in capsys.readouterr().out
