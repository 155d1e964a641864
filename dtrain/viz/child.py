"""The process that `launch.Dashboard` starts. Arguments: the socket's descriptor, the parent's pid, the folder."""

import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from dtrain.link.address import TOKEN_VARIABLE
from dtrain.viz.launch import PROXY_VARIABLE

NICENESS = 5  # with every core training, 10 leaves the page too slow to use
PARENT_POLL_SECONDS = 0.25


def terminate_with_parent(parent_pid: int) -> None:
    """Send this process SIGTERM once its parent has ended."""
    # Waiting for a pipe to close would not do: the parent's forked loader workers would hold it open.
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def main(descriptor: str, parent_pid: str, folder: str) -> None:
    threading.Thread(target=terminate_with_parent, args=[int(parent_pid)], daemon=True).start()
    # Imported only now, so that the parent is watched while Bokeh loads.
    from dtrain.viz.runs.index import RunIndex
    from dtrain.viz.server import serve

    os.nice(NICENESS)  # only now, or loading Bokeh would keep the user waiting
    listener = socket.socket(fileno=int(descriptor))
    serve(RunIndex([Path(folder)]), listener, os.environ[TOKEN_VARIABLE], os.environ[PROXY_VARIABLE])
    os._exit(0)  # the trainer is waiting, and there is nothing to write


if __name__ == "__main__":
    main(*sys.argv[1:])
