"""Loader processes that outlast a stop signal, and that do not outlast their split."""

import multiprocessing
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from dtrain.errors import Error

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}


class Workers:
    def __init__(self) -> None:
        self._iterator: Any = None
        self._processes: list[Any] = []

    def iterate(self, source: Iterable[Any]) -> Iterator[Any]:
        """`iter(source)`. Processes that it starts are deaf to the signals that ask a run to stop.

        Such a signal often reaches the whole process group, and the trainer needs its workers until it has saved.
        """
        known = multiprocessing.active_children()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        with self._watched():
            try:
                self._iterator = iter(source)
            finally:
                self._processes += [child for child in multiprocessing.active_children() if child not in known]
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._items() if self._processes else self._iterator

    def _items(self) -> Iterator[Any]:
        while True:
            with self._watched():
                item = next(self._iterator, self)
            if item is self:
                return
            yield item

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """A worker's death raises inside this, and only here. torch's own handler would raise even in a clean-up."""
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and self._processes:
            signal.signal(signal.SIGCHLD, self._check)
        try:
            yield
        except (OSError, EOFError, RuntimeError):  # as when one dies while it hands over a batch
            for process in self._processes:
                process.join(0.5 / len(self._processes))
            self._check()
            raise
        finally:
            if in_main and self._processes:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def _check(self, *_: Any) -> None:
        if any(process.exitcode for process in self._processes):
            raise Error("A loader worker died, perhaps for want of memory.")

    def close(self) -> None:
        # A DataLoader has no public way to end its workers, and a traceback may keep it from being collected.
        getattr(self._iterator, "_shutdown_workers", lambda: None)()
        self._iterator = None
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()
