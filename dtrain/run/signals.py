"""Signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dtrain.cluster.launch import detect_launch


class Interrupted(KeyboardInterrupt):
    """A signal, or a change of hosts, ended the run. It was saved first, unless Ctrl-C came twice."""


class Signals:
    """Handles the signals that stop a run, so that it can save first.

    Until `defer` is called there is nothing to save, and a signal raises `Interrupted` at once.
    """

    def __init__(self) -> None:
        self.received = ""  # the signal's name; also another rank's, once they have agreed to stop
        self.received_locally = False  # whether a signal has come to this process
        self.was_suspended = False  # whether the process has been continued after a stop, as by `fg` after Ctrl-Z
        self._under_launcher = detect_launch().is_external
        self._wake: Callable[[], None] | None = None

    def defer(self, wake: Callable[[], None] | None) -> None:
        """From now on, note a signal in `received` and call `wake`. With None, raise at once again."""
        self._wake = wake

    @contextmanager
    def installed(self) -> Iterator["Signals"]:
        """Install the handlers for the duration of the block. Python allows that only on the main thread."""
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the run is meant to go on
            numbers.append(signal.SIGHUP)
        in_main_thread = threading.current_thread() is threading.main_thread()
        handlers: dict[int, Callable[[int, Any], None]] = dict.fromkeys(numbers, self._handle)
        if signal.getsignal(signal.SIGCONT) == signal.SIG_DFL:
            handlers[signal.SIGCONT] = self._note_suspension
        previous_handlers = {number: signal.signal(number, handlers[number]) for number in handlers if in_main_thread}
        if signal.SIGCONT in previous_handlers:
            signal.siginterrupt(signal.SIGCONT, False)  # as without a handler, a library's system call goes on
        try:
            yield self
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note_suspension(self, number: int, frame: Any) -> None:
        self.was_suspended = True

    def _handle(self, number: int, frame: Any) -> None:
        name = signal.Signals(number).name
        self.received_locally = True
        # A launcher passes on a signal that its workers may have had already, so there a second one means nothing.
        is_second_ctrl_c = name == self.received == "SIGINT" and not self._under_launcher
        if self._wake is None or is_second_ctrl_c:
            raise Interrupted(name)
        self.received = name
        self._wake()
