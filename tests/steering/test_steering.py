"""Commands and schedules change a run, survive a restart, and can be replayed."""

import pytest
from support.estimators import Noisy, Plain
from support.hooks import Interrupt, Once, Rates, by_hand, hooked, stop_at
from support.run_folders import answers, assert_same, checkpoints, events

import dtrain as dt

pytestmark = pytest.mark.quick

STAIRS = {"lr_initial": 0.08, "lr_curve": [["*", 0.5, "4 steps", -1]], "max_steps": 12}


def test_lr_scale_and_reset_bend_the_curve_from_their_steps():
    rates = Rates()
    dt.train(hooked(Plain, rates, by_hand(2, "lr 0.2"), by_hand(5, "scale 0.1"), by_hand(10, "reset")), **STAIRS)
    assert list(rates.seen.values()) == pytest.approx(
        [0.08, 0.08, 0.2, 0.2, 0.1, *[0.01] * 3, 0.005, 0.005, 0.02, 0.02]
    )


class Live(Noisy):
    class Settings(Noisy.Settings):
        gain: float = dt.setting(1.0, live=True, gt=0)

    def forward(self, inputs):
        return self.model(inputs) * self.ctx.gain


def test_set_reaches_the_optimizer_and_the_app():
    sets = by_hand(3, "set momentum 0.5", "set weight_decay 0.1", "set clip_norm 2", "set gain 3")
    trainer = dt.Trainer(hooked(Live, sets))
    trainer.train()
    group = trainer.optimizer.param_groups[0]
    assert (group["momentum"], group["weight_decay"], trainer.ctx.clip_norm, trainer.ctx.gain) == (0.5, 0.1, 2, 3)
    betas = Rates("betas")
    dt.train(hooked(Live, betas, by_hand(3, "set momentum 0.5")), optim="Adam")
    assert (betas.seen[2], betas.seen[3]) == ((0.9, 0.999), (0.5, 0.999))


def test_a_refused_command_has_a_reason_and_no_effect():
    bad = by_hand(3, "set gain -1", "set batch_size 5", "set colour red", "lr 0.001", "rollback 5", "resume")
    run = dt.train(hooked(Live, bad), lr_minimal=0.01)
    causes = [
        "greater than 0",
        "cannot change",
        "not a setting",
        "below lr_minimal",
        "no checkpoint",
        "running already",
    ]
    assert all(cause in why for cause, (_, _, why) in zip(causes, answers(run), strict=True))
    assert_same(run, dt.train(Live))


def test_a_validation_by_hand_changes_neither_best_nor_patience_nor_hooks():
    def run(*hooks):
        return dt.train(hooked(Noisy, dt.Plateau(patience=1, threshold=0.9), *hooks), patience=3, max_ep=4)

    asked, plain = run(by_hand(8, "validate", "validate", "validate", "validate")), run()
    assert_same(asked, plain)
    assert (asked.best, asked.step, len(asked.history)) == (plain.best, 24, 4)
    assert [m["s"] for m in events(asked, "tm") if m.get("by_hand")] == [8] * 4


def test_the_plateau_hook_lowers_the_rate():
    rates = Rates()
    dt.train(hooked(Plain, rates, dt.Plateau(patience=2, factor=0.5, threshold=100)), max_ep=6)
    assert [rates.seen[6 * epoch] for epoch in range(6)] == [0.05, 0.05, 0.05, 0.025, 0.025, 0.0125]


def test_a_schedule_equals_the_same_commands_by_hand():
    scheduled = dt.train(Live, schedule=[[0.5, "lr", 0.01], ["8 steps", "set", "gain", 2], ["50%", "scale", 3]])
    by_hands = by_hand(3, "lr 0.01"), by_hand(8, "set gain 2"), by_hand(9, "scale 3")
    assert_same(scheduled, dt.train(hooked(Live, *by_hands)))
    with pytest.raises(dt.ConfigError, match="schedule: set keep 2: keep cannot change"):
        dt.train(Live, schedule=[[1, "set", "keep", 2]])


def test_commands_survive_a_restart_and_only_a_newly_given_value_beats_them():
    dt.train(hooked(Noisy, by_hand(3, "lr 0.01", "set momentum 0.5"), stop_at(4)), model_dir="run", lr_initial=0.1)

    def resumed_with(step, **settings):
        trainer = dt.Trainer(hooked(Noisy, stop_at(step)), model_dir="run", **settings)
        trainer.train()
        return [trainer.optimizer.param_groups[0][key] for key in ("lr", "momentum")]

    assert resumed_with(5, lr_initial=0.1) == resumed_with(6) == resumed_with(7, config="run/config.ini") == [0.01, 0.5]
    assert resumed_with(8, lr_initial=0.2) == [0.2, 0.5]
    assert resumed_with(9, lr_initial=0.2, momentum=0.8) == [0.2, 0.8]


@pytest.mark.medium
def test_a_setting_given_for_the_first_time_beats_a_command_even_at_its_default():
    dt.train(hooked(Noisy, by_hand(3, "set momentum 0.5"), stop_at(4)), model_dir="run")
    momenta = Rates("momentum")
    dt.train(hooked(Noisy, momenta), model_dir="run", momentum=0.9)
    assert set(momenta.seen.values()) == {0.9}


def test_a_rollback_keeps_later_checkpoints_as_a_branch_and_abandons_later_commands():
    steered = by_hand(3, "scale 0.5"), by_hand(8, "lr 0.9"), by_hand(15, "rollback 6", "stop")
    stopped = dt.train(hooked(Noisy, *steered), model_dir="run", keep=9)
    assert (stopped.step, checkpoints("run"), len(stopped.history)) == (6, [3, 6, 12, 15], 1)
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy, schedule=[["3 steps", "scale", 0.5]]))


def test_the_checkpoint_before_the_latest_manual_change_is_pinned_and_is_where_rollback_goes():
    pinned = []
    look = Once(29, lambda _: pinned.extend(checkpoints("run")))
    run = dt.train(
        hooked(Noisy, by_hand(8, "lr 0.0"), look, by_hand(29, "rollback")), model_dir="run", keep=1, max_ep=5
    )
    assert 8 in pinned
    assert answers(run)[-1] == ("rollback", 8, None)
    assert_same(run, unsteered := dt.train(Noisy, max_ep=5))
    assert run.best == unsteered.best


def test_a_replay_ends_with_the_same_bits_whatever_was_done_to_the_run():
    def app(*hooks):
        return hooked(Live, dt.Plateau(patience=1, threshold=0.5, factor=0.9), *hooks)

    first = {"lr_curve": [["warmup", 1], ["cos", "0.1x", "rest"]], "schedule": [[1.5, "scale", 0.9]], "keep": 9}
    steering = by_hand(2, "lr 0.03"), by_hand(8, "set gain 2", "pause", "resume"), by_hand(11, "rollback 6")
    dt.train(app(*steering, by_hand(13, "set momentum 0.6", "scale 2")), model_dir="run", **first)
    steering = by_hand(21, "scale 0.1"), by_hand(23, "rollback 12"), by_hand(26, "set clip_norm 0.1")
    run = dt.train(app(*steering), model_dir="run", max_ep=5, lr_initial=0.07)
    assert run.step == 30
    assert_same(dt.train(app(), replay="run", **first), run)
    dt.train(app(stop_at(7)), "run/config.ini", replay="run", model_dir="copy")
    assert_same(dt.train(app(), model_dir="copy"), run)
    assert_same(dt.train(app(), replay="copy", **first), run)


def test_a_momentum_that_its_curve_would_take_out_of_range_is_refused():
    run = dt.train(hooked(Plain, by_hand(2, "set momentum 0.97")), momentum_curve=[["+", 0.02, 1, 2]])
    assert "momentum_curve would reach 1.01" in answers(run)[0][2]
    with pytest.raises(dt.ConfigError, match="momentum_curve would reach"):
        dt.train(Plain, momentum_curve=[["+", 0.2, 1, 1]])


@pytest.mark.medium
def test_extending_a_run_makes_no_scheduled_change_twice_and_still_replays():
    settings = {"schedule": [[0, "scale", 0.9], ["50%", "scale", 0.1]], "average": "swa"}
    dt.train(Plain, model_dir="run", **settings)
    run = dt.train(Plain, model_dir="run", max_ep=8, lr_initial=0.04)
    assert [step for words, step, _ in answers(run) if words == "scale 0.1"] == [9]
    assert_same(dt.train(Plain, "run/config.ini", replay="run"), run)


@pytest.mark.medium
def test_a_change_at_a_restart_in_mid_validation_replays():
    with pytest.raises(KeyboardInterrupt):
        dt.train(hooked(Plain, Interrupt(12)), model_dir="run", valid_size=2, schedule=[[2, "scale", 0.1]])
    run = dt.train(Plain, model_dir="run", lr_initial=0.04)
    assert_same(dt.train(Plain, "run/config.ini", replay="run"), run)
