"""A run whose loss is not finite goes back to a checkpoint."""

import math

import pytest
from support.estimators import Plain
from support.hooks import Once, by_hand, hooked
from support.run_folders import answers, assert_same

import dtrain as dt

pytestmark = pytest.mark.quick


class Fragile(Plain):
    """Diverges at step 9, unless the rate is below a limit."""

    class Settings(Plain.Settings):
        limit: float = 0.02

    def step(self, batch):
        too_fast = self.progress.step == 8 and self.optimizer.param_groups[0]["lr"] > self.ctx.limit
        return super().step(batch).loss * (math.nan if too_fast else 1)


def test_on_nan_goes_back_to_a_scheduled_checkpoint_and_lowers_the_rate():
    run = dt.train(Fragile, on_nan="rollback", save_minutes=1e-9, keep=1)
    assert [(words, step) for words, step, _ in answers(run)] == [("rollback 6", 6), ("scale 0.5", 6)] * 2
    assert_same(run, dt.train(Fragile, schedule=[[1, "scale", 0.25]]))
    assert_same(run, dt.train(Fragile, replay=run.run_dir))
    assert_same(dt.train(Fragile, on_nan="rollback", save_interval=0), dt.train(Fragile, lr_initial=0.0125))


def test_on_nan_gives_up_after_a_bounded_number_of_tries_even_across_restarts():
    for _ in range(2):
        with pytest.raises(dt.Diverged, match="5 times has not helped"):
            dt.train(Fragile, on_nan="rollback", limit=0, model_dir="run")
        assert len(answers("run")) == 10


def poison_at(step):
    return Once(step, lambda trainer: trainer.model[2].bias.data.fill_(math.nan))


def test_weights_that_go_bad_at_the_last_save_are_recovered_from_and_no_command_is_lost():
    run = dt.train(hooked(Plain, poison_at(16)), on_nan="rollback", max_steps=16)
    assert (run.state, run.step) == ("finished", 16)
    run = dt.train(hooked(Plain, poison_at(8), by_hand(8, "stop")), on_nan="rollback")
    assert (run.state, answers(run)[-1]) == ("stopped", ("stop", 6, None))


def test_a_recovery_keeps_a_rescue_by_hand():
    trainer = dt.Trainer(hooked(Plain, by_hand(8, "set clip_norm 0.5", "lr 0.001"), poison_at(10)), on_nan="rollback")
    run = trainer.train()
    assert (trainer.ctx.clip_norm, trainer.optimizer.param_groups[0]["lr"]) == (0.5, pytest.approx(0.0005))
    assert_same(dt.train(Plain, replay=run.run_dir), run)


def test_a_run_that_goes_back_to_a_checkpoint_can_still_recover():
    hooks = by_hand(8, "scale 0.9"), by_hand(40, "rollback")
    late = poison_at(None)
    arm = Once(40, lambda _: setattr(late, "step", 9))
    run = dt.train(hooked(Plain, *hooks, arm, late), on_nan="rollback", max_ep=7, keep=1, validate_ep=0)
    assert (run.step, answers(run)[-2][:2]) == (42, ("rollback 6", 6))
