"""Where the page answers a click, and what it says of a trainer that cannot answer, in headless Chromium."""

import signal
import subprocess
import sys

import pytest
from support.repository import ROOT
from support.scripted_run import ScriptedRun
from support.waiting import wait_for

from dtrain.link.address import Link
from dtrain.link.status import read_status


def kept(label, line=0, branch=None):
    return {"label": label, "step": int(label.rstrip("ab")), "line": line, "branch": branch, "why": ["recent"]}


@pytest.mark.main_flow
def test_a_click_in_the_tree_is_answered_in_the_tree_and_in_view(run, url, tab):
    run.train([1.0] * 100, **{f"metric {number}": 1 for number in range(9)})
    run.write("save", checkpoints=[], kept=[kept(str(step)) for step in range(10, 100, 5)])
    tab.open(url)
    run.ack_fields = {"s": 95, "left": 100, "undo": "100"}
    button = tab.button("Roll back here").first
    button.evaluate("(button) => button.scrollIntoView({block: 'center'})")
    button.click()
    tab.button("Yes, roll back").click()
    answer = tab.page.locator(".tree").get_by_role("status").filter(has_text="went back from step 100 to 95")
    answer.wait_for()
    assert answer.evaluate(
        "(e) => { const box = e.getBoundingClientRect(); return box.top > 0 && box.bottom < innerHeight }"
    )
    assert tab.page.locator(".controls").get_by_role("status").inner_text() == ""

    run.ack_fields = {"s": 100, "left": 95}
    tab.button("Undo").click()
    tab.page.locator(".tree").get_by_text("went on from step 95 to 100").wait_for()


def test_a_double_click_rolls_back_once_and_halves_twice(run, url, tab):
    run.train([1.0] * 50)
    run.write("save", checkpoints=[20], kept=[kept("20")])
    run.write("alert", s=20, kind="spike", text="The loss spiked.", back="20")
    tab.open(url)
    run.ack_fields = {"s": 20, "left": 50, "undo": "50"}
    tab.button("Roll back to step 20").dblclick()
    tab.button("Undo").wait_for()
    run.ack_fields = {"s": 50, "left": 20, "undo": "20"}
    tab.button("Undo").evaluate("(button) => { button.click(); button.click() }")  # as two presses of Enter
    tab.sees("went on from step 20 to 50")
    run.ack_fields = {}
    tab.button("Halve").dblclick()
    wait_for(lambda: run.commands.count("scale 0.5") == 2)
    assert run.commands == ["rollback 20", "rollback 50", "scale 0.5", "scale 0.5"]


def test_the_chosen_checkpoint_holds_when_another_gets_its_step(run, url, tab):
    run.write("save", checkpoints=[10, 20], kept=[kept("10"), kept("20")])
    tab.open(url)
    tab.button("Roll back").click()
    tab.page.get_by_role("radio", name="step 20").check()
    run.write("save", checkpoints=[10, 20], kept=[kept("10"), kept("20b", line=1), kept("20a", branch=20)])
    assert tab.page.get_by_role("radio", name="step 20 of a branch").is_checked()
    assert not tab.page.get_by_text("has been deleted").is_visible()
    tab.button("Yes, roll back").click()
    wait_for(lambda: run.commands == ["rollback 20a"])


def test_an_alert_outlasts_a_new_best_and_goes_when_the_run_has_recovered(run, url, tab):
    run.train([1.0] * 50)
    run.write("alert", s=30, kind="worse", text="The run is clearly worse.", back="20")
    run.write("save", s=30, checkpoints=[20], kept=[kept("20")], unrecovered=[20])
    run.write("tm", s=40, top1=0.1, best=True)
    run.write("alert", s=45, kind="worse", text="Again.", back="42")
    tab.open(url)
    tab.sees("The run is clearly worse.")
    run.write("save", s=50, checkpoints=[20], kept=[kept("20")], unrecovered=[])
    wait_for(lambda: tab.page.locator(".alert").count() == 0)


HOLDER = """
import sys
from pathlib import Path
from support.scripted_run import ScriptedRun
from dtrain.storage.lock import Lock

run = ScriptedRun(Path(sys.argv[1]))
run._lock.close()
lock = Lock(run.folder)
print(flush=True)
sys.stdin.read()
"""


def test_a_suspended_trainer_is_called_so_and_is_offered_no_commands(root, url, tab, viz):
    command = [sys.executable, "-c", HOLDER, root / "a"]
    with subprocess.Popen(command, cwd=ROOT / "tests", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        try:
            trainer.stdout.readline()
            link = Link.load(root / "a")
            from_afar = viz("--connect", link.address, DTRAIN_TOKEN=link.token).url
            tab.open(url)
            trainer.send_signal(signal.SIGSTOP)
            tab.sees("Its process is stopped")
            assert tab.page.locator(".name .state").inner_text() == "suspended"
            assert tab.button("Halve").is_disabled() and read_status(root / "a")["suspended"]
            tab.open(from_afar)
            tab.sees("The trainer does not answer")
            trainer.send_signal(signal.SIGCONT)
            for address in (from_afar, url):
                tab.open(address)
                wait_for(lambda: tab.page.locator(".name .state").inner_text() == "running")
        finally:
            trainer.kill()


def test_a_page_that_finds_another_run_at_its_address_says_that_the_token_does_not_fit(run, root, viz, tab):
    link = Link.load(run.folder)
    tab.open(viz("--connect", link.address, DTRAIN_TOKEN=link.token).url)
    run.end()
    tab.sees("The trainer does not answer")
    with ScriptedRun(root / "other", port=link.port):
        tab.sees("refused the connection: the token is wrong, or another run's")
        tab.loses("does not answer")


@pytest.mark.parametrize(
    ("state", "reason", "words"),
    [
        ("pruned", "in the worse half after 25% of its steps", "as it was in the worse half after 25% of its steps"),
        ("finished", "patience", "as its patience ran out"),
        ("stopped", "SIGTERM", "by SIGTERM"),
    ],
)
def test_the_reason_for_an_end_reads_on_from_the_state(run, url, tab, state, reason, words):
    run.end(state, reason=reason)
    tab.open(url)
    wait_for(lambda: f"{state} {words}" in " ".join(tab.page.locator(".name").inner_text().split()))
