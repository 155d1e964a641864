"""Starting the dashboard beside a trainer. This module does not import Bokeh."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from dtrain.errors import ConfigError
from dtrain.link.address import TOKEN_VARIABLE, Link

DEFAULT_PORT = 5006


class Dashboard:
    """One run's dashboard, in a process of low priority that ends when this one does. `url` can be opened at once."""

    def __init__(self, folder: Path, token: str) -> None:
        environment = {TOKEN_VARIABLE: token, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        # The socket is bound here, so a browser that comes early waits in its queue while Bokeh loads.
        with listen("127.0.0.1") as listener:
            self.url = page_url(listener, token)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dtrain.viz.child", str(listener.fileno()), str(os.getpid()), folder],
                env=os.environ | environment,
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the trainer, and the page should show it saving
            )

    def wait(self) -> None:
        """Return on Ctrl-C, or if the dashboard ends."""
        with suppress(KeyboardInterrupt):
            self._process.wait()

    def close(self) -> None:
        self._process.kill()  # it only reads, so it has nothing to finish
        self._process.wait()


def listen(host: str, port: int | None = None) -> socket.socket:
    """Without a port, takes the usual one if it is free, so that tunnels and open tabs outlive a restart."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with suppress(OSError):
            return socket.create_server((host, DEFAULT_PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot serve the page on {host}: {error}. Give another --host or --port.") from None


def page_url(listener: socket.socket, token: str) -> str:
    host, port = listener.getsockname()[:2]
    link = Link(socket.gethostname() if host in ("0.0.0.0", "::") else host, port, token)
    return f"http://{link.address}/?token={quote(token)}"
