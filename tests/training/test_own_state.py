"""What changes during a run on the estimator, its modules and its hooks is saved, restored and rolled back."""

import copy
import itertools
import random
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from toys import At, Noisy, Plain, assert_same, by_hand, events, hooked, points, stop_at

import dtrain as dt


class Running:
    """A user's own class, with no state_dict."""

    def __init__(self):
        self.total, self.recent = 0.0, deque(maxlen=3)

    def add(self, value):
        self.total += value
        self.recent.append(value)
        return self.total / 100 + sum(self.recent)


def bank(app):
    app.state[app.progress.step % 7, 5] += 1
    return app.state[:7, 5].square().sum().item()


def late(app):
    if app.progress.step > 6:
        app.late = getattr(app, "late", 0) + 1
    return getattr(app, "late", 0)


def through_data(app):
    app.state.data[1 + app.progress.step % 7, 5] += 1
    return app.state[1:8, 5].square().sum().item()


def recent(app):
    app.state.setdefault("steps", deque(maxlen=3)).append(app.progress.step)
    app.state.setdefault("sums", defaultdict(float))[app.progress.step] += 1
    return sum(app.state["steps"]) + len(app.state["sums"])


def grown(app):
    app.model.register_buffer("memory", torch.cat([getattr(app.model, "memory", torch.zeros(0)), torch.ones(1)]))
    return len(app.model.memory)


def decayed(app):
    if app.progress.step == 7:
        app.optimizer.param_groups[0]["weight_decay"] = 0.1
    return 0


def counted(app):
    app.state[app.progress.step % 3] += 1
    return app.state[0]


KINDS = {
    "a number": (lambda: 0.0, lambda app: setattr(app, "state", app.state + 1) or app.state),
    "made in mid-run": (lambda: None, late),
    "a tensor in place": (lambda: torch.zeros(2), lambda app: app.state.add_(1).sum().item()),
    "a large tensor": (lambda: torch.zeros(600, 600), bank),
    "a large array": (lambda: np.zeros((600, 600)), lambda app: counted(app).sum() / 600),
    "a long list": (lambda: [0] * 5000, counted),
    "a large tensor's data": (lambda: torch.zeros(600, 600), through_data),
    "inside a long list": (lambda: [[] for _ in range(5000)], lambda app: app.state[9].append(1) or len(app.state[9])),
    "containers made in mid-run": (dict, recent),
    "a buffer that grows": (lambda: None, grown),
    "in the optimizer": (lambda: None, decayed),
    "a counter": (Counter, counted),
    "a defaultdict": (lambda: defaultdict(int), counted),
    "a set": (set, lambda app: app.state.add(app.progress.step) or len(app.state)),
    "an object": (Running, lambda app: app.state.add(app.progress.step)),
    "nested": (lambda: {"runs": [Running()]}, lambda app: app.state["runs"][0].add(1)),
    "torch's generator": (torch.Generator, lambda app: torch.rand((), generator=app.state).item()),
    "numpy's generator": (lambda: np.random.default_rng(1), lambda app: app.state.random()),
    "numpy's old generator": (lambda: np.random.RandomState(1), lambda app: app.state.rand()),
    "Python's generator": (lambda: random.Random(1), lambda app: app.state.random()),
    "on a layer": (lambda: None, lambda app: setattr(app.model[3], "p", app.model[3].p * 0.9) or 0),
}  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_state_on_the_estimator_resumes_and_rolls_back(kind):
    make, advance = KINDS[kind]

    class Stateful(Noisy):
        def build_model(self):
            self.state = make()
            return super().build_model()

        def step(self, batch):
            return super().step(batch).loss * (1 + advance(self) / 100)

    unbroken = dt.train(Stateful)
    dt.train(hooked(Stateful, stop_at(8)), model_dir="run")
    assert_same(dt.train(Stateful, model_dir="run"), unbroken)
    for back in (0, 6):
        steering = by_hand(3, "validate"), by_hand(14, f"rollback {back}")
        assert_same(dt.train(hooked(Stateful, *steering), on_nan="rollback", keep=9), unbroken)


class Teacher(dt.Hook):
    """Makes its state in `begin`, draws in `pre_epoch`, and holds a module."""

    def begin(self, trainer):
        self.model, self.steps = copy.deepcopy(trainer.model), 0

    def pre_epoch(self, trainer):
        self.share = random.random() if trainer.phase == "train" else self.share

    def post_step(self, trainer):
        if trainer.phase == "train":
            self.steps += 1
            for own, theirs in zip(self.model.parameters(), trainer.model.parameters(), strict=True):
                own.data.lerp_(theirs.data, self.share)
                theirs.data.lerp_(own.data, 1 / (1 + self.steps))


class Declaring(Teacher):
    def state_dict(self):
        return {"model": self.model.state_dict(), "steps": self.steps, "share": getattr(self, "share", 0)}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.steps, self.share = state["steps"], state["share"]


@pytest.mark.parametrize("kind", [Teacher, Declaring])
def test_a_hooks_state_is_restored_after_begin(kind):
    dt.train(hooked(Noisy, kind(), stop_at(8)), model_dir="run")
    assert_same(dt.train(hooked(Noisy, kind()), model_dir="run"), dt.train(hooked(Noisy, kind())))


def test_data_that_never_changes_is_not_copied_and_checkpoints_hold_no_code():
    class Holding(Noisy):
        def build_model(self):
            self.table, self.words = np.zeros((1000, 1000)), [str(n) for n in range(50_000)]
            self.mixed = {"data": torch.zeros(1000, 1000), "steps": 0, "function": print}
            return super().build_model()

        def step(self, batch):
            self.mixed["steps"] += self.model.training
            return super().step(batch)

    dt.train(hooked(Holding, stop_at(8)), model_dir="run")
    torch.load(state := Path("run/checkpoints/step-00000008/state.pt"), weights_only=True)
    assert state.stat().st_size < 50_000
    (trainer := dt.Trainer(Holding, model_dir="run")).train()
    assert trainer.estimator.mixed | {"data": 0} == {"data": 0, "steps": 18, "function": print}


def test_a_method_that_is_swapped_and_put_back_is_no_state(capsys):
    class Swapping(Noisy):
        def step(self, batch):
            self.model.extra_repr = self.model.extra_repr  # as peft leaves a model that has generated
            return super().step(batch)

    dt.train(Swapping)
    assert "cannot be saved" not in capsys.readouterr().err


def test_what_cannot_be_saved_is_named_once(capsys):
    class Odd(Noisy):
        def step(self, batch):
            self.numbers = getattr(self, "numbers", (n for n in itertools.count()))
            self.made = {"function": lambda: 0}
            return super().step(batch)

    assert dt.train(Odd).state == "finished"
    warnings = capsys.readouterr().err
    assert warnings.count("self.numbers holds an iterator") == warnings.count("self.made holds the function") == 1


@pytest.mark.parametrize("declared", [False, True])
def test_a_hook_that_asks_for_a_rollback_is_not_caught_by_its_own_state(declared):
    class Once(dt.Hook):
        tries = 0

        def post_step(self, trainer):
            if (trainer.phase, trainer.step) == ("train", 9) and self.tries < 2:
                self.tries += 1
                trainer.command("rollback", 6)

    if declared:
        Once.state_dict = lambda self: {"tries": self.tries}
    run = dt.train(hooked(Noisy, Once()))
    assert len(events(run, "ack")) == 2
    assert_same(run, dt.train(Noisy))


def test_scoring_and_export_have_the_state_of_their_checkpoint():
    class Annealed(Noisy):
        temperature = 1.0

        def forward(self, inputs):
            return self.model(inputs) / self.temperature

    cool = At(8, lambda trainer: setattr(trainer.estimator, "temperature", 0.1))
    run = dt.train(hooked(Annealed, cool), model_dir="run")
    trainer, x = dt.Trainer(Annealed, model_dir="run"), points(4)[0]
    assert trainer.validate("latest") == run.valid
    torch.testing.assert_close(torch.export.load(trainer.export("a.pt2", "latest")).module()(x), run.model(x) / 0.1)


def test_a_mode_that_the_user_chose_holds_and_a_part_that_arrives_in_eval_mode_trains():
    def part():
        return nn.Sequential(nn.Linear(6, 6), nn.Dropout())

    parts = {
        "chosen": part().requires_grad_(False).eval(),
        "frozen": part().requires_grad_(False),
        "arrived": part().eval(),
        "by hook": part().requires_grad_(False),
        "thawed": part().requires_grad_(False).eval(),
    }
    model, modes = nn.Sequential(*parts.values(), norm := nn.BatchNorm1d(6).eval(), nn.Linear(6, 3)), {}

    class Choosing(dt.Hook):
        def begin(self, trainer):
            parts["by hook"].eval()

    look = At(3, lambda _: modes.update({name: own[1].training for name, own in parts.items()}, norm=norm.training))
    thaw = At(1, lambda _: parts["thawed"].requires_grad_(True))
    dt.fit(model, points(20), points(5), hooks=[Choosing(), thaw, look], max_ep=3)
    assert modes == {"chosen": False, "frozen": True, "arrived": True, "by hook": False, "thawed": True, "norm": False}


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_hook_sees_the_steps_own_metrics_batch_and_output(accumulate):
    seen = []

    class Looking(dt.Hook):
        def post_step(self, trainer):
            if accumulate == 1:
                hits = (trainer.output.argmax(1) == trainer.batch[1]).double().mean().item()
                assert (trainer.metrics["top1"], trainer.output.requires_grad) == (pytest.approx(hits), False)
            seen.extend([trainer.metrics["loss"]] * (trainer.phase == "train"))

    run = dt.train(hooked(Plain, Looking()), accumulate=accumulate)
    assert seen == pytest.approx([loss for m in events(run, "tb") for loss in m.get("losses", [m["loss"]])], rel=1e-5)


def test_the_default_ignored_label_counts_neither_in_gradients_nor_in_means():
    x, y = points(60, dtype=torch.float64)
    y[torch.arange(60) % 7 < 3] = -100

    def fit(accumulate):
        torch.manual_seed(0)
        return dt.fit(nn.Linear(6, 3).double(), (x, y), (x, y), accumulate=accumulate, batch_size=20, lr_initial=0.1)

    whole, divided = fit(1), fit(10)
    assert_same(whole, divided, 1e-12)
    assert whole.valid["loss"] == pytest.approx(nn.functional.cross_entropy(whole.model(x), y).item())
    assert whole.history[-1]["train"] == pytest.approx(divided.history[-1]["train"])


def test_a_runs_own_config_raises_no_warning_and_a_new_batch_size_is_pointed_to_accumulate(capsys):
    dt.train(Noisy, dt.train(Noisy, model_dir="run").run_dir / "config.ini")
    assert not capsys.readouterr().err
    with pytest.raises(dt.ConfigError, match="accumulate saves memory"):
        dt.train(Noisy, model_dir="run", batch_size=5)
