"""Steering from the page in headless Chromium."""

import shutil
import socket
from contextlib import closing

import pytest
from support.relay import Relay
from support.scripted_run import ScriptedRun
from support.waiting import wait_for

from dtrain.link.address import Link


@pytest.mark.main_flow
def test_each_control_sends_its_command_and_shows_the_answer(run, url, tab):
    run.train([1.0] * 30)
    run.write("plan", steps=[30, 1000], lr=[0.1, 0.001])
    run.write("save", checkpoints=[10, 20], pinned=10)
    tab.open(url)
    hints = {"-1": "of 0 or more, not -1", "nan": "not nan", "fast": "not 'fast'", "0,01": "a point, as in 0.01"}
    for typed, hint in hints.items():
        tab.rate.fill(typed)
        tab.rate.press("Enter")
        tab.sees(hint)
    tab.rate.fill("3e-3")
    tab.button("Stop").click()  # leaving the box sends nothing, and neither does a question that is closed
    tab.button("Cancel").click()
    tab.button("Stop").click()
    tab.page.keyboard.press("Escape")
    tab.loses("Stop toy?")

    clicks = {"Set": "lr 0.003", "Halve": "scale 0.5", "Double": "scale 2", "Reset": "reset", "Save": "save"}
    for label, command in clicks.items():
        tab.button(label).click()
        tab.page.get_by_role("status").filter(has_text=f"{command}: ").filter(has_text="step 30").wait_for()
    assert tab.rate.input_value() == "" and not tab.page.locator(".tile", has_text="Best").count()
    assert [plan["values"] for plan in tab.rows("plans", "learning rate")] == [[0.1, 0.001]]
    wait_for(lambda: sorted(mark["label"] for mark in tab.rows("marks", "loss")) == sorted(clicks.values()))

    run.refusal = "not today"
    tab.button("Roll back").click()
    tab.button("Yes, roll back").click()
    tab.sees("rollback 10: refused: not today")
    tab.button("Stop").click()
    tab.button("Yes, stop").click()
    tab.sees("stop: refused")
    assert run.commands == [*clicks.values(), "rollback 10", "stop"]


def test_pause_keeps_the_keyboards_focus(run, url, tab):
    tab.open(url)
    tab.button("Pause").press("Enter")
    wait_for(lambda: run.commands)
    run.set_status("paused")
    tab.button("Resume").wait_for()
    tab.page.keyboard.press("Enter")
    wait_for(lambda: run.commands == ["pause", "resume"])


def test_the_controls_never_move_to_another_run_by_themselves(root, url, tab):
    tab.open(url)
    tab.sees(f"No run in {root}")
    with ScriptedRun(root / "b") as b:
        tab.button("Stop").click()
        with ScriptedRun(root / "a") as a:
            wait_for(lambda: len(tab.listed()) == 2)
            tab.button("Yes, stop").click()
            wait_for(lambda: b.commands)
            tab.page.reload()
            tab.button("Save").click()
            wait_for(lambda: len(b.commands) == 2)

            tab.rate.fill("0.5")
            b.folder.rename(root / "c")
            tab.sees("b is gone")
            tab.page.keyboard.press("Enter")
            tab.page.reload()
            tab.sees("b is gone")
            assert tab.rate.count() == 0

            tab.focus_menu.select_option("a")
            tab.button("Halve").click()
            wait_for(lambda: a.commands)
            assert (a.commands, b.commands) == (["scale 0.5"], ["stop", "save"])


def test_a_command_on_its_way_does_not_reach_a_new_run_in_the_same_folder(run, url, tab):
    with closing(Relay(url)) as link:
        tab.open(link.url)
        tab.rate.fill("0.5")
        link.flowing.clear()
        tab.rate.press("Enter")
        run.end()
        shutil.rmtree(run.folder)
        with ScriptedRun(run.folder) as new:
            link.flowing.set()
            tab.sees("the run that it was meant for is gone")
            assert new.commands == [] and tab.rate.input_value() == ""


def test_the_checkpoint_in_an_open_question_holds_or_is_cleared_with_a_message(run, url, tab):
    run.write("save", checkpoints=[10, 20, 30], pinned=10)
    tab.open(url)
    tab.button("Roll back").click()
    tab.page.get_by_role("radio", name="step 20").check()
    run.write("save", checkpoints=[10, 20, 40], pinned=10)
    tab.sees("step 40")
    assert tab.page.get_by_role("radio", name="step 20").is_checked()

    run.write("save", checkpoints=[10, 40, 50], pinned=10)
    tab.sees("The checkpoint that you chose has been deleted")
    tab.button("Yes, roll back").click()
    tab.page.get_by_role("radio", name="step 40").check()
    tab.button("Yes, roll back").click()
    wait_for(lambda: run.commands == ["rollback 40"])


def test_updates_leave_scrolling_typing_and_open_reports_alone(root, url, tab):
    def settings(value):
        return {f"a_setting_with_a_long_name_{index}": value for index in range(12)}

    with ScriptedRun(root / "a", settings=settings(1)) as a, ScriptedRun(root / "b", settings=settings(2)):
        a.write("ack", a="profile", ok=True, s=0, report="forward 12 ms")
        tab.open(url)
        tab.page.get_by_text("report", exact=True).click()
        table = tab.page.locator(".runs .scroll")
        table.evaluate("(element) => element.scrollLeft = 300")
        tab.rate.press_sequentially("0.0")
        a.train([1.0] * 7)
        a.set_status("running")
        a.write("ack", a="scale", val=0.25, ok=True, s=7)
        wait_for(lambda: tab.table()[0].get("steered") == "scale 0.25" and tab.table()[0]["step"] == "7")
        tab.page.keyboard.type("5")
        assert tab.rate.input_value() == "0.05" and table.evaluate("(element) => element.scrollLeft") == 300
        assert tab.page.get_by_text("forward 12 ms").is_visible()


def test_the_figures_after_a_rollback_are_those_of_the_step_that_it_went_to(run, url, tab):
    run.write("state", state="running", ts=0)
    for step, loss, eta in ((10, 0.25, 99), (20, 777, 5)):
        run.write("tb", s=step, loss=loss, lr=loss, ts=step)
        run.write("sys", s=step, eta=eta, speed=loss)
    run.set_status("paused")
    tab.open(url)
    tab.button("Save").click()
    tab.sees("save: accepted")
    labels = ("Training loss", "Learning rate", "Samples/s", "Time left")
    assert [tab.tile(label) for label in labels] == ["777", "777", "777", "5s"]
    run.write("ack", a="rollback", ok=True, s=10, left=20)
    wait_for(lambda: [tab.tile(label) for label in labels] == ["0.25", "0.25", "0.25", "1m 39s"])
    assert tab.page.get_by_role("status").inner_text() == ""


def test_results_appear_beside_the_buttons_and_go_with_their_run(run, url, tab):
    run.train([1.0] * 5)
    run.write("tm", s=5, top1=0.625, by_hand=True)
    tab.open(url)
    controls = tab.page.locator(".controls")
    tab.button("Validate").click()
    controls.get_by_text("top1 0.625").wait_for()
    run.ack_fields = {"report": "forward 12 ms"}
    tab.button("Profile").click()
    controls.get_by_text("forward 12 ms").wait_for()
    tab.button("Halve").click()
    tab.sees("scale 0.5: holds")
    assert controls.get_by_text("forward 12 ms").is_visible()

    run.end()
    shutil.rmtree(run.folder)
    with ScriptedRun(run.folder, name="successor"):
        tab.sees("successor")
        assert controls.locator(".result").count() == 0 and tab.page.get_by_role("status").inner_text() == ""


def test_a_dead_run_says_how_to_resume_and_is_followed_to_its_new_port(root, url, tab):
    with ScriptedRun(root / "toy", command=["my app.py", "--max_ep", "3"]) as run:
        run.train([3, 2, 1])
        tab.open(url)
    tab.sees("it was killed, or its machine went down")
    tab.sees(f" 'my app.py' --model_dir {run.folder}")
    with socket.create_server(Link.load(run.folder)[:2]), ScriptedRun(run.folder, step=3) as restarted:
        restarted.train([0.5])
        wait_for(lambda: tab.line("loss") == {1: 3, 2: 2, 3: 1, 4: 0.5})
        tab.button("Save").click()
        wait_for(lambda: restarted.commands == ["save"])


def test_a_remote_run_can_be_watched_and_steered(run, viz, tab):
    run.train([3, 2, 1])
    tab.open(viz("--connect", run.server.address, DTRAIN_TOKEN=run.server.token).url)
    wait_for(lambda: tab.line("loss") == {1: 3, 2: 2, 3: 1})
    tab.button("Halve").click()
    tab.sees("scale 0.5: holds from step 3")
    run.end("failed", reason="out of memory")
    tab.sees("out of memory")
