"""check, tune, profile and the advice, for a compiled step."""

import pytest
import torch
import torch.nn.functional as F
from support.estimators import Noisy, Plain
from support.hooks import by_hand, hooked
from support.run_folders import assert_same

import dtrain as dt
from dtrain.compiling import advice, update_rules
from dtrain.reporting.timer import Interval
from dtrain.tools import dry_run, tune


def finding(estimator, **settings):
    return {found.name: found for found in dt.Trainer(estimator, compile=True, **settings).check().findings}["compile"]


def test_check_compares_with_eager_mode_under_the_same_draws(counts):
    assert finding(Noisy)[1:] == (True, "The whole step is compiled. It agrees with eager mode.")
    assert counts.calls == ["whole"] * 5
    assert "without the update, since a step has several passes" in finding(Noisy, accumulate=2).detail


def test_check_finds_a_step_that_is_another_when_compiled(counts):
    class TwoFaced(Plain):
        def step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1]) + 0.1 * torch.compiler.is_compiling()

    found = finding(TwoFaced)
    assert found.passed is False and "The loss of step 2" in found.detail


def test_check_finds_a_wrong_update(counts, monkeypatch):
    monkeypatch.setattr(update_rules.SGD, "apply", lambda *_: None)
    found = finding(Plain, lr_initial=1e-5)
    assert found.passed is False and "updates are" in found.detail


@pytest.mark.parametrize(("max_steps", "kept"), [(100, {}), (10_000, {"compile": True})])
def test_tune_counts_the_time_to_compile(counts, monkeypatch, max_steps, kept):
    """On a clock by which a program takes 30 s to compile, a compiled step 0.1 s, and an eager one 0.2 s."""
    eager_steps = []

    class Timed(Plain):
        def step(self, batch):
            if not torch.compiler.is_compiling():
                eager_steps.append(None)
            return super().step(batch)

    monkeypatch.setattr(tune, "candidates", lambda _: [{"compile": True}])
    monkeypatch.setattr(
        dry_run, "perf_counter", lambda: 30 * counts.programs + len(counts.calls) / 10 + len(eager_steps) / 5
    )
    assert dt.Trainer(Timed, samples=50, max_steps=max_steps).tune().settings == kept


def test_a_profile_of_a_live_run_leaves_it_compiled(counts):
    class Marked(Plain):
        def forward(self, inputs):
            with dt.region("own"):
                return self.model(inputs)

    with dt.ctx(compile=True, samples=50):
        assert_same(dt.train(hooked(Marked, by_hand(2, "profile"))), dt.train(Marked))
        assert (counts.calls, counts.programs) == (["whole"] * 28, 1)
        profile = dt.Trainer(Marked).profile()
    assert profile.phases["compiled step"] > 0 == profile.phases["backward"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("interval", "steps_left", "settings", "times"),
    [
        (Interval(steps=20_000, seconds=6), 10**6, {}, 1),
        (Interval(steps=20_000, seconds=6), 10**4, {}, 0),
        (Interval(steps=200, seconds=6), 10**6, {}, 0),
        (Interval(steps=20_000, seconds=6, data_wait=4), 10**7, {}, 0),
        (Interval(steps=20_000, seconds=6), 10**6, {"optim": "rmsprop"}, 0),
    ],
)
def test_a_long_run_of_short_steps_is_told_once(capsys, interval, steps_left, settings, times):
    class Advised(dt.Hook):
        def begin(self, trainer):
            watch = advice.CompileAdvice(trainer.estimator)
            for _ in range(6):
                watch.add(interval, steps_left)

    dt.train(hooked(Plain, Advised()), max_steps=1, **settings)
    assert "".join(capsys.readouterr()).count("compile = yes") == times
