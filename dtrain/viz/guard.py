"""Who may use the dashboard."""

import ipaddress
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from bokeh.server.auth_provider import AuthProvider
from bokeh.util.token import check_token_signature
from tornado.web import HTTPError, RequestHandler
from tornado.websocket import WebSocketHandler

from dtrain.link.address import same_token

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
PROXY_HEADERS = ("X-Forwarded-Host", "X-Forwarded-Prefix", "X-Forwarded-For")


class Guard(AuthProvider):
    """Admits requests that carry the token and come from the page itself: directly, by a tunnel or by a web proxy.

    The token stays in the address, because a browser would send a cookie to every other port of the host too.
    """

    def __init__(self, token: str, host: str, proxy_url: str) -> None:
        self.session_key = secrets.token_hex(32).encode()
        self._token = token
        self._names = (host, *LOOPBACK_NAMES) if ipaddress.ip_address(host).is_loopback else None
        self._proxies = {urlsplit(proxy_url).netloc.lower()} - {""}  # as HOST:PORT

    @property
    def login_url(self) -> str:
        return "/"  # Bokeh wants one, but `_admit` refuses rather than redirects

    @property
    def get_user_async(self) -> Callable[[Any], Any]:
        return self._admit  # unlike `get_user`, it is asked before a websocket's handshake

    async def _admit(self, handler: RequestHandler) -> str:
        request, host = handler.request, handler.request.host.lower()
        if not self._has_token(handler):
            raise HTTPError(403, reason="Open the address that dtrain printed, with its token")
        origin = request.headers.get("Origin")
        if origin is not None and urlsplit(origin).netloc.lower() not in (host, *self._proxies):
            raise HTTPError(403, reason="Another site may not use the dashboard")
        # Jupyter's proxy says what it is when it asks for the page, but not when it opens the page's websocket.
        if any(header in request.headers for header in PROXY_HEADERS):
            self._proxies |= {host, request.headers.get("X-Forwarded-Host", host).lower()}
        if self._names and request.host_name.strip("[]") not in self._names and host not in self._proxies:
            raise HTTPError(403, reason="Open the dashboard as localhost, or give dtrain viz this address as --proxy")
        return "user"

    def _has_token(self, handler: RequestHandler) -> bool:
        if not isinstance(handler, WebSocketHandler):
            return same_token(handler.get_argument("token", ""), self._token)
        # A websocket shows its page's signed session instead, which only a request with the token was given.
        session = handler.request.headers.get("Sec-WebSocket-Protocol", "").rpartition(",")[2].strip()
        with suppress(ValueError, LookupError, TypeError):
            return check_token_signature(session, self.session_key, signed=True)
        return False
