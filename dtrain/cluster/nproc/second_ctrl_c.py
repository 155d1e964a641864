"""Noticing a second Ctrl-C while the chief waits in a collective, where Python runs no signal handler."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

ECHO_SECONDS = 1.0  # within which a signal counts as the same one, which forked loader workers report too
_STOP = 0  # no signal has this number


@contextmanager
def on_second_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` on another thread at a second SIGINT, and then have the block raise KeyboardInterrupt."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    repeated = threading.Event()

    def watch() -> None:
        first = None
        while (number := reader.recv(1)[0]) != _STOP:
            if number == signal.SIGINT:
                first = first or monotonic()
                if monotonic() - first > ECHO_SECONDS:
                    repeated.set()
                    action()

    watcher = threading.Thread(target=watch, name="dtrain-ctrl-c", daemon=True)
    with reader, writer:
        previous = signal.set_wakeup_fd(writer.fileno())
        watcher.start()
        try:
            yield
        except Exception:
            if repeated.is_set():
                raise KeyboardInterrupt from None
            raise
        finally:
            signal.set_wakeup_fd(previous)
            writer.send(bytes([_STOP]))
            watcher.join()
