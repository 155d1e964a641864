"""Calling the hooks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from dtrain.hooks import Hook
from dtrain.parts.parts import Parts


class Callbacks:
    """Also holds what the trainer shows the hooks of the phase that it is in."""

    def __init__(self, hooks: Sequence[Hook], trainer: Any) -> None:
        self.phase = "train"
        self.metrics: dict[str, float] = {}
        self.muted = False  # whether their commands are dropped
        self._hooks, self._trainer = hooks, trainer

    def of(self, event: str) -> list[Callable[[], None]]:
        """The calls for an event, less those that do nothing."""
        methods = (getattr(hook, event) for hook in self._hooks)
        unused = getattr(Hook, event)
        return [partial(m, self._trainer) for m in methods if getattr(m, "__func__", None) is not unused]

    def call(self, event: str) -> None:
        for call in self.of(event):
            call()

    @contextmanager
    def begun(self, parts: Parts) -> Iterator[None]:
        try:
            with parts.aside("begin"):  # it runs once per start, so its draws must not count
                self.call("begin")
            yield
        finally:
            self.call("end")
