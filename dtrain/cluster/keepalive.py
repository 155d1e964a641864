"""Work of any length between two collectives, such as on a slow disk, without a rank being taken for lost."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from dtrain.errors import Error

if TYPE_CHECKING:
    from dtrain.cluster.local import Cluster

T = TypeVar("T")

HEARTBEAT_SECONDS = 0.25  # well under the least cluster_timeout
_BUSY = "busy"


def on_each(cluster: "Cluster", function: Callable[[], T]) -> T:
    """Call each rank's function, and wait for all. A function may use no collective.

    Each rank gets its own result, or else the first error that any has raised on purpose.
    """
    if cluster.size == 1:
        return function()
    error = None
    try:
        result = _with_heartbeat(cluster, function)
    except Error as raised:
        error = raised
    states: list[Any] = [_BUSY]
    while _BUSY in states:
        states = cluster.all_gather(error)
    if first_error := next(filter(None, states), None):
        raise error or first_error
    return result


def _with_heartbeat(cluster: "Cluster", function: Callable[[], T]) -> T:
    """Call a function, while a thread answers the other ranks' all-gathers."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            cluster.all_gather(_BUSY)

    with ThreadPoolExecutor(1, "dtrain-heartbeat") as thread:
        beating = thread.submit(beat)
        try:
            result = function()
        finally:
            done.set()
    beating.result()
    return result
