import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import sync_playwright
from support.browser_tab import Tab
from support.scripted_run import ScriptedRun


@contextmanager
def serving(*words, program=("-m", "dtrain"), **environment):
    """The process of `dtrain viz`, with the page's address as `url`. It must not complain."""
    command = [sys.executable, *program, "viz", "--port", "0", *words]
    with (
        tempfile.TemporaryFile("w+") as complaints,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=complaints, env=os.environ | environment) as process,
    ):
        try:
            process.url = process.stdout.readline().decode().removeprefix("Dashboard: ").strip()
            yield process
        finally:
            process.kill()
        complaints.seek(0)
        complaint = complaints.read()
        assert not complaint, complaint


@pytest.fixture(scope="module")
def shared_dashboard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with serving(folder) as process:
        yield folder, process.url


@pytest.fixture
def root(shared_dashboard):
    """The folder that `url` shows. It is empty when a test begins."""
    yield shared_dashboard[0]
    for folder in shared_dashboard[0].iterdir():
        shutil.rmtree(folder)


@pytest.fixture
def url(shared_dashboard, root):
    return shared_dashboard[1]


@pytest.fixture
def run(root):
    with ScriptedRun(root / "toy") as run:
        yield run


@pytest.fixture
def viz():
    """Starts a dashboard of the test's own."""
    with ExitStack() as stack:
        yield lambda *words, **options: stack.enter_context(serving(*words, **options))


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("main_flow"):
        metafunc.parametrize("browser", ["chromium", "firefox"], indirect=True)


@pytest.fixture(scope="module")
def browser(request):
    """One window for a module's tests, since a browser takes a second to make one."""
    name = getattr(request, "param", "chromium")
    if not (program := shutil.which(name) or shutil.which(f"{name}-browser")):
        pytest.skip(f"needs {name} on the PATH")
    with sync_playwright() as playwright:
        channel = "moz-firefox" if name == "firefox" else None  # an ordinary Firefox, over WebDriver BiDi
        launched = getattr(playwright, name).launch(executable_path=program, channel=channel)
        window = launched.new_context(viewport={"width": 1280, "height": 800})
        window.new_page()  # which keeps it open
        yield window


@pytest.fixture
def tab(browser):
    tab = Tab(browser)
    yield tab
    tab.page.close()
    browser.clear_cookies()
    assert tab.errors == []
