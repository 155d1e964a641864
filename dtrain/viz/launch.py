"""Starting the dashboard beside a trainer, or from a notebook. This module does not import Bokeh."""

import os
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from html import escape
from urllib.parse import quote

from dtrain.errors import ConfigError
from dtrain.link.address import TOKEN_VARIABLE, Link, bind

DEFAULT_PORT = 5006
PROXY_VARIABLE = "DTRAIN_PROXY"
LAST_FRAME_SECONDS = 5  # how long a dashboard that is closing waits for a browser that does not answer


class Dashboard:
    """Serves the dashboard for a folder's runs, from a process of low priority that ends when this one does.

    `url` can be opened at once. As the value of a notebook's cell, it shows the page there. `proxy` is the address
    at which a web proxy serves it, and may hold `{port}`. Without a `token`, a random one is used.
    """

    def __init__(self, folder: str | os.PathLike[str], token: str | None = None, proxy: str | None = None) -> None:
        token = token or secrets.token_hex(16)
        # The socket is bound here, so a browser that comes early waits in its queue while Bokeh loads.
        with listen("127.0.0.1") as listener:
            proxy_base = proxy_url(listener, proxy)
            self.url = page_url(listener, token, proxy_base)
            self._embedded_url = page_url(listener, token, proxy_base or hub_url(listener))
            environment = {TOKEN_VARIABLE: token, PROXY_VARIABLE: proxy_base, "OPENBLAS_NUM_THREADS": "1"}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dtrain.viz.child", str(listener.fileno()), str(os.getpid()), folder],
                env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the trainer, and the page should show it saving
            )

    def wait(self) -> None:
        """Block until Ctrl-C, or until the dashboard ends."""
        with suppress(KeyboardInterrupt):
            self._process.wait()

    def close(self) -> None:
        """Stop serving, once the open pages show the run's last state. With no page open, stop at once."""
        self._process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(LAST_FRAME_SECONDS + 1)
        finally:
            self._process.kill()
            self._process.wait()

    def _repr_html_(self) -> str:
        address = escape(self._embedded_url)
        return f'<iframe src="{address}" title="dtrain" width="100%" height="900" style="border: 0"></iframe>'


def listen(host: str, port: int | None = None) -> socket.socket:
    """Open the dashboard's socket. Port 0 takes any free port.

    Without a port, this prefers DEFAULT_PORT, so that tunnels and open tabs outlive a restart.
    """
    try:
        return bind(host, port or 0, DEFAULT_PORT if port is None else 0)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot serve the page on {host}: {error}. Give another --host or --port.") from None


def proxy_url(listener: socket.socket, pattern: str | None) -> str:
    """Where a web proxy serves the listener's port, or "" if neither `pattern` nor the environment says."""
    pattern = pattern or os.environ.get(PROXY_VARIABLE, "")
    if not pattern:
        return ""
    if not pattern.startswith(("http://", "https://", "/")):
        raise ConfigError(f"{pattern} is not a proxy's address. Write it as in https://hub.example/proxy/{{port}}/")
    return pattern.replace("{port}", str(listener.getsockname()[1])).rstrip("/") + "/"


def hub_url(listener: socket.socket) -> str:
    """The path at which JupyterHub serves the listener's port, or "" outside a hub."""
    prefix = os.environ.get("JUPYTERHUB_SERVICE_PREFIX")
    return proxy_url(listener, prefix + "proxy/{port}") if prefix else ""


def page_url(listener: socket.socket, token: str, proxy_base: str) -> str:
    """The URL that opens the page, with its token: under `proxy_base`, or if that is "" at the listener itself."""
    host, port = listener.getsockname()[:2]
    link = Link.to_listener(host, port, token)
    base = proxy_base or f"http://{link.address}/"
    return f"{base}?token={quote(token)}"
