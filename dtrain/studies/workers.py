"""The processes that train trials. Each runs one task after another, and is replaced if it dies or cannot be reused."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import cloudpickle
import torch

from dtrain import log
from dtrain.cluster import launch
from dtrain.errors import describe_exit
from dtrain.run.signals import Interrupted
from dtrain.studies.trial_warnings import TrialWarning, WarningCollector

EXIT_INTERRUPTED = 75  # a worker's exit status after a signal

T = TypeVar("T")


class Outcome(NamedTuple):
    """What a worker reports after a task."""

    failure: str  # why the task failed, or "" if it did not
    reusable: bool  # whether the process may be given more tasks
    warnings: Sequence[TrialWarning] = ()


TaskFunction = Callable[..., Outcome]


class _Worker(NamedTuple):
    process: Any
    pipe: Connection


def start_method() -> str:
    """Prefer "fork", which has the imports done already. No GPU survives a fork, nor do macOS's libraries."""
    return "fork" if sys.platform == "linux" and not torch.accelerator.device_count() else "spawn"


class WorkerPool(Generic[T]):
    """Runs `function` in up to `size` processes, one for each slot, and tracks the task that each is running."""

    def __init__(self, function: TaskFunction, size: int) -> None:
        self._function = _PickledByValue(function)
        self._size = size
        self._workers: dict[int, _Worker] = {}  # by slot
        self.running: dict[int, T] = {}  # the tasks, by slot
        self.interrupted = False  # whether a signal has ended a worker

    @property
    def free_slot(self) -> int | None:
        return next((slot for slot in range(self._size) if slot not in self.running), None)

    def submit(self, slot: int, task: T, *arguments: Any) -> None:
        """Call the function with `arguments` in the slot's worker. `poll` hands `task` back when the call ends."""
        if slot not in self._workers or not self._workers[slot].process.is_alive():
            self._workers[slot] = self._start_worker(slot)
        self.running[slot] = task
        with suppress(OSError):  # `poll` reports the worker's death
            self._workers[slot].pipe.send(arguments)

    def poll(self, timeout: float) -> Iterator[tuple[T, Outcome]]:
        """Yield the tasks that end within `timeout` seconds, each with its outcome."""
        wait([self._workers[slot].pipe for slot in self.running], timeout)
        for slot in list(self.running):
            process, pipe = self._workers[slot]
            with suppress(EOFError, OSError):
                if pipe.poll():
                    outcome = pipe.recv()
                    if not outcome.reusable:
                        self._remove_worker(slot)
                    yield self.running.pop(slot), outcome
                    continue
                if process.is_alive():
                    continue
            # The worker has ended without an outcome.
            self._remove_worker(slot)
            task = self.running.pop(slot)
            if process.exitcode == EXIT_INTERRUPTED:
                self.interrupted = True
            else:
                yield task, Outcome(f"Its process {describe_exit(process.exitcode)}.", reusable=False)

    def close(self) -> None:
        """Let the running trials save and stop. An exception meanwhile, as from a second Ctrl-C, kills them."""
        try:
            for worker in self._workers.values():
                worker.process.terminate()
            for worker in self._workers.values():
                worker.process.join()
        finally:
            for worker in self._workers.values():
                worker.process.kill()
                worker.process.join()
                worker.pipe.close()
            self._workers.clear()

    def _start_worker(self, slot: int) -> _Worker:
        context: Any = multiprocessing.get_context(start_method())
        parent_end, child_end = context.Pipe()
        args = (self._function, child_end, multiprocessing.get_start_method(allow_none=True))
        process = context.Process(target=_worker_loop, args=args, name=f"dtrain-trials-{slot}")
        with child_end:
            _start_from_new_thread(process)
        return _Worker(process, parent_end)

    def _remove_worker(self, slot: int) -> None:
        """Wait for a worker that is exiting, and forget it."""
        self._workers[slot].process.join()
        self._workers.pop(slot).pipe.close()


class _PickledByValue:
    """A function that reaches a spawned process even if its classes cannot be imported there, as from a notebook."""

    def __init__(self, function: TaskFunction) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Outcome:
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._function),)


def _start_from_new_thread(process: Any) -> None:
    """Start a process from a new thread, because OpenMP hangs in the fork of a thread that has used it.

    A thread of a pool would not do: the loader workers of such a fork fail as they exit (CPython's gh-88110).
    """
    started: Future[None] = Future()

    def start() -> None:
        try:
            started.set_result(process.start())
        except BaseException as error:
            started.set_exception(error)

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    started.result()


def _reduce_by_value(pickler: Any, obj: Any) -> Any:
    """Pickle by value the classes and functions that a spawned loader worker could not import.

    They may have reached this process by value too.
    """
    if not isinstance(obj, type | FunctionType) or obj.__module__ == "builtins":
        return NotImplemented
    importable = getattr(sys.modules.get(obj.__module__), obj.__qualname__, None) is obj
    if importable and obj.__module__ != "__main__":
        return NotImplemented
    return cloudpickle.loads, (cloudpickle.dumps(obj),)


def _worker_loop(function: TaskFunction, pipe: Connection, parent_start_method: str | None) -> None:
    """The main function of a worker: run the tasks that come through the pipe, and send back their outcomes."""
    # Loader workers start as they would in a run of the program itself, however this process was started.
    multiprocessing.set_start_method(parent_start_method, force=True)
    ForkingPickler.reducer_override = _reduce_by_value  # type: ignore[method-assign]
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # a trainer takes them over while it trains
        signal.signal(signum, _exit_worker)
    threading.Thread(target=_terminate_with_parent, daemon=True).start()
    logging.getLogger("dtrain").handlers.clear()
    launch.forget_launcher()
    with suppress(Interrupted, EOFError, OSError):
        reusable = True
        while reusable:
            with log.handled_by(WarningCollector()) as collector:
                outcome = function(*pipe.recv())
            sys.stdout.flush()
            pipe.send(outcome._replace(warnings=collector.warnings))
            reusable = outcome.reusable
    _exit_worker()


def _exit_worker(*signal_arguments: Any) -> NoReturn:
    os._exit(EXIT_INTERRUPTED)


def _terminate_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
