import os
import shutil
import subprocess
import sys

import pytest
from link.scripted import ScriptedRun
from playwright.sync_api import sync_playwright
from viz.tab import Tab


@pytest.fixture
def run(tmp_path):
    with ScriptedRun(tmp_path / "toy") as run:
        yield run


@pytest.fixture
def viz():
    """Starts `dtrain viz` and gives its process, with the page's address as `url`."""
    processes = []

    def start(*words, program=("-m", "dtrain"), **environment):
        command = [sys.executable, *program, "viz", "--port", "0", *words]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | environment
        )
        processes.append(process)
        process.url = process.stdout.readline().decode().removeprefix("Dashboard: ").strip()
        return process

    yield start
    for process in processes:
        process.kill()
    complaints = "".join(process.communicate()[1].decode() for process in processes)
    assert not complaints, complaints


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def tab(browser):
    tab = Tab(browser)
    yield tab
    tab.page.close()
    assert tab.errors == []
