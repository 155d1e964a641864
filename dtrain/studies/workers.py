"""The processes that train trials. Each lives for the whole study, and one that dies is replaced."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, NoReturn, TypeVar

import cloudpickle
import torch

from dtrain.cluster import launch
from dtrain.engine.signals import Interrupted

INTERRUPTED = 75  # a worker's exit status after a signal

T = TypeVar("T")
Work = Callable[..., str]  # returns why it failed, if it did


def start_method() -> str:
    """A fork has the imports done already. CUDA does not survive one, nor do macOS's libraries."""
    return "fork" if sys.platform == "linux" and not torch.cuda.device_count() else "spawn"


class WorkerPool(Generic[T]):
    """Owns up to `count` processes, and knows the task that each is at."""

    def __init__(self, work: Work, count: int) -> None:
        self._work, self._count = _ByValue(work), count
        self._processes: dict[int, tuple[Any, Connection]] = {}
        self.busy: dict[int, T] = {}  # by slot
        self.interrupted = False  # whether a signal has ended one

    @property
    def free_slot(self) -> int | None:
        return next((slot for slot in range(self._count) if slot not in self.busy), None)

    def submit(self, slot: int, task: T, *arguments: Any) -> None:
        if slot not in self._processes or not self._processes[slot][0].is_alive():
            context: Any = multiprocessing.get_context(start_method())
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self._work, theirs), name=f"dtrain-trials-{slot}")
            # OpenMP hangs in the fork of a thread that has used it, and a new thread has not.
            with theirs, ThreadPoolExecutor(1) as thread:
                thread.submit(process.start).result()
            self._processes[slot] = process, ours
        self.busy[slot] = task
        with suppress(OSError):  # `finished` reports its death
            self._processes[slot][1].send(arguments)

    def finished(self, seconds: float) -> Iterator[tuple[T, str]]:
        """The tasks that end within this time, each with why it failed, if it did."""
        wait([self._processes[slot][1] for slot in self.busy], seconds)
        for slot in list(self.busy):
            process, pipe = self._processes[slot]
            with suppress(EOFError, OSError):
                if pipe.poll():
                    failure = pipe.recv()
                    yield self.busy.pop(slot), failure
                    continue
                if process.is_alive():
                    continue
            process.join()
            task, status = self.busy.pop(slot), process.exitcode
            self._processes.pop(slot)[1].close()
            if status == INTERRUPTED:
                self.interrupted = True
            else:
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                yield task, f"Its process {how}."

    def close(self) -> None:
        """Trials that are under way save and stop. An exception meanwhile, as from a second Ctrl-C, kills them."""
        try:
            for process, _ in self._processes.values():
                process.terminate()
            for process, _ in self._processes.values():
                process.join()
        finally:
            for process, pipe in self._processes.values():
                process.kill()
                process.join()
                pipe.close()
            self._processes.clear()


class _ByValue:
    """Work that reaches a spawned process even if its classes cannot be imported there, as a notebook's cannot."""

    def __init__(self, work: Work) -> None:
        self._work = work

    def __call__(self, *arguments: Any) -> str:
        return self._work(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._work),)


def _serve(work: Work, pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # a trainer takes them over while it trains
        signal.signal(number, _leave)
    threading.Thread(target=_follow_parent, daemon=True).start()
    logging.getLogger("dtrain").handlers.clear()
    launch.leave()
    with suppress(Interrupted, EOFError, OSError):
        while True:
            failure = work(*pipe.recv())
            sys.stdout.flush()
            pipe.send(failure)
    _leave()


def _leave(*signalled: Any) -> NoReturn:
    os._exit(INTERRUPTED)


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
