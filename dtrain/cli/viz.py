"""`dtrain viz`: serve the dashboard for some runs, or write it to a file."""

import argparse
import os
import secrets
import sys
from getpass import getpass
from pathlib import Path

from dtrain.config.paths import local_path
from dtrain.errors import ConfigError
from dtrain.link.address import TOKEN_VARIABLE, Link
from dtrain.link.folders import default_root
from dtrain.storage import remote_runs
from dtrain.viz.launch import DEFAULT_PORT, PROXY_VARIABLE, hub_url, listen, page_url, proxy_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="*", metavar="FOLDER", help="runs, or folders or URLs that hold runs (./runs)")
    add("--connect", metavar="HOST:PORT", help=f"follow a trainer over the network; the token is in ${TOKEN_VARIABLE}")
    add("--html", type=Path, metavar="FILE", help="write a page that needs no server, then exit")
    add("--host", default="127.0.0.1", help="the address to serve the page on (127.0.0.1)")
    add("--port", type=int, help=f"its port ({DEFAULT_PORT}, or a free one if that is taken)")
    add("--proxy", metavar="URL", help=f"where a web proxy serves the page; may hold {{port}} (${PROXY_VARIABLE})")


def run(args: argparse.Namespace) -> None:
    # Imported here so that --help does not wait for Bokeh.
    from dtrain.viz.runs.index import RunIndex
    from dtrain.viz.runs.sources import RemoteRun
    from dtrain.viz.server import serve
    from dtrain.viz.snapshot import write_html

    roots = list(map(remote_runs.open_root, args.folders))
    if args.connect and args.html:
        raise ConfigError("--html reads run folders, not --connect. Run it where the folder is.")
    connected = [RemoteRun(Link.parse(args.connect, _ask_token()))] if args.connect else []
    folders = roots if roots or connected else [default_root()]
    index = RunIndex(folders, connected, with_forks=not args.html)
    if args.html:
        write_html(index, local_path(args.html, "--html"))
        print(f"Wrote {args.html}")
        return
    remote_runs.follow(roots)
    token = secrets.token_hex(16)
    with listen(args.host, args.port) as listener:
        proxy = proxy_url(listener, args.proxy)
        print(f"Dashboard: {page_url(listener, token, proxy)}", flush=True)
        hub_path = None if proxy else hub_url(listener)
        if hub_path:
            print(f"On your JupyterHub: {page_url(listener, token, hub_path)}", flush=True)
        serve(index, listener, token, proxy)
    for remote_run in connected:
        remote_run.close()


def _ask_token() -> str:
    """The remote run's token, from the environment or else from a prompt."""
    if token := os.environ.get(TOKEN_VARIABLE):
        return token
    if not sys.stdin.isatty():
        raise ConfigError(f"--connect needs the token in the run's link.json. Put it in {TOKEN_VARIABLE}.")
    return getpass("Token, from the run's link.json: ").strip()
