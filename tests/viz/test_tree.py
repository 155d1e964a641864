"""A run's checkpoints, branches, forks and alerts in headless Chromium."""

import shlex
import sys

import pytest
from support.scripted_run import ScriptedRun
from support.waiting import wait_for


def kept(label, *why, branch=None, score=None):
    step = int(label.rstrip("abc"))
    return {"label": label, "step": step, "branch": branch, "score": score, "size": 2_000_000, "why": why}


@pytest.mark.main_flow
def test_an_alert_is_marked_and_one_click_goes_back_and_one_more_undoes_that(run, url, tab):
    run.train([1.0] * 40 + [900.0] * 60)
    run.write("save", checkpoints=[40], pinned=40, kept=[kept("40", "before lr 50")])
    tab.open(url)
    run.write("alert", s=60, kind="worse", text="`lr 50` made the run worse.", back="40")
    run.write("alert", s=70, kind="spike", text="The loss spiked.", back="40")
    wait_for(lambda: len(tab.rows("marks", "loss")) == 2)
    assert tab.page.locator(".alert span").all_inner_texts() == ["lr 50 made the run worse."]
    assert [mark["x"] for mark in tab.rows("marks", "loss")] == [60, 70]

    run.ack_fields = {"s": 40, "left": 100, "undo": "100", "line": 1, "parent": 0}
    tab.button("Roll back to step 40").click()
    tab.loses("lr 50 made the run worse.")
    assert tab.page.locator(".answer code").inner_text() == "rollback 100"
    run.ack_fields = {"s": 100, "left": 40, "line": 2, "parent": 0}
    tab.button("Undo").click()
    wait_for(lambda: run.commands == ["rollback 40", "rollback 100"])
    tab.sees("lr 50 made the run worse.")

    run.write("tm", s=100, top1=0.9, best=True)
    tab.loses("lr 50 made the run worse.")


@pytest.mark.main_flow
def test_the_tree_lists_checkpoints_branches_and_forks_and_acts_on_them(root, url, tab):
    command = ["app.py", "--model_dir", "old", "--max_ep=3", "--port", "7001"]
    with ScriptedRun(root / "a", command=command, cwd="/my project", settings={"optim": "SGD"}) as run:
        run.train([1.0] * 90)
        run.write("ack", a="rollback", ok=True, s=20, left=90, line=1, parent=0)
        run.step = 20
        run.train([1.0] * 30)
        line = [kept("20", "before lr 50", score=0.75), kept("50", "best", score=0.875)]
        branch = [kept("50a", branch=90), kept("90", "branch left at 90", branch=90, score=0.125)]
        run.write("save", checkpoints=[20, 50], pinned=20, kept=line + branch)
        parent = {"run": str(run.folder), "step": 20}
        ScriptedRun(root / "a-at-20", step=20, parent=parent, settings={"optim": "Adam", "port": 1}).end("finished")
        for name, line_of_parent in (("of-branch", 0), ("of-line", 1)):
            ScriptedRun(root / name, step=45, parent=parent | {"step": 45, "line": line_of_parent}).end("finished")
        tab.open(url + "#focus=a")

        rows = tab.page.locator(".tree tbody tr")
        assert [[cell.strip() for cell in row.locator("td").all_inner_texts()[:3]] for row in rows.all()] == [
            ["50", "0.875", "best"],
            ["20", "0.75", "before lr 50"],
            ["90", "0.125", "branch left at 90"],
            ["50", "-", ""],
            ["20", "-", "forked as a-at-20 finished optim Adam"],
            ["45", "-", "forked as of-branch finished"],
            ["45", "-", "forked as of-line finished"],
        ]
        starts = tab.page.locator(".lanes g line:first-child").evaluate_all(
            "(all) => all.map((l) => [l.getAttribute('x1'), l.getAttribute('y1')])"
        )
        assert starts == [["0.0%", "20"], ["22.2%", "20"], ["22.2%", "20"], ["50.0%", "50"], ["50.0%", "20"]]

        for index, new, at in ((1, "a-at-20-2", "20a"), (2, "a-at-90", "90a"), (3, "a-at-50", "50a")):
            rows.nth(index).get_by_role("button", name="Fork").click()
            assert shlex.split(tab.page.locator("dialog[open] code").inner_text()) == [
                "cd", "/my project", "&&", sys.executable, "app.py",
                "--model_dir", str(root / new), "--fork_from", str(run.folder), "--fork_at", at,
            ]  # fmt: skip
            tab.button("Close").click()

        rows.nth(2).get_by_role("button", name="Return here").click()
        tab.button("Yes, roll back").click()
        wait_for(lambda: run.commands == ["rollback 90"])
        rows.nth(4).get_by_role("button", name="a-at-20").click()
        tab.sees("forked from a at step 20")


def test_a_fork_command_outlasts_its_checkpoint_and_is_copied(run, url, tab):
    run.write("save", checkpoints=[10], kept=[kept("10", "latest")])
    tab.open(url)
    tab.button("Fork").click()
    run.write("save", checkpoints=[20], kept=[kept("20", "newer")])
    tab.sees("newer")
    tab.button("Copy").click()
    tab.button("Close").click()
    tab.rate.press("Control+V")
    assert tab.rate.input_value().endswith(f"fork_from='{run.folder}', fork_at='10a'")
