"""How fast the dashboard answers in headless Chromium: python -m benchmarks.dashboard [study | live]

study  with 200 runs: from opening the address to the painted page, and from a click to its painted result
live   with two runs that train MNIST and keep the cores busy: the age of the newest step on the page.
       A run makes no steps while it validates, so the age is also given without that time
"""

import argparse
import json
import math
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from dtrain.link.journal import JOURNAL, read
from dtrain.link.messages import encode
from dtrain.link.status import STATUS

ROOT = Path(__file__).parents[1]
RUNS = 200
STEPS = 5000
OPENINGS = 5
CLICKS = 20
LIVE_SECONDS = 30

SCRIPT = """
const painted = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))
const linesOf = (title) => [...charts.values()].find((chart) => chart.title === title)?.lines ?? []
const firstRow = () => document.querySelector(".runs tbody tr")?.dataset.key
const runsDrawn = () => new Set(linesOf("train loss").map(({ run }) => run)).size
const plotsReady = () => [...charts.values()].every(({ plot, built }) => !built || Bokeh.index.find_one(plot)?.is_idle)

async function until(condition) {
  while (!(condition() && plotsReady())) await new Promise((resolve) => setTimeout(resolve, 2))
  await painted()
  return performance.now()
}

async function timeClick(element, result) {
  const [before, began] = [result(), performance.now()]
  element.click()
  return (await until(() => result() !== before)) - began
}
"""


@contextmanager
def process(*words: object) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True) as started:
        try:
            yield started
        finally:
            started.kill()


@contextmanager
def dashboard(folder: Path) -> Iterator[str]:
    with process("-m", "dtrain", "viz", "--port", "0", folder) as viz:
        assert viz.stdout
        yield viz.stdout.readline().split()[-1]


def write_trial(folder: Path) -> None:
    rate, decay = 10 ** random.uniform(-4, 0), 10 ** random.uniform(-6, -2)
    settings = {f"setting_{index}": index for index in range(70)} | {
        "lr_initial": rate,
        "weight_decay": decay,
        "batch_size": random.choice([32, 64, 128]),
        "optim": random.choice(["SGD", "Adam", "AdamW"]),
    }
    folder.mkdir(parents=True)
    with (folder / JOURNAL).open("wb") as journal:
        journal.write(encode("start", s=0, total=STEPS, settings=settings, best_metric="top1", best_mode="max"))
        for step in range(20, STEPS + 1, 20):
            losses = [round(random.uniform(0.5, 1.5) / (1 + rate * step), 5) for _ in range(20)]
            scores = {"loss": losses[0], "top1": math.exp(-losses[0]), "top5": math.exp(-losses[0] / 5)}
            journal.write(encode("tb", s=step, lr=rate, losses=losses, **scores))
            if step % 100 == 0:
                journal.write(encode("sys", s=step, speed=9e3, data=0, compute=0.01, sync=0, cpu=90, memory=1e9))
            if step % 500 == 0:
                journal.write(encode("tm", s=step, best=True, **scores))
    (folder / STATUS).write_text(json.dumps({"state": "finished", "step": STEPS, "ts": time.time()}))


def report(what: str, values: Sequence[float], unit: str) -> None:
    digits = 2 if unit == "s" else 0
    median, worst = statistics.median(values), max(values)
    print(f"{what}: median {median:.{digits}f} {unit}, worst {worst:.{digits}f} {unit} (of {len(values)})")


def study(work: Path, page: Page) -> None:
    for index in range(RUNS):
        write_trial(work / "study" / f"trial{index}")
    opened = (
        f"""until(() => document.querySelectorAll(".runs tbody td:first-child").length === {RUNS} && runsDrawn())"""
    )
    launched = time.perf_counter()
    with dashboard(work / "study") as url:
        page.goto(url)
        page.evaluate(opened)
        print(f"launch and first opening of {RUNS} runs: {time.perf_counter() - launched:.2f} s")
        openings = []
        for _ in range(OPENINGS):
            page.goto("about:blank")
            page.goto(url)
            openings.append(page.evaluate(opened) / 1000)
        report("open", openings, "s")

        sorts, picks = [], []
        for index in range(CLICKS):
            header = page.get_by_role("button", name="lr_initial", exact=True)
            sorts.append(header.evaluate("(button) => timeClick(button, firstRow)"))
            page.wait_for_timeout(random.uniform(100, 400))
            box = page.get_by_role("checkbox", name=f"trial{index // 2}", exact=True)
            picks.append(box.evaluate("(box) => timeClick(box, runsDrawn)"))
            page.wait_for_timeout(random.uniform(100, 400))
        report("sort", sorts, "ms")
        report("pick", picks, "ms")


def live(work: Path, page: Page) -> None:
    folders = [work / "live" / name for name in "ab"]
    folders[0].parent.mkdir()
    with ExitStack() as stack:
        for folder in folders:
            flags = ["--dataset", "mnist-sample", "--max_ep", 10_000, "--debug.level", "ERROR", "--model_dir", folder]
            stack.enter_context(process(ROOT / "apps/mnist.py", *flags))
        page.goto(stack.enter_context(dashboard(work / "live")))
        page.wait_for_function("runsDrawn() === 2", timeout=90_000)
        frames = page.evaluate(f"""async () => {{
            const frames = []
            mailbox.properties.frame.change.connect(async () => {{
                const lines = linesOf("learning rate").filter(({{ role }}) => role === "main")
                await painted()
                frames.push([Date.now() / 1000, Object.fromEntries(lines.map(({{ run, xs }}) => [run, xs.at(-1)]))])
            }})
            await new Promise((resolve) => setTimeout(resolve, {LIVE_SECONDS * 1000}))
            return [...frames, [Date.now() / 1000, null]]
        }}""")
    written = {folder.name: {message["s"]: message["ts"] for message in read(folder, "tb")} for folder in folders}
    validated = {folder.name: {message["s"]: message["ts"] for message in read(folder, "tm")} for folder in folders}
    # A step is oldest just before the next frame replaces it.
    shown = [(run, step, until) for (_, steps), (until, _) in pairwise(frames) for run, step in steps.items()]
    report("the age of the newest step on the page", [until - written[run][step] for run, step, until in shown], "s")
    lags = [max(0, until - validated[run].get(step, written[run][step])) for run, step, until in shown]
    report("the same, less the time for which the run validated that step", lags, "s")


if __name__ == "__main__":
    benchmarks = {"study": study, "live": live}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", choices=benchmarks)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as work, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 1400})  # the table, the study and a row of charts
        page.add_init_script(
            SCRIPT + "Object.assign(window, { painted, linesOf, firstRow, runsDrawn, until, timeClick })"
        )
        for name in [only] if only else benchmarks:
            benchmarks[name](Path(work), page)
