"""The life of a DataLoader's worker processes: they survive a stop signal, and end with their split."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from pathlib import Path
from pickle import PicklingError
from typing import Any

from dtrain.errors import ConfigError, Error, describe_exit
from dtrain.utils import private

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}
_EXIT_WAIT_SECONDS = 0.5  # for a dying worker's exit code
_END = object()

# A forked worker must not collect the trainer's garbage: freeing a GPU's tensor there aborts it.
os.register_at_fork(after_in_child=gc.freeze)


def start_method(context: Any = None) -> str:
    """Return "fork" on Linux, unless the program or the loader's `context` has chosen otherwise, and else "spawn".

    A fork server is never used: its children take their signal mask from it, and not from us.
    """
    chosen = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    is_default = not context and chosen in (None, multiprocessing.get_all_start_methods()[0])
    return "fork" if chosen == "fork" or (is_default and sys.platform == "linux") else "spawn"


class WorkerProcesses:
    """Keeps track of the processes that iterating over a loader starts, reports their deaths, and ends them."""

    def __init__(self) -> None:
        self._iterator: Any = None
        self._processes: list[Any] = []
        self._spawned = False
        self._polling = False  # whether the processes are being asked for their exit codes

    def iterate(self, source: Iterable[Any]) -> Iterator[Any]:
        """Return `iter(source)`. Processes that this starts block the signals that ask a run to stop.

        Such a signal often reaches the whole process group, and the trainer needs its workers until it has saved.
        """
        context = getattr(source, "multiprocessing_context", None)
        self._spawned = context is not None and context.get_start_method() == "spawn"
        existing = multiprocessing.active_children()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            with self._watch_for_deaths():
                try:
                    self._iterator = _spawn_workers(source) if self._spawned else iter(source)
                finally:
                    self._processes += [child for child in multiprocessing.active_children() if child not in existing]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._watched_items() if self._processes else self._iterator

    def _watched_items(self) -> Iterator[Any]:
        while True:
            with self._watch_for_deaths():
                self._raise_if_any_died()
                item = next(self._iterator, _END)
            if item is _END:
                return
            yield item

    @contextmanager
    def _watch_for_deaths(self) -> Iterator[None]:
        """Raise an Error if a worker dies inside this context, and only here. SIGCHLD's handler is restored afterwards.

        The handler that torch installs with its first workers would raise even in a clean-up.
        """
        in_main_thread = threading.current_thread() is threading.main_thread()
        previous_handler = signal.getsignal(signal.SIGCHLD)

        def on_sigchld(*args: Any) -> None:
            if not self._polling:  # raised in there, an error would lose the exit code
                self._raise_if_any_died()
                if callable(previous_handler):
                    previous_handler(*args)

        if in_main_thread:
            signal.signal(signal.SIGCHLD, on_sigchld)
        try:
            yield
        except (OSError, EOFError, RuntimeError):  # as when one dies while it hands over a batch
            self._raise_if_any_died(wait_seconds=_EXIT_WAIT_SECONDS)
            raise
        finally:
            if in_main_thread:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL if previous_handler is None else previous_handler)

    def _raise_if_any_died(self, wait_seconds: float = 0) -> None:
        self._polling = True
        try:
            if wait_seconds:
                for process in self._processes:
                    process.join(wait_seconds / len(self._processes))
            codes = {process.exitcode for process in self._processes} - {None, 0}
        finally:
            self._polling = False
        if self._spawned and codes == {1}:
            raise Error(
                "A loader worker could not start. Here each imports your program anew, so define the Dataset and its"
                " transforms at the top level of a file, or set num_workers = 0."
            )
        if codes:
            code = min(code for code in codes if code)
            hint = ", which may mean too little memory" if -code in (signal.SIGKILL, signal.SIGBUS) else ""
            raise Error(f"A loader worker {describe_exit(code)}{hint}.")

    def close(self) -> None:
        private.shut_down_workers(self._iterator)  # a traceback may keep it from being collected
        self._iterator = None
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()


def _spawn_workers(loader: Iterable[Any]) -> Iterator[Any]:
    """Start workers that are new interpreters, as on macOS. The caller has blocked the stop signals."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    lacks_main_guard = script.is_file() and script.name != "__main__.py" and b"__main__" not in script.read_bytes()
    if lacks_main_guard:
        raise ConfigError(
            f'Here each loader worker would run {script.name} again. Train under `if __name__ == "__main__":`,'
            " or set num_workers = 0."
        )
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # starting the tracker has unblocked some
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Got pickle error")
            return iter(loader)
    except (PicklingError, AttributeError, TypeError) as error:
        if "pickle" not in str(error) and "local object" not in str(error):
            raise
        raise ConfigError(
            f"Here the data must be pickled to reach a loader worker, and it cannot be ({error}). Use functions and"
            " classes from the top level of a file, not lambdas or local ones, or set num_workers = 0."
        ) from None
