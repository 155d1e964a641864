"""The dashboard's web server, and who may use it."""

import asyncio
import gc
import ipaddress
import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from bokeh.application import Application
from bokeh.application.handlers import FunctionHandler
from bokeh.document import Document
from bokeh.models import CustomJS
from bokeh.server.auth_provider import AuthProvider
from bokeh.server.server import BaseServer
from bokeh.server.tornado import BokehTornado
from bokeh.util.token import check_token_signature
from tornado.httpserver import HTTPServer
from tornado.ioloop import IOLoop
from tornado.web import HTTPError, RequestHandler
from tornado.websocket import WebSocketHandler

from dtrain.link.address import same_token
from dtrain.viz.page import Page
from dtrain.viz.runs import Runs

REFRESH_MS = 500
SESSION_LINGER_MS = 15_000  # also how long a browser has to load the scripts and connect
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class Guard(AuthProvider):
    """Admits requests that carry the token and come from the page itself, on whatever port a tunnel gives it.

    The token stays in the address, because a browser would send a cookie to every other port of the host too.
    """

    def __init__(self, token: str, host: str) -> None:
        self.session_key = secrets.token_hex(32).encode()
        self._token = token
        self._names = (host, *LOOPBACK_NAMES) if ipaddress.ip_address(host).is_loopback else None

    @property
    def login_url(self) -> str:
        return "/"  # Bokeh wants one, but `_admit` refuses rather than redirects

    @property
    def get_user_async(self) -> Callable[[Any], Any]:
        return self._admit  # unlike `get_user`, it is asked before a websocket's handshake

    async def _admit(self, handler: RequestHandler) -> str:
        request = handler.request
        if self._names and request.host_name.strip("[]") not in self._names:
            raise HTTPError(403, reason="Open the dashboard as localhost or 127.0.0.1")
        origin = request.headers.get("Origin")
        if origin is not None and urlsplit(origin).netloc.lower() != request.host.lower():
            raise HTTPError(403, reason="Another site may not use the dashboard")
        if not self._has_token(handler):
            raise HTTPError(403, reason="Open the address that dtrain printed, with its token")
        return "user"

    def _has_token(self, handler: RequestHandler) -> bool:
        if not isinstance(handler, WebSocketHandler):
            return same_token(handler.get_argument("token", ""), self._token)
        # A websocket shows its page's signed session instead, which only a request with the token was given.
        session = handler.request.headers.get("Sec-WebSocket-Protocol", "").rpartition(",")[2].strip()
        with suppress(ValueError, LookupError, TypeError):
            return check_token_signature(session, self.session_key, signed=True)
        return False


def serve(runs: Runs, listener: socket.socket, token: str) -> None:
    """Until Ctrl-C."""
    logging.getLogger("tornado.access").disabled = True  # it would print tokens
    logging.getLogger("bokeh.server").setLevel(logging.ERROR)  # a closed tab is no reason to write on the terminal
    gc.freeze()  # Bokeh collects after each closed page, and need not look through its own modules
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(runs, listener, token))


async def _serve(runs: Runs, listener: socket.socket, token: str) -> None:
    guard = Guard(token, listener.getsockname()[0])
    application = BokehTornado(
        Application(FunctionHandler(lambda document: _open_page(document, runs))),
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
    await runs.follow()


def _open_page(document: Document, runs: Runs) -> None:
    page = Page(document, runs)

    def refresh() -> None:
        if document.session_context.session.connection_count:  # type: ignore[union-attr]
            page.refresh()

    document.add_periodic_callback(refresh, REFRESH_MS)
    # Bokeh's own reconnection needs the old session, which a restarted dashboard does not have.
    document.config.update(reconnect_session=False, notify_connection_status=False)
    document.js_on_event("connection_lost", CustomJS(code="dtrain.awaitServer()"))
