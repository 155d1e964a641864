"""The table of runs, seeds and studies in headless Chromium."""

import os

import pytest
from support.scripted_run import ScriptedRun
from support.waiting import wait_for

from dtrain.cli.program import main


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


def test_runs_of_other_tasks_are_neither_ranked_nor_charted_together_and_a_metric_filters_its_own(root, url, tab):
    for task, metric, count in (("digits", "top1", 5), ("words", "loss", 4), ("prices", "loss", 1)):
        for index in range(count):
            start = {"task": task, "best_metric": metric}
            write_run(root / f"{task}{index}", (index + 5) / 10, start=start, lr_initial=index)
    tab.open(f"{url}#focus=prices0")
    assert [row["run"] for row in tab.table() if "best" in row["top1"]] == ["digits4"]
    tab.sees("of 5 that compare with digits4")
    tab.button("words2").click()
    tab.sees("of 4 that compare with words0")
    assert tab.page.locator(".scatters h3").all_inner_texts() == ["loss by lr_initial"]
    for terms, names in {"loss<0.6": ["words0", "prices0"], "top1>0.8": ["digits4"]}.items():
        tab.page.get_by_label("Filter").fill(terms)
        wait_for(lambda: tab.listed() == names)  # noqa: B023


def test_the_filter_takes_a_pasted_name_a_list_and_a_value_that_all_share(root, url, tab):
    names = deep, wide = "lr_initial=0.3,hidden=64,64-0123456789", "lr_initial=0.35-abcdef0123"
    write_run(root / deep, 0.9, lr_initial=0.3, hidden=[64, 64], optim="SGD", note="first try")
    write_run(root / wide, 0.5, lr_initial=0.351234567891, hidden=[640], optim="SGD", note="second try")
    tab.open(url)
    expected = {
        deep: [deep],
        wide: [wide],
        f"runs/study/{deep}/": [deep],
        "lr_initial=0.3512": [wide],
        "lr_initial=0.3,hidden=64": [deep],
        "hidden != [64,64]": [wide],
        "hidden=[64, 64]": [deep],
        "optim=Adam": [],
        "optim=SGD": names,
        "lr_initial=0.3": [deep],
        "sgd": names,
        'note="second try"': [wide],
        "best": [deep],
    }
    for terms, found in expected.items():
        tab.page.get_by_label("Filter").fill(terms)
        wait_for(lambda: tab.listed() == list(found))  # noqa: B023


def test_a_run_keeps_its_colour_when_others_go_and_after_a_reload(fifteen, url, tab):
    def colors():
        return {line["label"]: line["color"] for line in tab.rows("lines", "train loss") if line["label"]}

    tab.open(url)
    first = wait_for(colors)
    for name in ("trial0", "trial12", "trial3"):
        tab.pick(name)
    wait_for(lambda: "trial3" in colors() and "colors=1.3.4.0" in tab.page.evaluate("location.hash"))
    before = colors()
    assert all(before[name] == first[name] for name in ("trial11", "trial13", "trial14"))
    tab.open(tab.page.evaluate("location.href"))
    assert wait_for(colors) == before


@pytest.mark.main_flow
@pytest.mark.parametrize("width", [400, 800])
def test_long_names_leave_the_scores_in_view_and_the_page_as_wide_as_the_screen(root, url, tab, width):
    for index in range(4):
        settings = {f"setting_{number}": f"{index}" * 80 for number in range(8)}
        write_run(root / f"{'a-long-name-' * 15}{index}", index / 8, random_seed=index, **settings)
    with ScriptedRun(root / ("another-long-name" * 12)) as run:
        run.write("table", s=1, name="wide" * 30, columns=list(range(40)), rows=[["word" * 9] * 40])
        tab.page.set_viewport_size({"width": width, "height": 800})
        tab.open(url)
        tab.sees("Scores by setting")
        tab.sees("widewide")
        wait_for(tab.drawn)
        assert tab.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        best = tab.page.locator(".runs .state.best").bounding_box()
        card = tab.page.locator(".runs").bounding_box()
        assert best["x"] + best["width"] <= card["x"] + card["width"]


def test_a_folder_whose_name_is_not_utf8_is_shown_live_and_in_a_file(root, url, tab, tmp_path):
    write_run(root / os.fsdecode(b"caf\xe9"), 0.9)
    write_run(root / "plain", 0.5)
    assert main(["viz", str(root), "--html", "page.html"]) == 0
    for address in (url, (tmp_path / "page.html").as_uri()):
        tab.open(address)
        tab.button("caf\\udce9").click()
        wait_for(lambda: tab.page.locator("h1").inner_text() == "caf\\udce9")
        assert tab.drawn() == {"caf\\udce9", "plain"}
