"""How the loop records its steps, and how it ends on a time limit, a NaN or an exception."""

import math
from itertools import pairwise
from pathlib import Path

import pytest
from support.commands import exit_status
from support.estimators import Noisy, Plain, Poisoned, points
from support.hooks import At, hooked
from support.run_folders import checkpoints, events, status

import dtrain as dt

pytestmark = pytest.mark.quick


def test_a_time_limit_leaves_the_run_resumable_with_status_75():
    assert exit_status(Plain, "--model_dir", "run", "--max_ep", 10**6, "--time_limit", 0.05) == 75
    assert (status("run")["state"], checkpoints("run")[-1]) == ("stopped", status("run")["step"])


def test_a_nan_keeps_its_step_and_never_replaces_a_good_checkpoint(capsys):
    with pytest.raises(dt.Diverged, match=r"became nan at step 9\. Parameters affected: 0\.weight") as caught:
        dt.train(Poisoned, model_dir="run")
    assert (caught.value.step, status("run")["state"], checkpoints("run")) == (9, "failed", [6])
    assert exit_status(Poisoned) == 1
    assert "Traceback" not in capsys.readouterr().err


def test_weights_that_go_bad_on_the_last_step_before_a_save_are_not_saved():
    with pytest.raises(dt.Diverged, match=r"not finite at step 12: 2\.bias"):
        dt.train(hooked(Plain, At(12, lambda t: t.model[2].bias.data.fill_(math.inf))), model_dir="run")
    assert checkpoints("run") == [6]


def test_every_step_has_its_loss_in_the_journal():
    class Counting(Plain):
        def step(self, batch):
            return super().step(batch).loss * 0 + self.progress.step

    messages = events(dt.train(Counting), "tb")
    assert [loss for m in messages for loss in m.get("losses", [m["loss"]])] == list(range(18))


@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration])
@pytest.mark.parametrize("place", ["step", "dataset", "loader worker"])
def test_an_exception_in_user_code_fails_the_run_and_end_hooks_run(error, place):
    def fail(*args):
        raise error

    class Failing(Noisy):
        step = fail if place == "step" else Noisy.step

        def build_data(self):
            return dt.data.Data(points(30), transform=None if place == "step" else fail)

    class End(dt.Hook):
        def end(self, trainer):
            Path("ended").touch()

    with pytest.raises((error, RuntimeError)):
        dt.train(hooked(Failing, End()), model_dir="run", num_workers=int(place == "loader worker"))
    assert (status("run")["state"], Path("ended").exists()) == ("failed", True)
    assert "in fail" in Path("run/log.txt").read_text()


@pytest.fixture
def slowing(monkeypatch):
    """A hook that sets the timer's clock: a step takes a millisecond up to step 100, and a second from then on."""
    clock = [0.0]
    monkeypatch.setattr("dtrain.reporting.timer.perf_counter", lambda: clock[0])

    class Tick(dt.Hook):
        def post_step(self, trainer):
            clock[0] = min(trainer.step, 100) / 1000 + max(trainer.step - 100, 0)

    return Tick()


def test_steps_that_become_slower_than_planned_are_still_reported_promptly(slowing):
    run = dt.train(hooked(Plain, slowing), samples=1500, max_ep=1)
    reported = [message["s"] for message in events(run, "tb")]
    assert len([step for step in reported if step <= 100]) < 10
    slow = [100, *(step for step in reported if step > 100)]
    assert max(later - earlier for earlier, later in pairwise(slow)) <= 2


def test_a_profile_has_its_ten_steps_however_slow_they_are(slowing):
    dt.train(hooked(Plain, slowing, At(110, lambda t: t.command("profile"))), samples=1500, max_ep=1, model_dir="run")
    assert [folder.name for folder in Path("run/profiles").iterdir()] == ["step-120"]
