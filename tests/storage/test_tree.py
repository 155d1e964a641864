"""No command or mistake destroys training: what a rollback leaves is kept, and so is what came before a change."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from support.commands import ctl
from support.estimators import Noisy, Plain, points
from support.hooks import At, Rates, by_hand, hooked, stop_at
from support.run_folders import assert_same, checkpoints, events, kept, status, weights

import dtrain as dt
from dtrain.link import journal
from dtrain.storage.retention import reasons_to_keep
from dtrain.storage.tree import Info, Tree
from dtrain.viz.runs.timeline import Timeline


class Unscored(Plain):
    def build_data(self):
        return dt.data.Data(points(53, dtype=torch.float64))


class Regression(Plain):
    """Too high a rate makes its loss grow for some epochs before it overflows."""

    def step(self, batch):
        return (self.model(batch[0])[:, 0] - batch[1]).square().mean()


def drawn(run):
    """The steps and values of the validation loss, as the dashboard has them."""
    (history := Timeline()).add(journal.read(Path(run)))
    return [list(column) for column in history.series["tm", "loss"].points]


@pytest.mark.quick
def test_one_command_undoes_a_rollback_with_its_commands_best_and_history():
    steered = by_hand(4, "set weight_decay 0.01"), by_hand(20, "scale 0.5")
    expected = dt.train(
        Noisy, max_ep=6, schedule=[["4 steps", "set", "weight_decay", 0.01], ["20 steps", "scale", 0.5]]
    )
    dt.train(hooked(Noisy, *steered, by_hand(27, "rollback 4", "lr 0.3"), stop_at(28)), model_dir="run", max_ep=6)
    assert kept("run")["27"] == ["branch left at 27"]
    run = dt.train(hooked(Noisy, by_hand(29, "rollback 27")), model_dir="run")
    assert_same(run, expected)
    assert_same(weights(run, "best"), weights(expected, "best"))
    assert [row["valid"] for row in run.history] == [row["valid"] for row in expected.history]
    assert drawn("run") == drawn(expected.run_dir)
    assert_same(dt.train(Noisy, max_ep=6, replay="run"), run)


def test_checkpoints_are_listed_by_the_metric_that_validation_gives(capsys):
    class LossOnly(Plain):
        def step(self, batch):
            return super().step(batch).loss

    run = dt.train(LossOnly, model_dir="run")
    capsys.readouterr()
    assert ctl("run", "checkpoints") == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert (header.split()[1], float(rows[-1].split()[1])) == ("loss", pytest.approx(run.valid["loss"], abs=1e-3))


def test_three_branches_are_kept_and_the_best_score_of_any():
    first = dt.train(Plain, model_dir="run", max_ep=12, best_metric="loss", schedule=[["2 steps", "save"]], keep=99)
    for step in (7, 8, 9, 10, 11):
        assert ctl("run", "rollback", 2) == 0
        dt.train(hooked(Plain, stop_at(step)), model_dir="run")
    why = kept("run")
    assert [label for label in why if why[label][0].startswith("branch")] == ["8", "9", "10"]
    (champion,) = (label for label in why if why[label] == ["best of all branches"])
    assert dt.Trainer(Plain, model_dir="run").validate(champion) == first.best


@pytest.mark.parametrize("estimator", [Plain, Unscored])
@pytest.mark.parametrize("correction", ["reset", "lr 0.05"])
def test_a_bare_rollback_goes_to_before_the_change_that_did_harm_however_many_followed(estimator, correction, capsys):
    later = [by_hand(step, "scale 1.01") for step in range(46, 60, 2)]
    steering = by_hand(20, "set weight_decay 0"), by_hand(32, "lr 50"), by_hand(44, correction), *later
    dt.train(hooked(estimator, *steering, stop_at(70)), model_dir="run", max_ep=14, keep=1)
    assert "clearly worse since `lr 50` at step 32. `dtrain ctl run rollback 32`" in capsys.readouterr().err
    assert (kept("run")["32"], events("run", "save")[-1]["pinned"]) == (["before lr 50"], 32)
    assert ctl("run", "rollback") == 0
    assert_same(dt.train(estimator, model_dir="run"), dt.train(estimator, max_ep=14))


@pytest.mark.parametrize("estimator", [Plain, Unscored])
def test_a_change_that_the_run_has_recovered_from_is_let_go_after_five_more(estimator):
    steering = [by_hand(step, "scale 1.01") for step in range(7, 100, 13)]
    run = dt.train(hooked(estimator, *steering), max_ep=25, keep=1, best_metric="loss", lr_initial=0.01)
    assert [label for label, why in kept(run).items() if "before scale 1.01" in why] == ["46", "59", "72", "85", "98"]
    assert not events(run, "alert")


@pytest.mark.parametrize("on_nan", ["stop", "rollback"])
@pytest.mark.parametrize("rate", [50, 1e25])
def test_a_change_that_makes_the_run_diverge_is_dropped_and_the_run_trains_on(on_nan, rate, capsys):
    settings = {"max_ep": 30, "lr_initial": 0.01, "keep": 1, "on_nan": on_nan}
    run = dt.train(hooked(Regression, by_hand(14, f"lr {rate}")), **settings)
    assert f"went back to step 14 and on from there, without `lr {rate:g}`." in capsys.readouterr().err
    assert_same(run, dt.train(Regression, **settings))


@pytest.mark.parametrize(("estimator", "more"), [(Unscored, {}), (Plain, {"best_metric": "loss", "best_mode": "max"})])
def test_a_finished_run_that_is_extended_at_a_ruinous_rate_can_be_extended_again_without_it(estimator, more):
    done = weights(dt.train(estimator, model_dir="run", max_ep=5, keep=1))
    dt.train(estimator, model_dir="run", max_ep=12, lr_initial=30, **more)
    assert ctl("run", "rollback") == 0
    assert_same("run", done)
    assert (status("run")["state"], status("run")["step"]) == ("stopped", 30)
    assert "lr_initial = 0.05" in Path("run/config.ini").read_text()
    assert_same(dt.train(estimator, model_dir="run"), dt.train(estimator, max_ep=12))


def test_a_restart_that_changes_a_setting_which_is_not_steered_keeps_its_checkpoint_too():
    dt.train(hooked(Unscored, stop_at(8)), model_dir="run", keep=1)
    dt.train(Unscored, model_dir="run", label_smoothing=0.5)
    assert kept("run")["8"] == ["before label_smoothing 0.5"]
    ctl("run", "rollback")
    assert_same(dt.train(Unscored, model_dir="run"), dt.train(Unscored))


def test_a_setting_that_a_rollback_has_undone_can_be_given_again():
    dt.train(Plain, model_dir="run")
    first = weights(dt.train(Plain, model_dir="run", max_ep=5, lr_initial=0.01))
    ctl("run", "rollback")
    assert_same(dt.train(Plain, model_dir="run", lr_initial=0.01), first)


def test_stepping_back_again_and_again_is_one_branch():
    done = weights(dt.train(Unscored, model_dir="run", max_ep=8, keep=8))
    assert [ctl("run", "rollback") for _ in range(6)] == [0] * 6
    assert (status("run")["step"], ctl("run", "rollback", 48)) == (12, 0)
    assert_same("run", done)


def test_a_lost_tree_is_made_anew_with_the_journal_or_without():
    dt.train(hooked(Noisy, by_hand(8, "lr 0.3"), by_hand(10, "rollback"), stop_at(14)), model_dir="run")
    Path("run/checkpoints/tree.json").unlink()
    shutil.copytree("run/checkpoints", "bare/checkpoints")
    for folder in ("run", "bare"):
        assert_same(dt.train(Noisy, model_dir=folder), dt.train(Noisy))


def test_noisy_losses_are_not_held_against_a_harmless_change():
    steering = [by_hand(step, "scale 0.99") for step in range(30, 156, 9)]
    run = dt.train(hooked(Unscored, *steering), batch_size=1, lr_initial=0.005)
    assert (run.step, events(run, "alert")) == (159, [])


def test_a_run_without_a_score_has_no_best_to_go_back_to(capsys):
    dt.train(Unscored, model_dir="run")
    assert ctl("run", "rollback", "best") == 2
    assert "has no best checkpoint" in capsys.readouterr().err


def test_a_failed_or_dead_run_is_rolled_back_and_a_live_one_is_not_touched_from_its_files():
    with pytest.raises(dt.Diverged):
        dt.train(hooked(Plain, At(14, lambda t: t.model[0].bias.data.fill_(math.nan))), model_dir="run")
    assert ctl("run", "rollback", 6) == 0
    Path("run/status.json").write_text(json.dumps(status("run") | {"state": "running"}))
    assert ctl("run", "rollback", 12) == 0
    assert ctl("run", "rollback", 13) == 2
    assert_same(dt.train(Plain, model_dir="run"), dt.train(Plain))


def test_the_listing_says_what_is_kept_and_tells_two_checkpoints_of_one_step_apart(capsys):
    first = weights(dt.train(hooked(Plain, by_hand(8, "lr 0.02")), model_dir="run", keep=1))
    ctl("run", "rollback")
    second = weights(dt.train(Plain, model_dir="run"))
    capsys.readouterr()
    assert ctl("run", "checkpoints") == 0
    head, *rows = (line.split(None, 4) for line in capsys.readouterr().out.splitlines())
    assert head == ["step", "top1", "size", "why"]
    assert {row[0]: row[4] for row in rows}.items() >= {"18b": "latest; best", "18a": "branch left at 18"}.items()
    for label, expected in [("18a", first), ("18b", second), ("18", first)]:
        assert ctl("run", "rollback", label) == 0
        assert_same("run", expected)


def test_a_rollback_that_reached_the_journal_holds_after_a_kill():
    dt.train(hooked(Noisy, by_hand(8, "lr 0.3"), stop_at(14)), model_dir="run")
    shutil.copytree("run", "killed", symlinks=True)
    ctl("run", "rollback")
    shutil.copyfile("run/events.jsonl", "killed/events.jsonl")
    assert_same(dt.train(Noisy, model_dir="killed"), dt.train(Noisy))


def test_older_checkpoints_are_kept_at_widening_distances():
    tree = Tree()
    for step in range(1, 2001):
        tree.infos.append(Info(step=step))
        tree.infos = [info for info in tree.infos if info.name in reasons_to_keep(tree, keep=5)]
    steps = [info.step for info in tree.infos]
    assert (len(steps), steps[-5]) == (9, 1996)
    assert steps[0] < 1500 and steps[3] > 1850


class Spiking(Plain):
    def step(self, batch):
        return super().step(batch).loss * (10_000 if self.progress.step == 26 else 1)


@pytest.mark.quick
def test_a_loss_spike_is_marked_and_the_checkpoint_before_it_is_kept(capsys):
    run = dt.train(Spiking, max_ep=12, keep=1)
    assert [(alert["kind"], alert["s"], alert["back"]) for alert in events(run, "alert")] == [("spike", 27, "24")]
    assert "before the loss spike at 27" in kept(run)["24"]
    assert "The loss spiked to" in (run.run_dir / "log.txt").read_text()


@pytest.mark.parametrize("settings", [{}, {"save_interval": 0, "validate_ep": 0}, {"save_minutes": 1e-9}])
def test_on_spike_rolls_back_and_skips_the_batch_whichever_checkpoint_it_finds(settings):
    run = dt.train(hooked(Spiking, by_hand(20, "scale 0.5")), max_ep=8, on_spike="rollback", **settings)
    assert_same(run, dt.train(Spiking, max_ep=8, schedule=[["20 steps", "scale", 0.5], ["26 steps", "skip"]]))
    assert_same(run, dt.train(Spiking, max_ep=8, replay=run.run_dir))
    assert run.valid["loss"] < 1


def test_on_spike_skips_earlier_batches_where_an_update_caused_the_spike():
    class Ruined(Regression):
        def step(self, batch):
            loss = super().step(batch)
            return loss + (loss - loss.detach()) * (1000 if self.progress.step == 26 else 0)

    run = dt.train(Ruined, max_ep=8, on_spike="rollback", lr_initial=0.01)
    assert 26 in [ack["s"] for ack in events(run, "ack") if ack["a"] == "skip"]
    assert run.valid["loss"] < 1


@pytest.mark.slow
def test_checkpoints_hold_no_history():
    def size(epochs):
        run = dt.train(Plain, samples=10, max_ep=epochs, save_interval=0)
        assert len(run.history) == epochs
        return (run.run_dir / f"checkpoints/step-{epochs:08d}/state.pt").stat().st_size

    assert size(300) - size(3) < 200


def test_the_length_and_accumulate_are_live():
    sizes, rates = {}, Rates()

    class Counting(Plain):
        def step(self, batch):
            if self.model.training:
                sizes[self.progress.step] = len(batch[0])
            return super().step(batch)

    curve = {"lr_curve": [["linear", 0, "rest"]]}
    run = dt.train(hooked(Counting, rates, by_hand(2, "set max_ep 4", "set accumulate 2")), **curve)
    assert (run.step, [*sizes.values()][:4], rates.seen[12]) == (24, [10, 10, 5, 5], pytest.approx(0.025))
    assert_same(dt.train(Plain, replay=run.run_dir, **curve), run)
    cut_short = dt.train(hooked(Plain, At(4, lambda trainer: trainer.command("set", "max_steps", 5))))
    assert (cut_short.state, cut_short.step, checkpoints(cut_short)[-1]) == ("finished", 5, 5)


def test_a_fraction_of_an_epoch_is_a_length():
    run = dt.train(Plain, max_ep=1.5, model_dir="run")
    assert (run.state, run.reason, run.step, len(run.history)) == ("finished", "max_ep", 9, 2)
    assert_same(dt.train(Plain, max_ep=3, model_dir="run"), dt.train(Plain))
