"""The process that `launch.Dashboard` starts. Arguments: the listening socket, the parent's id, the folder."""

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


def end_with(parent: int) -> None:
    # Waiting for a pipe to close would not do: the parent's forked loader workers would hold it open.
    while os.getppid() == parent:
        time.sleep(0.25)
    os.kill(os.getpid(), signal.SIGTERM)


def main(descriptor: str, parent: str, folder: str) -> None:
    threading.Thread(target=end_with, args=[int(parent)], daemon=True).start()
    from dtrain.viz.runs.index import RunIndex
    from dtrain.viz.server import serve

    os.nice(NICENESS)  # only now, or loading Bokeh would keep the user waiting
    listener = socket.socket(fileno=int(descriptor))
    serve(RunIndex([Path(folder)]), listener, os.environ[TOKEN_VARIABLE], os.environ[PROXY_VARIABLE])
    os._exit(0)  # the trainer is waiting, and there is nothing to write


if __name__ == "__main__":
    main(*sys.argv[1:])
