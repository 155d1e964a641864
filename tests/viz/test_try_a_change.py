"""Forks and live settings from the page, and the page's commands in a fresh shell, on real runs."""

import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
from support.commands import ctl
from support.fork_app import LAST_STEP, MIX_APP, PAUSE_STEP, in_fresh_shell, paused_app
from support.run_folders import assert_same, events, weights
from support.scripted_run import ScriptedRun
from support.waiting import wait_for

from dtrain.link.folders import status_of


def dialog_of(tab):
    return tab.page.locator("#try")


def fill(tab, **settings):
    for name, text in settings.items():
        dialog_of(tab).get_by_label(name, exact=True).fill(text)


def changes(folder, by="user"):
    acks = events(folder, "ack")
    return [(ack["key"], ack["val"]) for ack in acks if ack["ok"] and ack["a"] == "set" and ack["by"] == by]


@pytest.mark.slow
@pytest.mark.main_flow
def test_a_fork_from_the_page_is_drawn_steered_applied_and_has_the_bits_of_one_by_hand(tab, tmp_path):
    with paused_app(tmp_path, "--dashboard") as parent:
        Path("hold forks").touch()
        tab.open(re.search(r"page +(\S+)", parent.printed())[1])
        tab.button("Try a change").click()
        tab.sees("on the same CPU")
        fill(tab, noise="3")
        tab.button("Start the fork").click()
        tab.sees("less than or equal to 2")
        assert len(psutil.Process(parent.pid).children()) == 1  # the dashboard

        fill(tab, lr="0.02", noise="0.5", flavour="salty")
        dialog_of(tab).get_by_label("style").select_option("bold")
        dialog_of(tab).get_by_label("From").select_option("6@0")
        tab.button("Start the fork").click()
        dialog_of(tab).wait_for(state="detached")
        row = tab.page.locator(".fork-row", has_text="a-fork-1").filter(has_text="paused")
        row.wait_for()
        assert sorted(row.locator(".about code").all_inner_texts()) == [
            "flavour salty",
            "lr 0.02",
            "noise 0.5",
            "style bold",
        ]
        wait_for(lambda: max(tab.line("train loss", "a-fork-1"), default=0) > PAUSE_STEP)
        assert min(tab.line("train loss", "a-fork-1")) >= 5 > min(tab.line("train loss", "a"))

        tab.button("Apply to parent").click()
        tab.sees("cannot take flavour")
        tab.button("Yes, apply").click()
        tab.button("Apply to parent").wait_for(state="detached")
        assert dict(changes("runs/a")) == {"lr": 0.02, "noise": 0.5, "style": "bold"}

        tab.button("Stop fork").click()
        tab.button("Yes, stop").click()
        tab.page.locator(".fork-row", has_text="stopped").get_by_role("button", name="a-fork-1").click()
        Path("hold forks").unlink()
        in_fresh_shell(tab.page.locator("[data-key=resume] code").inner_text())

    by_hand = "--fork_from runs/a --fork_at 1 --fork_lr 0.02 --noise 0.5 --flavour salty --style bold --model_dir b"
    in_fresh_shell(f"cd {tmp_path} && PYTHONPATH={os.environ['PYTHONPATH']} {sys.executable} app.py --own 1 {by_hand}")
    assert status_of(Path("runs/a-fork-1"))["step"] == LAST_STEP
    assert_same(weights("runs/a-fork-1"), weights("b"))


@pytest.mark.slow
@pytest.mark.parametrize("under", ["", "torchrun"])
def test_the_pages_commands_run_in_a_fresh_shell_and_outlast_a_rollback(tab, viz, tmp_path, under):
    project = tmp_path / "my project's"
    with paused_app(project, "--lr_initial=0.03", under=under) as app:
        assert ctl(app.folder, "stop") == 0
        app.wait()
    resume = re.search("To resume: (.*)", app.printed())[1]
    tab.open(viz(app.folder).url)
    tab.page.locator(".tree tr", has_text="latest").get_by_role("button", name="Fork").click()
    fill(tab, noise="0.5")
    fork = dialog_of(tab).locator("code", has_text="--noise 0.5").inner_text()
    tab.button("Close").click()

    assert ctl(app.folder, "rollback", 6) == 0
    in_fresh_shell(f"{resume} --lr_initial 0.5")
    assert ctl(app.folder, "rollback", 6) == 0
    in_fresh_shell(fork)
    in_fresh_shell(tab.page.locator("[data-key=resume] code").inner_text())

    forked = app.folder.with_name(f"a-at-{PAUSE_STEP}-noise=0.5")
    tab.page.locator(".fork-row", has_text=forked.name).wait_for()
    assert_same(weights(forked), weights(app.folder))  # the model takes no notice of noise
    for folder in (forked, app.folder):
        start = events(folder, "start")[-1]
        assert (start["settings"]["lr_initial"], start["workers"]) == (0.03, 2 if under else 1)


@pytest.mark.slow
def test_live_settings_and_weights_are_set_from_the_page_and_a_failed_fork_says_why(tab, viz, tmp_path):
    with paused_app(tmp_path, script=MIX_APP) as app:
        tab.open(viz(app.folder).url)
        tab.page.get_by_text("Live settings").click()
        noise, style, mix = (tab.page.locator(f".live-settings [data-key={key}]") for key in ("noise", "style", "mix"))
        assert "How much the inputs are blurred. At least 0, at most 2." in noise.inner_text()
        assert not tab.page.locator(".live-settings [data-key=beta1]").count()

        noise.get_by_role("textbox").fill("3")
        tab.button("Set noise").click()
        noise.get_by_text("less than or equal to 2").wait_for()
        noise.get_by_role("textbox").fill("1.5")
        tab.button("Set noise").click()
        noise.get_by_placeholder("1.5").wait_for()
        style.get_by_role("combobox").select_option("bold")
        tab.button("Set style").click()
        style.get_by_text("holds from").wait_for()
        mix.get_by_label("web").fill("2")
        tab.button("Set mix").click()
        mix.get_by_text("holds from").wait_for()
        assert changes(app.folder) == [("noise", 1.5), ("style", "bold"), ("mix", {"web": 2, "books": 0.25})]

        tab.button("Try a change").click()
        fill(tab, flavour="sour")
        assert not dialog_of(tab).locator("[data-key=api_key], [data-key=table], [data-key=host]").count()
        tab.button("Start the fork").click()
        dialog_of(tab).get_by_text("could not start: RuntimeError: no sour models").wait_for()
        tab.button("Close").click()
        tab.page.locator(".fork-answer", has_text="no sour models").wait_for()


def test_a_run_that_is_named_brings_its_forks_from_beside_it_and_from_its_work_dir(tab, viz, tmp_path):
    def fork(folder, parent):
        point = {"run": str(tmp_path / parent), "step": 0}
        ScriptedRun(tmp_path / folder, parent=point).end("finished")
        (tmp_path / folder / "checkpoints").mkdir()
        (tmp_path / folder / "checkpoints/settings.json").write_text(json.dumps({"fork": point}))

    ScriptedRun(tmp_path / "mine/a", cwd=str(tmp_path), settings={"work_dir": "runs"}).end("finished")
    tab.open(viz(tmp_path / "mine/a").url)
    fork("mine/other", "mine/gone")
    fork("mine/b", "mine/a")
    fork("runs/c", "mine/b")
    wait_for(lambda: sorted(name.split()[0] for name in tab.listed()) == ["../runs/c", "a", "b"])


def test_the_page_gives_the_keywords_where_the_code_fixes_the_folder(root, url, tab):
    program = {"words": ["python", "app.py"], "set_by_code": ["model_dir"]}
    with ScriptedRun(root / "a", command=["app.py"], program=program, no_forks="the app's code sets model_dir") as run:
        run.write("save", checkpoints=[10], kept=[{"label": "10", "step": 10, "line": 0}])
        tab.open(url)
        tab.button("Try a change").click()
        tab.sees("The page cannot start it: the app's code sets model_dir.")
        assert dialog_of(tab).locator("code").inner_text().endswith(f"fork_from='{run.folder}', fork_at='10@0'")
        assert not tab.button("Start the fork").count()
