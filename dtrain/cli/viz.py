"""`dtrain viz`: serve the dashboard for some runs, or write it to a file."""

import argparse
import os
import secrets
import sys
from getpass import getpass
from pathlib import Path

from dtrain.errors import ConfigError
from dtrain.link.address import TOKEN_VARIABLE, Link
from dtrain.link.folders import default_root
from dtrain.viz.launch import DEFAULT_PORT, listen, page_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="*", type=Path, metavar="FOLDER", help="runs, or folders that hold runs (./runs)")
    add("--connect", metavar="HOST:PORT", help=f"follow a trainer over the network; the token is in ${TOKEN_VARIABLE}")
    add("--html", type=Path, metavar="FILE", help="write a page that needs no server, then exit")
    add("--host", default="127.0.0.1", help="the address to serve the page on (127.0.0.1)")
    add("--port", type=int, help=f"its port ({DEFAULT_PORT}, or a free one if that is taken)")


def run(args: argparse.Namespace) -> None:
    # Imported here so that --help does not wait for Bokeh.
    from dtrain.viz.runs import RemoteRun, Runs
    from dtrain.viz.server import serve
    from dtrain.viz.snapshot import write_html

    for folder in args.folders:
        if not folder.is_dir():
            raise ConfigError(f"{folder} is not a folder. Give a run folder or a work_dir.")
    if args.connect and args.html:
        raise ConfigError("--html reads run folders, not --connect. Run it where the folder is.")
    remote = [RemoteRun(Link.parse(args.connect, _ask_token()))] if args.connect else []
    runs = Runs(args.folders or ([] if remote else [default_root()]), remote)
    if args.html:
        write_html(runs, args.html)
        print(f"Wrote {args.html}")
        return
    token = secrets.token_hex(16)
    with listen(args.host, args.port) as listener:
        print(f"Dashboard: {page_url(listener, token)}", flush=True)
        serve(runs, listener, token)
    for followed in remote:
        followed.close()


def _ask_token() -> str:
    if token := os.environ.get(TOKEN_VARIABLE):
        return token
    if not sys.stdin.isatty():
        raise ConfigError(f"--connect needs the token in the run's link.json. Put it in {TOKEN_VARIABLE}.")
    return getpass("Token, from the run's link.json: ").strip()
