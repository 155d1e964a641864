"""The processes that train trials. Each takes one after the other, and one that dies or is spoilt is replaced."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import cloudpickle
import torch

from dtrain.cluster import launch
from dtrain.run.signals import Interrupted

INTERRUPTED = 75  # a worker's exit status after a signal

T = TypeVar("T")


class Outcome(NamedTuple):
    failure: str  # why, or "" if there was none
    reusable: bool  # whether the process may be given more work


Work = Callable[..., Outcome]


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
            args = self._work, theirs, multiprocessing.get_start_method(allow_none=True)
            process = context.Process(target=_serve, args=args, name=f"dtrain-trials-{slot}")
            with theirs:
                _start_from_new_thread(process)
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
                    outcome = pipe.recv()
                    if not outcome.reusable:
                        process.join()
                        self._processes.pop(slot)[1].close()
                    yield self.busy.pop(slot), outcome.failure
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

    def __call__(self, *arguments: Any) -> Outcome:
        return self._work(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._work),)


def _start_from_new_thread(process: Any) -> None:
    """OpenMP hangs in the fork of a thread that has used it, and a new thread has not.

    It is no thread of a pool: the loader workers of such a fork fail as they exit (CPython's gh-88110).
    """
    started: Future[None] = Future()

    def start() -> None:
        try:
            started.set_result(process.start())
        except BaseException as error:
            started.set_exception(error)

    (thread := threading.Thread(target=start)).start()
    thread.join()
    started.result()


def _send_by_value(pickler: Any, thing: Any) -> Any:
    """Lets a class or function that a spawned loader worker cannot import reach it, as it may have reached us."""
    if not isinstance(thing, type | FunctionType) or thing.__module__ == "builtins":
        return NotImplemented
    importable = getattr(sys.modules.get(thing.__module__), thing.__qualname__, None) is thing
    if importable and thing.__module__ != "__main__":
        return NotImplemented
    return cloudpickle.loads, (cloudpickle.dumps(thing),)


def _serve(work: Work, pipe: Connection, programs_start_method: str | None) -> None:
    # Loader workers start as they would in a run of the program itself, however this process was started.
    multiprocessing.set_start_method(programs_start_method, force=True)
    ForkingPickler.reducer_override = _send_by_value  # type: ignore[method-assign]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # a trainer takes them over while it trains
        signal.signal(number, _leave)
    threading.Thread(target=_follow_parent, daemon=True).start()
    logging.getLogger("dtrain").handlers.clear()
    launch.leave()
    with suppress(Interrupted, EOFError, OSError):
        reusable = True
        while reusable:
            outcome = work(*pipe.recv())
            sys.stdout.flush()
            pipe.send(outcome)
            reusable = outcome.reusable
    _leave()


def _leave(*signalled: Any) -> NoReturn:
    os._exit(INTERRUPTED)


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
