"""Real studies in headless Chromium, live and as a file: their winner, progress, folds and lineage."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.estimators import Plain
from support.scripted_scores import Scripted
from support.waiting import wait_for

import dtrain as dt
from dtrain.cli.program import main
from dtrain.link import display
from dtrain.summaries.best_trial import best_trial
from dtrain.summaries.lineage import Lineage


@pytest.fixture
def live_and_file(url, root, tab, tmp_path):
    """Opens the page on the server, and then as a file."""

    def each_page():
        assert main(["viz", str(root), "--html", "page.html"]) == 0
        for address in (url, (tmp_path / "page.html").as_uri()):
            tab.open(address)
            tab.sees("Best:")
            yield

    return each_page


def cells(tab, table):
    return tab.page.locator(f"{table} tr").evaluate_all(
        "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.innerText.trim()))"
    )


def marks(tab):
    """The tooltips of the marks in the first chart of scores, without the trials' names, by the kind of mark."""
    found = {}
    for mark in tab.page.locator(".scatters figure").first.locator(".trial").all():
        text = mark.locator("title").text_content().rpartition(": ")[2]
        found.setdefault(mark.get_attribute("class").split()[1], []).append(text)
    return found


def test_the_best_is_the_studys_winner_and_the_charts_tell_pruned_and_failed_trials(root, tab, live_and_file):
    errors = ["2/5 2/6", "1/0 1/fails", "3/3 3/3", "fails/1 fails/1"]
    study = dt.sweep(Scripted, {"errors": errors, "random_seed": [0, 1]}, prune=True, jobs=1, model_dir=root / "s")
    assert study.best["errors"] == errors[0]
    for _ in live_and_file():
        assert [row["run"] for row in tab.table() if "best" in row["error"]] == [f"s/{best_trial(root / 's').name}"]
        tab.sees("8 of 8 trials ended.")
        tab.sees("Best: error 5.5 ± 0.71 with errors=2/5 2/6")
        assert marks(tab) == {
            "best": ["error 5, best"],
            "finished": ["error 6, finished", "error 0, finished"],
            "pruned": ["error 3, pruned"] * 2,
            "failed": ["no score, failed"] * 3,
        }
        tab.button("Mean of seeds").click()
        wait_for(lambda: [row["errors"] for row in tab.table()] == [row["errors"] for row in study.summary])
        assert tab.table()[0]["error"] == "5.5 ± 0.71 best" and len(tab.drawn()) > 1


def test_a_trial_that_fails_before_it_starts_has_its_settings_on_the_page(root, url, tab):
    class Narrow(Plain):
        def build_model(self):
            assert self.ctx.momentum < 0.7
            return super().build_model()

    dt.sweep(Narrow, {"momentum": [0.1, 0.2, 0.3, 0.8]}, max_ep=1, jobs=1, model_dir=root / "s")
    tab.open(url)
    wait_for(lambda: len(tab.table()) == 4 and marks(tab).get("failed"))
    last = tab.table()[-1]
    assert list(last)[4:] == ["momentum"] and (last["state"], last["momentum"]) == ("failed", "0.8")
    assert tab.page.locator(".scatters text.under").all_text_contents() == ["0.1", "0.2", "0.3", "0.8"]


HELD_STUDY = """
import pathlib, sys
import dtrain as dt
from support.scripted_scores import Scripted
from support.waiting import wait_for

class Held(Scripted):
    def build_model(self):
        wait_for(lambda: self.ctx.errors != "4/4" or pathlib.Path("go").exists())
        return super().build_model()

dt.sweep(Held, {"errors": ["3/3", "1/1", "2/2", "4/4", "5/5"]}, prune=True, jobs=1, model_dir=sys.argv[1])
"""


def test_trials_at_a_rung_are_waiting_with_their_scores_and_the_study_says_how_far_it_is(root, url, tab, capsys):
    Path("app.py").write_text(HELD_STUDY)
    with subprocess.Popen([sys.executable, "app.py", root / "s"], stderr=subprocess.DEVNULL) as study:
        try:
            tab.open(url)
            waiting = [("waiting", "1"), ("waiting", "2"), ("waiting", "3")]
            wait_for(lambda: [(row["state"], row.get("error")) for row in tab.table()][:3] == waiting)
            tab.sees("Study s running 0 of 5 trials ended, 2 not begun. The next halving is at 12.5% of their steps.")
            tab.button(tab.listed()[0]).click()
            tab.sees("Its best error so far is 1.")
            assert main(["ctl", str(root / tab.listed()[0]), "status"]) == 0
            assert "waiting (for its study)" in capsys.readouterr().out
            assert "To resume" not in tab.page.locator(".summary").inner_text()
            assert "stopped" not in tab.page.locator("main").inner_text()
        finally:
            study.send_signal(signal.SIGTERM)
            Path("go").touch()
    tab.sees("Study s stopped")
    tab.sees("Repeat its command to resume it.")


def test_a_cross_validation_shows_each_points_folds_and_their_mean(root, tab, live_and_file):
    study = dt.sweep(Plain, {"lr_initial": [0.001, 0.3]}, folds=2, max_ep=1, jobs=1, model_dir=root / "s")
    scores = {(row["lr_initial"], row["fold"]): display.number(row["score"]) for row in study.table}
    expected = [
        [
            f"lr_initial={point['lr_initial']}",
            f"{display.number(point['score'])} ± {point['spread']:.2g}{' best' if point is study.best else ''}",
            *(scores[point["lr_initial"], fold] for fold in (0, 1)),
        ]
        for point in study.summary
    ]
    for _ in live_and_file():
        assert cells(tab, ".folds") == [["settings", "mean top1", "fold 0", "fold 1"], *expected]
        tab.page.locator(".folds button").last.click()
        wait_for(lambda: tab.page.locator("h1").inner_text() == f"s/{study.summary[1]['run_dirs'][1].name}")
        tab.button("Mean of folds").click()
        wait_for(lambda: [row["top1"] for row in tab.table()] == [row[1] for row in expected])


@pytest.mark.main_flow
def test_an_evolving_study_shows_its_lineage_and_each_members_present_values(root, tab, live_and_file):
    space = {"lr_initial": {"log": [0.001, 0.1]}, "momentum": {"linear": [0.1, 0.9]}}
    study = dt.sweep(Plain, space, evolve_rounds=3, trials=2, best_metric="loss", jobs=1, model_dir=root / "s")
    lineage = Lineage.read(next((root / "s/lineages").glob("*.json")))
    descent = lineage.line_of_descent(lineage.find(study.best["run_dir"].name)[0])
    for _ in live_and_file():
        tab.sees("Study s finished 3 of 3 rounds.")
        assert list(tab.table()[0])[4:] == ["lr_initial", "momentum"]
        assert [float(row["momentum"]) for row in tab.table()] == pytest.approx(
            [row["momentum"] for row in study.table], rel=1e-3
        )
        assert cells(tab, ".descent")[1:] == [
            [str(member.runs[0].step), str(number), *map(display.setting, member.values.values())]
            for number, member in ((number, lineage.members[number]) for number in descent)
        ]
        titles = tab.page.locator(".lineage h3").all_inner_texts()
        assert titles == ["loss after each round", "lr_initial over the rounds", "momentum over the rounds"]
        rates = tab.page.locator(".lineage figure").nth(1)
        assert rates.locator(".trial.best").count() == len(descent) and rates.locator(".trial.pruned").count() == 2
        heights = {
            int(line.text_content().split()[1].strip(",:")): float(
                line.locator("polyline").get_attribute("points").split(",")[-1]
            )
            for line in rates.locator(".trial:not(.best)").all()
        }
        by_rate = sorted(range(4), key=lambda number: -lineage.members[number].values["lr_initial"])
        assert sorted(heights, key=heights.get) == by_rate
