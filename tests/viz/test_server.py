"""Who the dashboard admits, what a page costs it, and the life of its process."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from support.relay import Relay
from support.waiting import wait_for
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

from dtrain.cli.program import main
from dtrain.viz import launch


def get(url, **headers):
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=60)) as connection:
        connection.request("GET", f"{parts.path}?{parts.query}", headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def session_of(url):
    return re.search(r'"token":"([^"]+)"', get(url)[1])[1]


def websocket_answers(url, session, origin):
    async def attempt():
        request = HTTPRequest(f"ws://{urlsplit(url).netloc}/ws", headers={"Origin": origin})
        with (
            suppress(HTTPClientError),
            closing(await websocket_connect(request, subprotocols=["bokeh", session])) as ws,
        ):
            answers.append(await ws.read_message())

    answers = []
    # Playwright may be running an event loop on this thread.
    thread = threading.Thread(target=asyncio.run, args=[attempt()])
    thread.start()
    thread.join()
    return any(answers)


def test_only_the_page_itself_with_the_token_gets_in(run, viz):
    dashboard = viz(run.folder)
    url, root = dashboard.url, dashboard.url.partition("/?")[0]
    assert [c.laddr.ip for c in psutil.Process(dashboard.pid).net_connections()] == ["127.0.0.1"]
    assert get(url)[0] == 200
    for path in ("/", "/?token=wrong", "/metadata", "/autoload.js?bokeh-autoload-element=a"):
        assert get(root + path)[0] == 403
    assert get(url, Host="elsewhere.test")[0] == get(url, Origin="http://elsewhere.test")[0] == 403

    session = session_of(url)
    assert websocket_answers(url, session, origin=root)
    assert not websocket_answers(url, session, origin="http://elsewhere.test")
    assert not websocket_answers(url, session, origin="http://127.0.0.1:1")
    assert not websocket_answers(url, "made.up", origin=root)
    assert not websocket_answers(url, session_of(viz(run.folder).url), origin=root)


def test_a_proxy_that_does_not_say_what_it_is_can_be_named(run, viz):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    printed = viz(run.folder, "--port", str(port), "--proxy", "https://hub.test/gpu/{port}").url
    assert printed.startswith(f"https://hub.test/gpu/{port}/?token=")
    url = f"http://127.0.0.1:{port}/?{urlsplit(printed).query}"
    assert get(url, Host="hub.test")[0] == 200
    assert get(url, Host="elsewhere.test")[0] == get(url.partition("?")[0], Host="hub.test")[0] == 403
    assert websocket_answers(url, session_of(url), origin="https://hub.test")


def test_a_wrong_token_for_a_trainer_is_called_that(run, monkeypatch, capsys):
    monkeypatch.setenv("DTRAIN_TOKEN", "wrong")
    assert main(["viz", "--connect", run.server.address]) == 2
    assert "the token is wrong" in capsys.readouterr().err


@pytest.mark.slow
def test_a_page_that_hears_nothing_says_so_and_then_skips_ahead(run, url, tab):
    with closing(Relay(url)) as link:
        tab.open(link.url)
        tab.page.evaluate("window.frames_drawn = 0; mailbox.properties.frame.change.connect(() => frames_drawn++)")
        link.flowing.clear()
        with run.training():
            tab.sees("No news from the dashboard")
        tab.page.evaluate(f"""mailbox.properties.frame.change.connect(() => {{
            if (JSON.parse(parts.get("x axis")).done === {run.step}) window.frames_needed ??= frames_drawn
        }}); frames_drawn = 0""")
        link.flowing.set()
        assert wait_for(lambda: tab.page.evaluate("window.frames_needed")) <= 3
        tab.loses("No news from the dashboard")


def test_fifty_reloads_leave_memory_flat(run, viz):
    for _ in range(20):
        run.train([1.0] * 5000, top1=0.5)
    hasty = "import dtrain.viz.server as server; server.SESSION_LINGER_MS = 100; import dtrain.__main__"
    dashboard = viz(run.folder, program=["-c", hasty])

    def memory_after(reloads):
        for _ in range(reloads):
            assert websocket_answers(dashboard.url, session_of(dashboard.url), dashboard.url.partition("/?")[0])
        return psutil.Process(dashboard.pid).memory_info().rss

    settled = memory_after(20)
    assert memory_after(50) - settled < 15e6


@pytest.fixture
def free_port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        monkeypatch.setattr(launch, "DEFAULT_PORT", probe.getsockname()[1])


@pytest.mark.parametrize(("state", "reason"), [("failed", "ValueError: bad batch"), ("stopped", "by SIGTERM")])
def test_the_last_state_reaches_the_page_before_the_dashboard_closes(run, tab, free_port, state, reason):
    with closing(launch.Dashboard(run.folder, run.server.token)) as dashboard:
        tab.open(dashboard.url)
        run.end(state, reason=reason.removeprefix("by "))
    tab.sees("The dashboard has gone")
    assert tab.page.locator(".name").inner_text().split("\n")[1:3] == [state, reason]


def test_a_page_says_what_to_open_when_the_dashboard_is_back_with_another_token(run, viz, tab):
    first = viz(run.folder)
    tab.open(first.url)
    first.kill()
    first.wait()
    tab.sees("The dashboard has gone")
    assert tab.button("Stop").is_disabled()
    viz(run.folder, "--port", str(urlsplit(first.url).port))
    tab.sees("Open the address that it printed")


@pytest.mark.slow
def test_an_open_page_comes_back_with_a_restarted_dashboard(run, tab, free_port):
    with closing(launch.Dashboard(run.folder, run.server.token)) as first:
        tab.open(first.url)
    tab.sees("The dashboard has gone")
    with closing(launch.Dashboard(run.folder, run.server.token)):
        tab.button("Save").click()
        wait_for(lambda: run.commands == ["save"])


def test_a_launched_dashboard_is_discreet_and_ends_with_its_killed_parent(run):
    script = """if True:
        import sys
        from dtrain.viz import launch
        launch.DEFAULT_PORT = 0
        print(launch.Dashboard(sys.argv[1], input()).url, "bokeh" in sys.modules, flush=True)
        input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, run.folder], **pipes) as parent:
        print("sesame", file=parent.stdin, flush=True)
        url, imported_bokeh = parent.stdout.readline().split()
        (child,) = psutil.Process(parent.pid).children()
        assert get(url)[0] == 200 and imported_bokeh == "False"
        assert "sesame" not in " ".join(child.cmdline())
        assert child.nice() > os.nice(0) or os.nice(0) == 19
        parent.kill()

    def ended():
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(ended)
