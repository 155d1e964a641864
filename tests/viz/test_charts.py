"""The charts in headless Chromium, on runs whose messages the tests write."""

import math
from contextlib import closing
from itertools import pairwise

import numpy as np
import psutil
import pytest
from support.relay import Relay
from support.scripted_run import ScriptedRun
from support.waiting import wait_for

from dtrain.viz.parts.charts import GREY


@pytest.mark.main_flow
def test_a_finished_run_shows_its_whole_history_and_no_live_controls(run, url, tab):
    for step in range(10):
        run.train([step + 0.25] * 10, top1=0.5)
    run.write("tm", s=100, loss=0.125, top1=0.875, best=True)
    run.write("sys", s=100, speed=4321, compute=0.01, data=0.002, sync=0, cpu=50, memory=2e9, gpu=90)
    run.end("finished")
    tab.open(url.replace("127.0.0.1", "localhost"))

    assert wait_for(lambda: tab.line("loss")) == {step + 1: step // 10 + 0.25 for step in range(100)}
    assert tab.line("top1", "valid") == {100: 0.875}
    assert (tab.line("step, ms", "compute"), tab.line("GPU, %", "gpu")) == ({100: 10}, {100: 90})
    for text in ("finished", "0.875", "4,321"):
        tab.sees(text)
    wait_for(lambda: "4.25" in tab.tooltip("loss", 45))
    assert all(tab.button(label).is_disabled() for label in ("Set", "Halve", "Pause", "Stop"))
    assert tab.hosts - {None} == {"localhost"}
    assert len({tile.bounding_box()["y"] for tile in tab.page.locator(".tile").all()}) == 1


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

    tab.page.mouse.dblclick(*tab.place("loss", 500_000))
    wait_for(lambda: max(tab.line("loss")) == 1_000_000)


def test_values_with_no_place_on_the_axis_are_gaps_with_a_cross(run, url, tab):
    run.train([1, math.nan, 1, math.inf, 1e308, -1e308], lr=0.0)
    run.train([1], lr=0.1)
    run.write("tm", s=7, loss=math.nan)
    tab.open(url)

    def crosses(chart):
        return {point["x"]: str(point["value"]) for point in tab.points(chart, "x")}

    assert wait_for(lambda: crosses("loss")) == {2: "nan", 4: "inf", 7: "nan"}
    raw = tab.rows("lines", "loss")[0]
    assert [x for x, y in zip(raw["xs"], raw["ys"], strict=True) if math.isnan(y)] == [2, 4]
    assert crosses("learning rate") == {6: "0"}
    tab.button("Log loss").click()
    wait_for(lambda: 6 in crosses("loss"))


@pytest.mark.parametrize(("kind", "fields"), [("start", {}), ("ack", {"a": "rollback", "ok": True, "left": 6})])
def test_going_back_sets_the_abandoned_part_apart(run, url, tab, kind, fields):
    run.train([6, 5, 4, 7, 8, 9e9])
    tab.open(url)
    wait_for(lambda: tab.line("loss"))
    run.write(kind, s=3, **fields)
    run.step = 3
    run.train([3, 2])
    wait_for(lambda: tab.line("loss") == {1: 6, 2: 5, 3: 4, 4: 3, 5: 2})
    lines = tab.rows("lines", "loss")
    assert [line["values"] for line in lines if line["color"] == GREY] == [[4, 7, 8, 9e9]]
    assert all(line["xs"] == sorted(set(line["xs"])) for line in lines)
    tab.sees("abandoned")
    assert tab.range("loss", "y")[1] < 10


def test_a_diverged_run_is_marked_at_the_edge_and_has_no_plan(root, url, tab):
    for name, losses in {"sound": np.linspace(2, 0.5, 100), "diverged": np.geomspace(2, 8e30, 100)}.items():
        with ScriptedRun(root / name) as run:
            run.write("plan", steps=[0, 1000], lr=[0.1, 0.001])
            run.train(losses.tolist())
            run.end("failed" if name == "diverged" else "finished")
    tab.open(url)
    wait_for(lambda: tab.drawn() == {"sound", "diverged"})
    low, high = tab.range("train loss", "y")
    assert low < 0.5 and 2 < high < 4
    arrows = tab.points("train loss", "triangle")
    assert arrows and all(low < arrow["y"] < high < arrow["value"] for arrow in arrows)
    assert tab.rows("plans", "learning rate") == [] and tab.range("learning rate")[1] < 110

    tab.button("Outliers").click()
    wait_for(lambda: tab.range("train loss", "y")[1] > 8e30)


@pytest.mark.main_flow
def test_switching_to_time_keeps_the_zoom(run, url, tab):
    run.write("state", state="running", ts=0)
    for step in range(1, 101):
        run.write("tb", s=step, loss=123_456_789 + step, ts=3 * step)  # with labels that widen the axis
    tab.open(url)
    tab.zoom("loss", 20, 60)
    steps = tab.range("loss")
    assert steps == pytest.approx([20, 60], abs=0.5)
    tab.button("Time").click()
    wait_for(lambda: tab.range("loss") == pytest.approx([3 * step for step in steps]))
    assert min(tab.line("loss")) > 50
    tab.button("Step").click()
    wait_for(lambda: tab.range("loss") == pytest.approx(steps))


@pytest.mark.slow
def test_no_drag_on_a_live_run_is_lost_over_a_slow_link(run, url, tab):
    run.train([1.0] * 5000)
    mouse = tab.page.mouse
    with closing(Relay(url, delay=0.2)) as link, run.training():
        tab.open(link.url)
        wait_for(lambda: tab.line("loss"))
        for _ in range(5):
            tab.zoom("loss", 500, 4500)
            zoom = tab.range("loss")
            (left, y), (right, _) = (tab.place("loss", x) for x in zoom)
            for _ in range(19):
                mouse.move(left + 0.05 * (right - left), y)
                mouse.down()
                assert tab.range("loss") == zoom
                mouse.move(right - 0.05 * (right - left), y)
                mouse.up()
                margin = 0.05 * (zoom[1] - zoom[0])
                expected, zoom = [zoom[0] + margin, zoom[1] - margin], tab.range("loss")
                assert zoom == pytest.approx(expected, abs=margin / 10)
            wait_for(lambda: (line := tab.line("loss")) and zoom[0] - 2 < min(line) <= zoom[0])  # noqa: B023
            assert tab.range("loss") == zoom and max(tab.line("loss")) >= zoom[1]
            mouse.dblclick(left + 100, y)
            wait_for(lambda: tab.range("loss")[0] < 0)
            assert min(tab.line("loss")) == 1  # the whole curve comes with the whole axis


def test_nine_monitored_series_have_a_legend_and_a_colour_each(run, url, tab):
    run.train([1])
    run.write("mon", s=1, values={f"grad/layer{index}": index + 1 for index in range(9)})
    tab.open(url)
    assert wait_for(lambda: tab.line("grad", "layer8")) == {1: 9}
    assert len({line["color"] for line in tab.rows("lines", "grad")}) == 9
    for index in range(9):
        tab.sees(f"layer{index}")


def test_captions_never_overprint(run, url, tab):
    run.train([1.0] * 1000)
    for step in (100, 500, 500, 502, 510, 520, 530, 540, 900):
        run.write("ack", a="scale", val=0.5, ok=True, s=step)
    tab.open(url)
    captions = wait_for(lambda: tab.rows("captions", "learning rate"))
    pixels = sorted(tab.place("learning rate", caption["x"])[0] for caption in captions)
    assert len(pixels) >= 3 and all(right - left > 11 for left, right in pairwise(pixels))
    assert len(tab.rows("marks", "learning rate")) == 9


def test_a_log_axis_has_a_few_ticks_and_no_long_gap(url, tab):
    tab.open(url)
    spans = np.random.default_rng(0).uniform([-200, 0.7], [200, 40], (500, 2)).cumsum(axis=1).tolist()
    for (low, high), ticks in zip(
        spans, tab.page.evaluate("(all) => all.map((s) => logTicks(...s))", spans), strict=True
    ):
        assert 2 <= len(ticks) <= 7 and np.diff([low, *ticks, high]).max() <= (high - low) / 2


@pytest.mark.main_flow
def test_a_chart_takes_the_focus_once_and_its_keys_read_values_and_zoom(run, url, tab):
    run.train([float(step) for step in range(1, 41)])
    tab.open(url)
    tab.place("loss", 1)
    tab.page.locator('.chart[data-key="loss"] .surface').focus()
    keys, tip = tab.page.keyboard, tab.page.locator("#tip")
    for key, step in (("End", 40), ("ArrowLeft", 39), ("Home", 1), ("ArrowRight", 2)):
        keys.press(key)
        assert f"unsmoothed {step} step {step}" in " ".join(tip.inner_text().split())
    whole = tab.range("loss")
    keys.press("+")
    start, end = tab.range("loss")
    assert start <= 2 and end - start == pytest.approx((whole[1] - whole[0]) / 2)
    keys.press("Shift+ArrowRight")
    wait_for(lambda: tab.range("loss")[0] > start + 4)
    keys.press("Escape")
    wait_for(lambda: tab.range("loss") == whole)
    keys.press("Tab")
    assert tab.page.evaluate("document.activeElement.ariaLabel").startswith("Chart of learning rate.")
