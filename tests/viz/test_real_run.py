"""The dashboard in headless Chromium, on MNIST as it trains."""

import subprocess

import psutil
import pytest
from support.commands import launcher
from support.fork_app import in_fresh_shell
from support.repository import ROOT
from support.waiting import wait_for

from dtrain.link import journal
from dtrain.link.status import read_status

# The example app, with a hook that prints each rate that the optimizer itself has held for a step.
APP = f"""
import runpy
import dtrain as dt

class Witness(dt.Hook):
    rate = None

    def post_step(self, trainer):
        if (rate := trainer.optimizer.param_groups[0]["lr"]) != self.rate:
            self.rate = rate
            print(f"rate {{rate}} {{trainer.step}}\\n", end="", flush=True)

class Watched(runpy.run_path({str(ROOT / "apps/mnist.py")!r})["MnistEstimator"]):
    def build_hooks(self):
        return [Witness()]

dt.main(Watched)
"""


@pytest.fixture
def trainer(request, tmp_path, browser):
    (tmp_path / "app.py").write_text(APP)
    flags = "--dataset mnist-sample --model_name mlp --max_ep 100000 --lr_initial 0.01 --model_dir run --dashboard"
    command = [*launcher(getattr(request, "param", ""), 2), "app.py", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        lines = (line.rpartition("<stdout>:")[2] for line in process.stdout)  # horovodrun labels each line
        process.says = lambda word: next(line.split()[1:] for line in lines if line.startswith(word))
        yield process
        process.terminate()


@pytest.mark.main_flow
def test_the_curves_grow_and_a_typed_rate_reaches_the_optimizer_and_the_plot(trainer, tab, tmp_path):
    (url,) = trainer.says("page")
    assert trainer.says("rate") == ["0.01", "1"]
    (dashboard,) = psutil.Process(trainer.pid).children()
    tab.open(url)
    seen = max(wait_for(lambda: tab.line("loss")))
    wait_for(lambda: max(tab.line("loss")) > seen and tab.line("top1", "valid"))

    tab.rate.fill("0.0042")
    tab.rate.press("Enter")
    used, first_step = trainer.says("rate")
    assert float(used) == pytest.approx(0.0042)
    held_from = int(first_step) - 1
    tab.sees(f"lr 0.0042: holds from step {held_from:,}")
    wait_for(lambda: [(mark["label"], mark["x"]) for mark in tab.rows("marks", "loss")] == [("lr 0.0042", held_from)])
    wait_for(lambda: list(tab.line("learning rate", "lr").values())[-1] == pytest.approx(0.0042))

    tab.button("Validate").click()
    tab.page.locator(".result", has_text="top1").wait_for()
    tab.button("Profile").click()
    tab.page.locator(".result pre").wait_for()
    assert list(tmp_path.glob("run/profiles/*/profile.csv"))

    tab.button("Stop").click()
    tab.button("Yes, stop").click()
    assert trainer.wait() == 0
    assert read_status(tmp_path / "run")["state"] == "stopped"
    assert not dashboard.is_running()
    tab.sees("stopped")


@pytest.mark.slow
def test_a_ruined_run_goes_back_in_one_click_and_later_to_its_branch_and_is_forked(trainer, tab, viz, tmp_path):
    folder = tmp_path / "run"
    tab.open(viz(tmp_path).url)
    wait_for(lambda: tab.line("top1", "valid"))
    tab.rate.fill("1")
    tab.rate.press("Enter")
    changed_at = wait_for(lambda: [mark["x"] for mark in tab.rows("marks", "loss") if mark["label"] == "lr 1"])[0]
    alert = tab.page.locator(".alert", has_text="clearly worse")
    alert.get_by_role("button", name=f"Roll back to step {changed_at:,}").click()
    tab.button("Undo").wait_for()
    alert.wait_for(state="detached")
    tab.button("Stop").click()
    tab.button("Yes, stop").click()
    assert trainer.wait() == 0

    (left,) = [ack["left"] for ack in journal.read(folder, "ack") if ack["a"] == "rollback"]
    branch = tab.page.locator(".tree tr.branch", has_text=f"branch left at {left:,}")
    tab.sees("stopped")
    branch.get_by_role("button", name="Return here").click()
    tab.button("Yes, roll back").click()
    wait_for(lambda: tab.tile("Step") == f"{left:,}")
    assert read_status(folder)["step"] == left
    wait_for(lambda: "lr 1" in [mark["label"] for mark in tab.rows("marks", "loss")])
    assert list(tab.line("loss"))[-1] == left
    alert.wait_for()

    tab.page.locator(".tree tr.line", has_text="before lr 1").get_by_role("button", name="Fork").click()
    in_fresh_shell(f"{tab.page.locator('dialog[open] code').inner_text()} --max_steps={changed_at + 5}")
    tab.button("Close").click()
    tab.page.locator(".tree tr.fork", has_text="finished").get_by_role("button").click()
    tab.sees(f"forked from run at step {changed_at:,}")
    assert float(tab.tile("Training loss")) < 1


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["horovodrun", "torchrun"], indirect=True)
def test_a_typed_rate_reaches_every_rank_at_one_step_and_the_page_shows_each_ranks_time(trainer, tab):
    tab.open(trainer.says("page")[0])
    wait_for(lambda: tab.line("loss"))
    tab.rate.fill("0.0042")
    tab.rate.press("Enter")
    changes = (change for change in iter(lambda: trainer.says("rate"), None) if change[0] != "0.01")
    assert next(changes) == next(changes)
    assert wait_for(lambda: tab.drawn("work by rank, ms")) == {"rank 0", "rank 1"}
    assert all(min(tab.line("work by rank, ms", rank).values()) > 0 for rank in ("rank 0", "rank 1"))


def test_training_outlives_a_killed_dashboard(trainer, tmp_path):
    trainer.says("rate")
    (dashboard,) = psutil.Process(trainer.pid).children()
    dashboard.kill()
    step = read_status(tmp_path / "run")["step"]
    wait_for(lambda: read_status(tmp_path / "run")["step"] > step + 500)
    trainer.terminate()
    assert trainer.wait() == 75
