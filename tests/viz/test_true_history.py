"""What the page says of real runs that were rolled back, undone, forked or ruined, in headless Chromium."""

import math
import time
from types import SimpleNamespace

import pytest
from support.estimators import Plain
from support.hooks import At, by_hand, hooked, stop_at
from support.run_folders import checkpoints, events, status
from support.waiting import wait_for

import dtrain as dt
from dtrain.link.messages import Command
from dtrain.storage import offline


def tree_rows(tab):
    return [
        [cell.strip() for cell in row.locator("td").all_inner_texts()]
        for row in tab.page.locator(".tree tbody tr").all()
    ]


def setting(tab, name):
    """Its value and its origin."""
    cell = tab.page.get_by_role("cell", name=name, exact=True)
    return tab.page.locator("[data-part=settings] tr", has=cell).locator("td").all_inner_texts()[1:]


def roll_back_in_the_tree(tab, step):
    row = tab.page.locator(".tree tr.line", has=tab.page.locator(".node").get_by_text(str(step), exact=True))
    row.get_by_role("button", name="Roll back here").click()
    tab.button("Yes, roll back").click()
    wait_for(lambda: tab.tile("Step") == str(step))


def test_a_finished_run_keeps_its_scores_when_rolled_back_and_is_finished_again_when_that_is_undone(root, url, tab):
    run = dt.train(Plain, model_dir=root / "a")
    scores = {str(row["step"]): pytest.approx(row["valid"]["top1"], abs=1e-3) for row in run.history}
    tab.open(url)
    tab.sees("on reaching max_ep")
    roll_back_in_the_tree(tab, 6)
    tab.sees("branch left at 18")
    assert tab.page.locator(".name .state").inner_text() == "stopped"
    assert tab.page.locator(".tree th").all_inner_texts()[1] == "top1"
    assert [float(row[1]) for row in tree_rows(tab)] == [scores["6"], scores["18"]]

    tab.button("Undo").click()
    wait_for(lambda: tab.page.locator(".name .state").inner_text() == "finished")
    assert tab.tile("Step") == "18"


def test_the_settings_follow_a_rollback_to_before_a_restart_and_its_undoing(root, url, tab):
    dt.train(hooked(Plain, stop_at(8)), model_dir=root / "a")
    dt.train(hooked(Plain, stop_at(14)), model_dir=root / "a", lr_initial=0.5, label_smoothing=0.25)
    tab.open(url)
    assert setting(tab, "lr_initial") == ["0.5", "restart at step 8"]
    roll_back_in_the_tree(tab, 8)
    wait_for(lambda: setting(tab, "lr_initial") == ["0.05", "rollback to step 8"])
    assert setting(tab, "label_smoothing")[0] == "0.0"
    tab.button("Undo").click()
    wait_for(lambda: [setting(tab, name)[0] for name in ("lr_initial", "label_smoothing")] == ["0.5", "0.25"])


class Ruined(Plain):
    """Its loss spikes at step 11, in the first epoch, and it learns nothing."""

    class Settings(Plain.Settings):
        samples: int = 400
        lr_initial: float = 0

    def step(self, batch):
        return super().step(batch).loss * (10_000 if self.progress.step == 10 else 1)


def test_a_run_that_is_ruined_before_its_first_validation_keeps_its_alert_and_a_way_back(root, url, tab):
    run = dt.train(Ruined, model_dir=root / "a")
    assert events(run, "tm")[0]["best"]
    tab.open(url)
    tab.page.locator(".alert", has_text="The loss spiked").get_by_role("button", name="Roll back to step 0").click()
    wait_for(lambda: tab.tile("Step") == "0")
    tab.loses("The loss spiked")


def test_the_alert_of_on_spike_says_which_batch_is_skipped(root, url, tab):
    dt.train(hooked(Ruined, stop_at(20)), model_dir=root / "a", on_spike="rollback")
    tab.open(url)
    tab.sees("The loss spiked at step 11. The run went back to step 0, to skip that batch.")


def test_the_planned_rate_decays_after_a_ruinous_one_in_the_warm_up_is_set_right(root, url, tab):
    curve = [["warmup", "6 steps"], ["cos", "0.01x", "rest"]]
    dt.train(hooked(Plain, by_hand(2, "lr 5"), by_hand(7, "lr 0.01")), model_dir=root / "a", lr_curve=curve, max_ep=6)
    tab.open(url)
    rates = [rate for step, rate in wait_for(lambda: tab.line("learning rate", "lr")).items() if step > 7]
    assert rates == sorted(rates, reverse=True) and rates[-1] < 0.001


def test_after_an_undo_and_in_a_fork_the_time_the_commands_and_the_line_are_the_runs_own(root, url, tab, monkeypatch):
    folder = root / "a"
    dt.train(hooked(Plain, by_hand(7, "scale 0.5"), stop_at(9)), model_dir=folder, max_ep=4)
    with monkeypatch.context() as patch:
        patch.setattr("dtrain.link.messages.time", SimpleNamespace(time=lambda: time.time() + 3600))  # a long break
        dt.train(hooked(Plain, by_hand(14, "save"), stop_at(20)), model_dir=folder)
        dt.train(Plain, model_dir=root / "fork", fork_from=folder, fork_at="20 steps")
        for step in (6, 20):
            offline.rollback(folder, Command(a="rollback", val=step))

    def commands():
        rows = tab.page.locator("[data-part=commands] tbody tr").all()
        return [row.locator("td").all_inner_texts()[:2] for row in rows]

    tab.open(url + "#focus=a&run=a")
    wait_for(lambda: max(tab.line("loss"), default=0) == 20)
    assert "h" not in tab.tile("Trained for")
    assert [command for command, _ in commands()] == ["rollback 20", "rollback 6", "stop", "save", "stop", "scale 0.5"]
    assert tab.page.locator(".key.abandoned").filter(visible=True).count() == 0

    tab.open(url + "#focus=fork&run=fork")
    wait_for(lambda: max(tab.line("loss"), default=0) == 24)
    assert "h" not in tab.tile("Trained for")
    assert commands() == [["scale 0.5", "user, in the parent"]]
    assert tab.page.locator(".key.abandoned").filter(visible=True).count() == 0

    tab.sees("forked from a at step 20")
    assert min(checkpoints(root / "fork")) < 20, "its best, from before it began"
    offered = [int(row[0]) for row in tree_rows(tab) if "Roll back" in row[-1]]
    tab.button("Roll back").click()
    assert min(offered) == 20 and tab.page.get_by_role("radio").count() == len(offered)


def test_every_branch_begins_on_the_lane_that_it_left(root, url, tab):
    def go_on(last_step):
        dt.train(hooked(Plain, stop_at(last_step)), model_dir=root / "a", max_ep=9, keep=9)

    for left_at, back_to in ((30, 18), (30, 24), (27, 6)):
        go_on(left_at)
        offline.rollback(root / "a", Command(a="rollback", val=back_to))
    tab.open(url)
    lanes = tab.page.locator(".lanes g").evaluate_all(
        """(all) => all.map((lane) => {
            const [join, line] = lane.querySelectorAll("line")
            const step = (name) => Math.round(parseFloat(line.getAttribute(name)) * 0.3)
            return [(join.getAttribute("y1") - 20) / 30, step("x1"), step("x2")]
        })"""
    )
    assert lanes == [[0, 0, 6], [0, 6, 30], [1, 18, 30], [2, 24, 27]]


class Overflowing(Plain):
    def step(self, batch):
        loss = super().step(batch).loss
        return loss * math.nan if self.optimizer.param_groups[0]["lr"] > 1 else loss


@pytest.mark.parametrize(
    ("steer", "settings", "sequel"),
    [
        (by_hand(2, "lr 7"), {}, "The run went back to step 2 and on from there, without lr 7."),
        (dt.Hook(), {"lr_initial": 1.5, "on_nan": "rollback"}, "The run went back to step 0, at 0.5 times the rate."),
    ],
    ids=["a change is dropped", "the rate is halved"],
)
def test_the_alert_of_on_nan_names_the_nan_and_what_was_done(root, url, tab, steer, settings, sequel):
    class Stopper(dt.Hook):
        def post_step(self, trainer):
            if trainer.step == 5 and trainer.optimizer.param_groups[0]["lr"] < 1:
                trainer.command("stop")

    dt.train(hooked(Overflowing, steer, Stopper()), model_dir=root / "a", **settings)
    tab.open(url)
    tab.page.locator(".alert", has_text="The loss became nan").filter(has_text=sequel).wait_for()


def test_a_folder_that_is_renamed_under_its_trainer_says_so(root, url, tab):
    with pytest.raises(dt.Error, match="deleted or moved"):
        dt.train(hooked(Plain, At(3, lambda _: (root / "a").rename(root / "b"))), model_dir=root / "a")
    assert status(root / "b")["state"] == "failed"
    tab.open(url)
    tab.sees("The run's folder was moved or renamed while it trained.")


def test_the_progress_follows_a_new_length(root, url, tab):
    dt.train(hooked(Plain, by_hand(3, "set max_ep 5")), model_dir=root / "a")
    tab.open(url)
    assert tab.page.locator(".tile", has_text="Step").inner_text().split() == ["Step", "30", "of", "30"]


def test_a_fork_with_another_batch_size_counts_its_parents_epochs_as_they_were(root, url, tab):
    dt.train(Plain, model_dir="parent", max_ep=2)
    dt.train(Plain, fork_from="parent", model_dir=root / "fork", batch_size=30, max_ep=3)
    tab.open(url)
    tab.sees("on reaching max_ep")
    assert tab.page.locator(".tile", has_text="Epoch").inner_text().split() == ["Epoch", "3", "of", "3"]
