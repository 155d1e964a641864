"""Signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dtrain.cluster.launch import launch


class Interrupted(KeyboardInterrupt):
    """A signal, or a change of hosts, ended the run. It was saved first, unless Ctrl-C came twice."""


class Signals:
    """Until `defer` is called there is nothing to save, and a signal raises at once."""

    def __init__(self) -> None:
        self.received = ""  # by any rank, once they have agreed to stop
        self.own = False  # whether one has come to this process
        self._launched = bool(launch().launcher)
        self._wake: Callable[[], None] | None = None

    def defer(self, wake: Callable[[], None] | None) -> None:
        self._wake = wake

    @contextmanager
    def installed(self) -> Iterator["Signals"]:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the run is meant to go on
            numbers.append(signal.SIGHUP)
        in_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._handle) for number in numbers if in_main}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: Any) -> None:
        name, self.own = signal.Signals(number).name, True
        # A launcher passes on a signal that its workers may have had already, so there a second one means nothing.
        if self._wake is None or (name == self.received == "SIGINT" and not self._launched):
            raise Interrupted(name)
        self.received = name
        self._wake()
