"""The page from afar: through ssh, through Jupyter's proxy, and in a notebook."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
from nbclient import NotebookClient
from support import hosts
from support.relay import Relay
from support.waiting import wait_for

from dtrain.viz.launch import Dashboard

HUB_NAME = "hub.localhost"  # the browser resolves it to loopback, and the dashboard does not know it
PREFIX = "/user/me/"


def watch_and_steer(run, page):
    run.train([3, 2, 1])
    page.get_by_role("button", name="Halve").click()
    page.get_by_text("scale 0.5: holds from step 3").wait_for()
    page.locator(".surface canvas").first.wait_for(state="attached")
    assert run.commands == ["scale 0.5"]


@contextmanager
def background(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.skipif(hosts.unavailable() is not None, reason=str(hosts.unavailable()))
def test_the_page_works_through_an_ssh_tunnel_to_another_host(tab):
    script = """if True:
        import pathlib, signal
        from support.scripted_run import ScriptedRun
        from dtrain.viz.launch import Dashboard
        with ScriptedRun(pathlib.Path("far")) as run:
            run.train([3, 2, 1])
            print(Dashboard(run.folder, run.server.token).url, flush=True)
            signal.pause()"""
    with hosts.pair() as pair, tempfile.TemporaryDirectory() as folder:
        trainer = pair.second.start(sys.executable, "-c", script, env={"PYTHONPATH": os.pathsep.join(sys.path)})
        trainer.wait_until(lambda: trainer.output.endswith("\n"))
        url = trainer.output.strip()
        # The browser is outside the hosts' network, so the tunnel's near end is a socket in the file system.
        near_end = Path(folder, "tunnel")
        tunnel = pair.first.start("ssh", "-N", "-L", f"{near_end}:localhost:{urlsplit(url).port}", "node2")
        tunnel.wait_until(near_end.exists)
        with closing(Relay(url, through=near_end)) as link:
            tab.open(link.url)
            wait_for(lambda: tab.line("loss") == {1: 3, 2: 2, 3: 1})
            tab.button("Halve").click()
            tab.sees("scale 0.5: holds from step 3")


@pytest.fixture(scope="module")
def jupyter(tmp_path_factory):
    """The address of a Jupyter server that lies under a path, as on a hub, with its token."""
    home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex(8)
    options = [
        f"--ServerApp.base_url={PREFIX}",
        f"--IdentityProvider.token={token}",
        "--ServerApp.allow_remote_access=1",
        "--ServerApp.jpserver_extensions=jupyter_server_proxy=True",
    ]
    command = [sys.executable, "-m", "jupyter_server", "--ip=127.0.0.1", "--port=0", "--allow-root", *options]
    folders = {f"JUPYTER_{name}_DIR": str(home) for name in ("RUNTIME", "CONFIG", "DATA")}
    with background(command, cwd=home, env=os.environ | folders, stderr=subprocess.DEVNULL):
        wait_for(lambda: list(home.glob("jpserver-*-open.html")))
        port = json.loads(next(home.glob("jpserver-*.json")).read_text())["port"]
        yield f"http://{HUB_NAME}:{port}{PREFIX}", token


def log_in(tab, jupyter):
    tab.page.goto("{}?token={}".format(*jupyter))


@pytest.mark.slow
def test_the_page_works_behind_jupyters_proxy_and_still_needs_its_token(run, url, jupyter, tab):
    log_in(tab, jupyter)
    proxied = f"{jupyter[0]}proxy/{urlsplit(url).port}/"
    assert tab.page.goto(proxied).status == tab.page.goto(f"{proxied}?token=wrong").status == 403
    tab.open(f"{proxied}?{urlsplit(url).query}")
    watch_and_steer(run, tab.page)
    assert tab.hosts - {None} == {HUB_NAME}


@pytest.mark.slow
def test_a_notebook_on_a_hub_shows_the_page_in_a_cell(run, jupyter, tab, monkeypatch):
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", PREFIX)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    cell = nbformat.v4.new_code_cell(f"from dtrain.viz.launch import Dashboard\nDashboard({str(run.folder)!r})")
    client = NotebookClient(nbformat.v4.new_notebook(cells=[cell]), startup_timeout=120)
    with client.setup_kernel():
        (output,) = client.execute_cell(cell, 0).outputs
        log_in(tab, jupyter)
        tab.page.evaluate("(html) => document.body.innerHTML = html", output.data["text/html"])
        watch_and_steer(run, tab.page.frame_locator("iframe"))
        assert tab.hosts == {HUB_NAME}


def test_a_local_notebook_shows_the_page_from_another_origin(run, jupyter, tab):
    with closing(Dashboard(run.folder)) as dashboard:
        log_in(tab, jupyter)
        tab.page.evaluate("(html) => document.body.innerHTML = html", dashboard._repr_html_())
        watch_and_steer(run, tab.page.frame_locator("iframe"))
