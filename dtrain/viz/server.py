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

from dtrain.viz.guard import Guard
from dtrain.viz.launch import LAST_FRAME_SECONDS
from dtrain.viz.page import Page
from dtrain.viz.runs.index import RunIndex

SESSION_LINGER_MS = 30_000  # also how long a browser has to load the scripts and connect


def serve(index: RunIndex, listener: socket.socket, token: str, proxy_url: str) -> None:
    """Until Ctrl-C, or until SIGTERM, after which the open pages get the runs' last state first."""
    logging.getLogger("tornado.access").disabled = True  # it would print tokens
    logging.getLogger("bokeh.server").setLevel(logging.ERROR)  # a closed tab is no reason to write on the terminal
    gc.freeze()  # Bokeh collects after each closed page, and need not look through its own modules
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(index, listener, Guard(token, listener.getsockname()[0], proxy_url)))


async def _serve(index: RunIndex, listener: socket.socket, guard: Guard) -> None:
    pages: weakref.WeakSet[Page] = weakref.WeakSet()  # each is held by its document
    application = BokehTornado(
        Application(FunctionHandler(lambda document: pages.add(Page(document, index)))),
        auth_provider=guard,
        extra_websocket_origins=["*"],  # the guard's rule is stricter than a list can be
        sign_sessions=True,
        secret_key=guard.session_key,
        include_headers=[],
        include_cookies=[],
        unused_session_lifetime_milliseconds=SESSION_LINGER_MS,
        check_unused_sessions_milliseconds=1000,
    )
    http = HTTPServer(application)
    listener.setblocking(False)
    http.add_sockets([listener])
    BaseServer(IOLoop.current(), application, http).start()
    following = asyncio.create_task(index.follow())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, following.cancel)
    await asyncio.wait([following])
    with suppress(asyncio.CancelledError):
        following.result()
    await _show_the_end(index, pages)


async def _show_the_end(index: RunIndex, pages: Collection[Page]) -> None:
    deadline = time.monotonic() + LAST_FRAME_SECONDS
    index.catch_up(seconds=1)
    end = time.monotonic()
    while any(page.is_behind(end) for page in pages) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
