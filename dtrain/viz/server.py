"""The dashboard's web server."""

import asyncio
import gc
import logging
import signal
import socket
import time
import weakref
from collections.abc import Collection
from contextlib import suppress

from bokeh.application import Application
from bokeh.application.handlers import FunctionHandler
from bokeh.server.server import BaseServer
from bokeh.server.tornado import BokehTornado
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop

from dtrain.viz.auth import TokenAuth
from dtrain.viz.launch import LAST_FRAME_SECONDS
from dtrain.viz.page import Page
from dtrain.viz.runs.index import RunIndex

SESSION_LINGER_MS = 30_000  # also how long a browser has to load the scripts and connect


def serve(index: RunIndex, listener: socket.socket, token: str, proxy_url: str) -> None:
    """Serve the dashboard until Ctrl-C or SIGTERM. After SIGTERM, the open pages first get the runs' last state."""
    logging.getLogger("tornado.access").disabled = True  # it would print tokens
    logging.getLogger("bokeh.server").setLevel(logging.ERROR)  # a closed tab is no reason to write on the terminal
    gc.freeze()  # Bokeh collects after each closed page, and need not look through its own modules
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(index, listener, TokenAuth(token, listener.getsockname()[0], proxy_url)))


async def _serve(index: RunIndex, listener: socket.socket, auth: TokenAuth) -> None:
    pages: weakref.WeakSet[Page] = weakref.WeakSet()  # each is held by its document
    application = BokehTornado(
        Application(FunctionHandler(lambda document: pages.add(Page(document, index)))),
        auth_provider=auth,
        extra_websocket_origins=["*"],  # TokenAuth's rule is stricter than a list can be
        sign_sessions=True,
        secret_key=auth.session_key,
        include_headers=[],
        include_cookies=[],
        unused_session_lifetime_milliseconds=SESSION_LINGER_MS,
        check_unused_sessions_milliseconds=1000,
    )
    http_server = HTTPServer(application)
    listener.setblocking(False)
    http_server.add_sockets([listener])
    BaseServer(IOLoop.current(), application, http_server).start()
    polling = asyncio.create_task(index.poll_forever())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, polling.cancel)
    await asyncio.wait([polling])
    with suppress(asyncio.CancelledError):
        polling.result()
    await _wait_for_last_frames(index, pages)


async def _wait_for_last_frames(index: RunIndex, pages: Collection[Page]) -> None:
    """Read the journals to their ends, and wait until the open pages have drawn that, or the time is up."""
    deadline = time.monotonic() + LAST_FRAME_SECONDS
    index.catch_up(seconds=1)
    read_time = time.monotonic()
    while any(page.is_behind(read_time) for page in pages) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
