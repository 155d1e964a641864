"""The page in headless Chromium, on runs whose messages the tests write."""

import base64
import math
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from link.scripted import ScriptedRun
from waiting import wait_for

from dtrain.link.address import Link
from dtrain.viz.chart import GREY


def test_a_finished_run_shows_its_whole_history_and_no_live_controls(run, viz, tab):
    for step in range(10):
        run.train([step + 0.25] * 10, top1=0.5)
    run.write("tm", s=100, loss=0.125, top1=0.875, best=True)
    run.write("sys", s=100, speed=4321, compute=0.01, data=0.002, sync=0, cpu=50, memory=2e9, gpu=90)
    run.end("finished")
    tab.open(viz(run.folder).url.replace("127.0.0.1", "localhost"))

    assert wait_for(lambda: tab.line("loss")) == {step + 1: step // 10 + 0.25 for step in range(100)}
    assert tab.line("top1", "valid") == {100: 0.875}
    assert (tab.line("step, ms", "compute"), tab.line("GPU, %", "gpu")) == ({100: 10}, {100: 90})
    for text in ("finished", "0.875", "4,321"):
        tab.sees(text)
    wait_for(lambda: "4.25" in tab.tooltip("loss", 45))
    assert all(tab.button(label).is_disabled() for label in ("Set", "Halve", "Pause", "Stop"))
    assert tab.hosts == {"localhost"}

    tab.button("Time").click()
    wait_for(lambda: (line := tab.line("loss")) and len(line) < 101 and max(line) != 100)


def test_a_million_points_keep_a_spike_and_zoom_to_single_steps(run, viz, tab):
    losses = np.random.default_rng(0).uniform(1, 2, 1_000_000).round(4)
    losses[500_000 - 1] = 50
    for part in np.split(losses, 1000):
        run.train(part.tolist())
    dashboard = viz(run.folder)
    tab.open(dashboard.url)

    line = wait_for(lambda: (line := tab.line("loss")) and max(line) == 1_000_000 and line)
    assert len(line) < 2000 and line[500_000] == 50
    for reach in (50_000, 3000, 200):
        tab.zoom("loss", 500_000 - reach, 500_000 + reach)
        line = wait_for(lambda: (line := tab.line("loss")) and max(line) < 500_000 + 2 * reach and line)  # noqa: B023
    assert list(line.values()) == losses[int(min(line)) - 1 : int(max(line))].tolist()
    assert tab.range("learning rate") == tab.range("loss")
    assert psutil.Process(dashboard.pid).memory_info().rss < 400e6

    tab.page.mouse.dblclick(*tab.point("loss", 500_000))
    wait_for(lambda: max(tab.line("loss")) == 1_000_000)


def test_values_with_no_place_on_the_axis_are_gaps_with_a_marker(run, viz, tab):
    run.train([1, math.nan, 1, math.inf, 1e308, -1e308], lr=0.0)
    run.train([1], lr=0.1)
    run.write("tm", s=7, loss=math.nan)
    tab.open(viz(run.folder).url)
    line = wait_for(lambda: tab.line("loss"))
    assert [step for step, loss in line.items() if math.isnan(loss)] == [2, 4]
    assert {gap["x"]: gap["label"] for gap in tab.rows("gaps", "loss")} == {2: "NaN", 4: "inf", 7: "NaN"}
    assert {gap["x"]: gap["label"] for gap in tab.rows("gaps", "learning rate")} == {6: "0"}
    tab.button("Log loss").click()
    wait_for(lambda: 6 in [gap["x"] for gap in tab.rows("gaps", "loss")])


@pytest.mark.parametrize(("kind", "fields"), [("start", {}), ("ack", {"a": "rollback", "ok": True, "left": 6})])
def test_going_back_sets_the_abandoned_part_apart(run, viz, tab, kind, fields):
    run.train([6, 5, 4, 7, 8, 9e9])
    tab.open(viz(run.folder).url)
    wait_for(lambda: tab.line("loss"))
    run.write(kind, s=3, **fields)
    run.step = 3
    run.train([3, 2])
    wait_for(lambda: tab.line("loss") == {1: 6, 2: 5, 3: 4, 4: 3, 5: 2})
    lines = tab.rows("lines", "loss")
    assert [line["ys"] for line in lines if line["color"] == GREY] == [[4, 7, 8, 9e9]]
    assert all(line["xs"] == sorted(set(line["xs"])) for line in lines)
    tab.sees("abandoned")
    wait_for(lambda: tab.range("loss", "y")[1] < 10)


def test_each_control_sends_its_command_and_shows_the_answer(run, viz, tab):
    run.train([1.0] * 30)
    run.write("plan", steps=[30, 1000], lr=[0.1, 0.001])
    run.write("save", checkpoints=[10, 20], pinned=10)
    tab.open(viz(run.folder).url)
    rate = tab.page.get_by_placeholder("Learning rate")
    for typed in ("-1", "nan", "fast"):
        rate.fill(typed)
        rate.press("Enter")
        tab.sees(f"lr needs a finite number of 0 or more, not {typed.replace('fast', repr('fast'))}")
    rate.fill("3e-3")
    tab.button("Stop").click()  # leaving the box sends nothing, and neither does a cancelled question
    tab.button("Cancel").click()

    expected = []
    clicks = {"Set": "lr 0.003", "Halve": "scale 0.5", "Double": "scale 2", "Reset": "reset", "Save": "save"}
    clicks |= {"Validate": "validate", "Pause": "pause", "Resume": "resume"}
    for label, command in clicks.items():
        run.set_status("paused" if label == "Resume" else "running")
        tab.button(label).click()
        expected.append(command)
        tab.page.get_by_role("status").filter(has_text=f"{command}: ").filter(has_text="step 30").wait_for()
    assert [plan["ys"] for plan in tab.rows("plans", "learning rate")] == [[0.1, 0.001]]
    wait_for(lambda: sorted(mark["label"] for mark in tab.rows("marks", "loss")) == sorted(expected))

    run.refusal = "not today"
    tab.button("Roll back").click()
    run.write("save", s=run.step, checkpoints=[10, 25], pinned=10)
    wait_for(lambda: tab.page.get_by_role("option").all_inner_texts() == ["step 25", "step 10, before the last change"])
    tab.button("Yes, roll back").click()
    tab.sees("rollback 10: refused: not today")
    tab.button("Stop").click()
    tab.button("Yes, stop").click()
    tab.sees("stop: refused")
    assert run.commands == [*expected, "rollback 10", "stop"]


def test_the_page_follows_a_trainer_that_restarts_on_another_port(run, viz, tab):
    run.train([3, 2, 1])
    tab.open(viz(run.folder).url)
    run.end()
    tab.sees("dead")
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


def test_new_runs_join_the_page_but_never_take_the_controls(viz, tab, tmp_path):
    tab.open(viz(tmp_path).url)
    tab.sees("No run to show")
    with ScriptedRun(tmp_path / "first", settings={"optim": "SGD", "max_ep": 3}) as first:
        first.train([3, 2, 1])
        tab.button("Stop").click()
        with ScriptedRun(tmp_path / "second", settings={"optim": "Adam", "max_ep": 3}) as second:
            second.train([6, 5, 4])
            wait_for(lambda: tab.line("train loss", "first") and tab.line("train loss", "second"))
            table = tab.page.get_by_role("table").first
            assert table.locator("th").all_inner_texts()[4:] == ["optim"] and "Adam" in table.inner_text()
            tab.button("Yes, stop").click()
            wait_for(lambda: first.commands)

            tab.button("Stop").click()
            tab.sees("Stop first?")
            tab.page.get_by_role("combobox").first.select_option("second")
            tab.button("Yes, stop").wait_for(state="hidden")
            tab.button("Save").click()
            wait_for(lambda: second.commands)
            assert (first.commands, second.commands) == (["stop"], ["save"])

            tab.page.get_by_role("checkbox", name="first").click()
            wait_for(lambda: tab.line("loss") == {1: 6, 2: 5, 3: 4})


def test_names_are_text_everywhere(viz, tab, tmp_path):
    name = "<b>x</b>$$y$$</script>"
    for folder in ("<u>a", "<u>b"):
        with ScriptedRun(tmp_path / folder, name=name, best_metric=name, settings={name: folder}) as run:
            run.train([1, 2, 3], **{name: 1})
            run.write("ack", a="set", key=name, val=name, ok=True, s=2, by=name)
            run.write("ack", a="save", ok=False, why=name)
            run.write("image", s=3, name=name, png="")
    subprocess.run([sys.executable, "-m", "dtrain", "viz", tmp_path, "--html", tmp_path / "page.html"], check=True)
    for url in (viz(tmp_path).url, (tmp_path / "page.html").as_uri()):
        tab.open(url)
        for text in (f"train {name}", f"Best {name}", f"refused: {name}", "<u>a"):
            tab.sees(text)
        wait_for(lambda: f"set {name} {name}" in (tip := tab.tooltip("train loss", 2)) and "<u>a" in tip)
        assert tab.page.locator("u").count() == 0 and "x" not in tab.page.locator("b").all_inner_texts()


def test_images_and_monitors_are_shown(run, viz, tab):
    png = base64.b64encode(tab.page.screenshot(clip={"x": 0, "y": 0, "width": 3, "height": 2})).decode()
    run.train([1])
    run.write("image", s=1, name="samples", png=png)
    run.write("image", s=1, name="broken", png="not base64")
    run.write("mon", s=1, values={"grad/conv": 0.5, "grad/head": 2})
    tab.open(viz(run.folder).url)
    assert wait_for(lambda: tab.line("grad", "head")) == {1: 2}
    assert tab.page.locator("img").evaluate("(image) => [image.alt, image.naturalWidth]") == ["samples", 3]


def test_an_html_file_needs_no_server_and_still_zooms(run, tab, tmp_path):
    run.train([float(step) for step in range(100)])
    subprocess.run([sys.executable, "-m", "dtrain", "viz", run.folder, "--html", tmp_path / "page.html"], check=True)
    tab.open((tmp_path / "page.html").as_uri())
    assert len(tab.line("loss")) == 100 and tab.hosts == {None}
    assert tab.button("Stop").count() == 0
    whole = tab.range("loss")
    tab.zoom("loss", 20, 60)
    wait_for(lambda: tab.range("learning rate") == pytest.approx([20, 60], abs=1))
    tab.button("Reset zoom").click()
    wait_for(lambda: tab.range("loss") == whole)
