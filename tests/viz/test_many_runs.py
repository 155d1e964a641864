"""The table of runs, seeds and studies in headless Chromium."""

import pytest
from support.scripted_run import ScriptedRun
from support.waiting import wait_for


def write_run(folder, score, state="finished", commands=(), start=None, **settings):
    with ScriptedRun(folder, settings=settings, **start or {}) as run:
        run.train([score, score])
        for command in commands:
            run.write("ack", ok=True, s=1, **{"by": "user"} | command)
        run.write("tm", s=2, top1=score, loss=score, best=True)
        run.end(state)


@pytest.fixture
def fifteen(root):
    """The oldest is the best."""
    for index in range(15):
        write_run(root / f"trial{index}", (90 - index) / 100, lr_initial=2.0**-index, optim=["SGD", "Adam"][index % 2])


def test_every_run_is_listed_and_the_best_is_marked_and_drawn(fifteen, url, tab):
    tab.open(url)
    table = tab.table()
    assert [row["run"] for row in table] == [f"trial{index}" for index in range(15)]
    assert list(table[0]) == ["run", "state", "step", "top1", "lr_initial", "optim"]
    assert [row["top1"] for row in table[:2]] == ["0.9 best", "0.89"]
    assert wait_for(tab.drawn) == {"trial0", "trial11", "trial12", "trial13", "trial14"}

    tab.pick("All listed")
    wait_for(lambda: len(tab.drawn()) == 15)
    assert len({line["color"] for line in tab.rows("lines", "train loss")}) == 15
    tab.pick("trial9")
    wait_for(lambda: len(tab.drawn()) == 14)


@pytest.mark.main_flow
def test_the_table_sorts_and_filters(fifteen, url, tab):
    tab.open(url)
    tab.button("lr_initial").click()
    wait_for(lambda: tab.listed() == [f"trial{index}" for index in reversed(range(15))])
    tab.button("run").click()
    wait_for(lambda: tab.listed() == [f"trial{index}" for index in range(15)])
    tab.button("run").click()
    for terms, indices in {"adam top1>0.85": [3, 1], "optim != Adam lr_initial < 1e-3": [14, 12, 10], "(": []}.items():
        tab.page.get_by_label("Filter").fill(terms)
        wait_for(lambda: tab.listed() == [f"trial{index}" for index in indices])  # noqa: B023
    tab.sees("No run passes the filter")


@pytest.mark.main_flow
def test_the_address_holds_every_choice(fifteen, url, tab):
    tab.open(url)
    for _ in range(2):
        tab.pick("All listed")
    tab.sees("Pick runs in the table")
    for name in ("trial2", "trial4", "trial6"):
        tab.pick(name)
    tab.button("trial4").click()
    tab.button("lr_initial").click()
    tab.page.get_by_label("Filter").fill("sgd")
    wait_for(lambda: "filter=sgd" in tab.page.evaluate("location.hash"))

    tab.open(tab.page.evaluate("location.href"))
    assert wait_for(tab.drawn) == {"trial2", "trial4", "trial6"}
    assert tab.listed() == [f"trial{index}" for index in range(14, -1, -2)]
    assert tab.page.locator("h1").inner_text() == "trial4" and tab.page.get_by_label("Filter").input_value() == "sgd"

    tab.open(f"{url}#from=9&to=x&smoothing=7&sort=nothing&run=nobody&run=trial1&axis=space&at.a=b")
    assert wait_for(lambda: tab.line("loss", "train")) == {1: 0.89, 2: 0.89}


def test_steering_is_shown_beside_the_score(root, url, tab):
    write_run(root / "left", 0.5, lr_initial=0.1)
    write_run(root / "steered", 0.9, commands=[{"a": "set", "key": "lr", "val": 0.02}], lr_initial=5.0)
    write_run(root / "restarted", 0.1, commands=[{"a": "set", "key": "lr", "val": 1, "by": "restart"}], lr_initial=1)
    tab.open(url)
    assert [(row["run"], row["steered"]) for row in tab.table()] == [
        ("steered", "lr 0.02"), ("left", ""), ("restarted", "lr 1"),
    ]  # fmt: skip
    assert tab.page.locator(".runs s").all_inner_texts() == ["5.0"]


def test_the_lowest_loss_is_the_best(root, url, tab):
    for loss in (3, 1, 2):
        write_run(root / f"loss{loss}", loss, start={"best_metric": "loss", "best_mode": "min"})
    write_run(root / "other", 0.5)
    tab.open(url)
    assert {row["run"]: row["loss"] for row in tab.table()} == {
        "loss1": "1 best", "loss2": "2", "loss3": "3", "other": "0.5 top1",
    }  # fmt: skip


def test_seeds_are_drawn_as_a_mean_with_a_band(root, url, tab):
    for rate, scores in {0.01: (0.25, 0.5, 0.75), 0.1: (0.625, 0.625)}.items():
        for seed, score in enumerate(scores):
            write_run(root / f"lr{rate}" / f"seed{seed}", score, lr_initial=rate, random_seed=seed)
    tab.open(url)
    assert tab.listed()[:2] == ["lr0.01/seed2", "lr0.1/seed0"]
    tab.button("Mean of seeds").click()
    wait_for(lambda: [row["top1"] for row in tab.table()] == ["0.625 ± 0 best", "0.5 ± 0.25"])
    tab.sees("Runs 2 groups")
    assert tab.line("train loss", "lr0.01/seed0 +2") == {1: 0.5, 2: 0.5}
    assert [0.75, 0.75, 0.25, 0.25] in [band["ys"] for band in tab.rows("bands", "train loss")]


@pytest.mark.main_flow
def test_a_study_shows_score_by_setting_parallel_coordinates_and_states(fifteen, root, url, tab):
    write_run(root / "ruined", 0.1, state="pruned", lr_initial=1.5, optim="SGD")
    tab.open(url)
    assert tab.page.locator(".scatters h3").all_inner_texts() == ["top1 by lr_initial", "top1 by optim"]
    dots = tab.page.locator(".scatters figure").first.locator("circle")
    boxes = {dot.text_content().split(":")[0].strip(): dot.bounding_box() for dot in dots.all()}
    trials = [f"trial{index}" for index in range(15)]
    assert sorted(boxes, key=lambda name: boxes[name]["y"]) == [*trials, "ruined"]
    assert sorted(boxes, key=lambda name: -boxes[name]["x"]) == ["ruined", *trials]
    assert boxes["trial14"]["y"] - boxes["trial0"]["y"] > 100  # the ruined one does not flatten them
    assert tab.page.locator(".parallel polyline").count() == 16
    dots.filter(has_text="trial7:").click()
    wait_for(lambda: "trial7" in tab.drawn())

    tab.sees("15 finished")
    with ScriptedRun(root / "next", settings={"lr_initial": 0.3, "optim": "SGD"}) as trial:
        tab.sees("1 running")
        trial.write("tm", s=1, top1=0.85, best=True)
        wait_for(lambda: tab.page.locator(".parallel polyline").count() == 17)
        trial.end("pruned")
    tab.sees("2 pruned")


def test_a_command_is_marked_only_on_charts_that_have_its_run(run, root, url, tab):
    write_run(root / "validated", 0.5)
    run.train([1.0, 1.0])
    run.write("ack", a="scale", val=2, ok=True, s=1)
    tab.open(url)
    wait_for(lambda: tab.rows("marks", "train loss") and tab.drawn("valid loss"))
    assert tab.rows("marks", "valid loss") == []
