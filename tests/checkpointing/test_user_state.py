"""What changes during a run on the estimator, its modules and its hooks is saved, restored and rolled back."""

import copy
import itertools
import random
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from support.devices import on_cpu
from support.estimators import Noisy, points
from support.hooks import At, by_hand, hooked, stop_at
from support.run_folders import assert_same, events
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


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


@pytest.mark.medium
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


@pytest.mark.medium
def test_a_buffer_or_a_parameter_that_is_replaced_by_one_of_its_shape_resumes():
    class Centered(Noisy):
        def build_model(self):
            model = super().build_model()
            model.register_buffer("center", torch.zeros(3))
            return model

        def forward(self, inputs):
            output = self.model(inputs)
            if self.model.training:
                self.model.center = 0.9 * self.model.center + 0.1 * output.detach().mean(0)
            return output - self.model.center

    class Renewed(Noisy):
        def forward(self, inputs):
            if self.progress.step == 3:
                self.model[0].bias = nn.Parameter(torch.ones(12, device=self.device), requires_grad=False)
            return self.model(inputs)

    for app in (Centered, Renewed):
        unbroken = dt.train(app)
        dt.train(hooked(app, stop_at(8)), model_dir=app.__name__)
        assert_same(dt.train(app, fork_from=app.__name__), unbroken)
        assert_same(dt.train(app, model_dir=app.__name__), unbroken)
        assert dt.Trainer(app, model_dir=app.__name__).validate() == pytest.approx(unbroken.best)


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


@pytest.mark.medium
def test_scoring_and_export_have_the_state_of_their_checkpoint():
    class Annealed(Noisy):
        temperature = 1.0

        def forward(self, inputs):
            return self.model(inputs) / self.temperature

    cool = At(8, lambda trainer: setattr(trainer.estimator, "temperature", 0.1))
    run = dt.train(hooked(Annealed, cool), model_dir="run")
    trainer, x = dt.Trainer(Annealed, model_dir="run"), points(4)[0]
    assert trainer.validate("latest") == run.valid
    exported = torch.export.load(trainer.export("a.pt2", "latest")).module()
    torch.testing.assert_close(exported(x), on_cpu(run.model)(x) / 0.1)


class Tempered(Noisy):
    class Settings(Noisy.Settings):
        temperature: float = dt.setting(1.0, live=True)

    def forward(self, inputs):
        return self.model(inputs) / self.ctx.temperature


def test_a_checkpoint_is_scored_and_exported_with_the_live_settings_of_its_step():
    trainer = dt.Trainer(Tempered, temperature=2, schedule=[[1.5, "set", "temperature", 0.1]], model_dir="run")
    result = trainer.train()
    assert [trainer.validate(row["step"]) for row in result.history] == [row["valid"] for row in result.history]
    x = points(5)[0]
    exported = torch.export.load(trainer.export("model.pt2", "latest")).module()
    torch.testing.assert_close(exported(x), on_cpu(result.model)(x) / 0.1)
    assert dt.Trainer(Tempered, model_dir="run", temperature=3).validate("latest") != result.valid


def test_a_hooks_state_comes_back_as_it_was_and_one_that_cannot_be_saved_is_named_at_once():
    class Keeper(dt.Hook):
        def __init__(self, kept=None):
            self.kept = kept

        def state_dict(self):
            return {"kept": self.kept}

    kept = [np.random.RandomState(1).get_state(), np.float32(2), Path("a"), torch.__version__, deque([1], 3)]
    dt.train(hooked(Noisy, Keeper(kept), stop_at(2)), model_dir="run")
    dt.train(hooked(Noisy, keeper := Keeper()), model_dir="run")
    np.testing.assert_equal(keeper.kept[0], kept[0])
    assert (keeper.kept[1:], keeper.kept[4].maxlen) == ([2.0, "a", torch.__version__, deque([1])], 3)
    with pytest.raises(dt.ConfigError, match=r"Keeper.state_dict\(\)\['kept'\] is a Linear"):
        dt.train(hooked(Noisy, Keeper(nn.Linear(1, 1))), model_dir="other")
    assert not Path("other").exists()


def test_a_late_parameter_a_module_in_a_tuple_and_a_buffer_outside_the_state_dict_resume():
    class Odd(Noisy):
        def build_model(self):
            self.pair = (nn.Linear(3, 3), nn.Tanh())
            model = super().build_model()
            model.register_buffer("drift", torch.zeros(3), persistent=False)
            return model

        def build_optimizer(self):
            self.gain = nn.Parameter(torch.ones(()))
            return super().build_optimizer()

        def forward(self, inputs):
            self.model.drift += 0.01 * inputs[0, :3]
            return self.pair[0](self.model(inputs)) * self.gain + self.model.drift

    dt.train(hooked(Odd, stop_at(8)), model_dir="run")
    assert_same(dt.train(Odd, model_dir="run"), dt.train(Odd))
