"""Loader processes that outlast a stop signal, and that do not outlast their split."""

import multiprocessing
import signal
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
        try:
            self._iterator = iter(source)
        finally:
            self._processes += [child for child in multiprocessing.active_children() if child not in known]
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._iterator

    def close(self) -> None:
        # A DataLoader has no public way to end its workers, and a traceback may keep it from being collected.
        getattr(self._iterator, "_shutdown_workers", lambda: None)()
        self._iterator = None
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()


@contextmanager
def deaths_explained() -> Iterator[None]:
    """torch raises for a dead worker from a signal handler, wherever the trainer happens to be."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise Error(f"A loader worker died, perhaps for want of memory. {str(error).strip()}") from error
