"""Authenticating the requests to the dashboard: the token, the origin and the host name."""

import ipaddress
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from bokeh.server.auth_provider import AuthProvider
from bokeh.util.token import check_token_signature
from tornado.httputil import HTTPServerRequest
from tornado.web import HTTPError, RequestHandler
from tornado.websocket import WebSocketHandler

from dtrain.link.address import tokens_match

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
PROXY_HEADERS = ("X-Forwarded-Host", "X-Forwarded-Prefix", "X-Forwarded-For")


class TokenAuth(AuthProvider):
    """Admits requests that carry the token and come from the page itself: directly, by a tunnel or by a web proxy.

    The token stays in the address, because a browser would send a cookie to every other port of the host too.
    """

    def __init__(self, token: str, host: str, proxy_url: str) -> None:
        self.session_key = secrets.token_hex(32).encode()
        self._token = token
        # A server on a loopback address answers only to these names. Any other has None, and answers to all.
        self._host_names = (host, *LOOPBACK_NAMES) if ipaddress.ip_address(host).is_loopback else None
        self._proxies = {urlsplit(proxy_url).netloc.lower()} - {""}  # as HOST:PORT

    @property
    def login_url(self) -> str:
        return "/"  # Bokeh wants one, but `_authenticate` refuses rather than redirects

    @property
    def get_user_async(self) -> Callable[[Any], Any]:
        return self._authenticate  # unlike `get_user`, it is asked before a websocket's handshake

    async def _authenticate(self, handler: RequestHandler) -> str:
        """Return a user's name, as Bokeh expects, or raise a 403 that says what to do."""
        request = handler.request
        host = request.host.lower()
        if not self._has_token(handler):
            raise HTTPError(403, reason="Open the address that dtrain printed, with its token")
        if self._is_cross_origin(request):
            raise HTTPError(403, reason="Another site may not use the dashboard")
        # Jupyter's proxy identifies itself when it asks for the page, but not when it opens the page's websocket.
        if any(header in request.headers for header in PROXY_HEADERS):
            self._proxies |= {host, request.headers.get("X-Forwarded-Host", host).lower()}
        if not self._is_known_host(request):
            raise HTTPError(403, reason="Open the dashboard as localhost, or give dtrain viz this address as --proxy")
        return "user"

    def _is_cross_origin(self, request: HTTPServerRequest) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and urlsplit(origin).netloc.lower() not in (request.host.lower(), *self._proxies)

    def _is_known_host(self, request: HTTPServerRequest) -> bool:
        if self._host_names is None:
            return True
        return request.host_name.strip("[]") in self._host_names or request.host.lower() in self._proxies

    def _has_token(self, handler: RequestHandler) -> bool:
        if not isinstance(handler, WebSocketHandler):
            return tokens_match(handler.get_argument("token", ""), self._token)
        # A websocket shows its page's signed session instead, which only a request with the token was given.
        session = handler.request.headers.get("Sec-WebSocket-Protocol", "").rpartition(",")[2].strip()
        with suppress(ValueError, LookupError, TypeError):
            return check_token_signature(session, self.session_key, signed=True)
        return False
